"""OpenAI's Responses API, with nothing stored at OpenAI."""

from functools import partial

from perdure.models.apis.base import Json, Prompt, images, is_own, splice, user_text, wire_calls
from perdure.models.apis.openai_transport import OpenAITransport
from perdure.models.draft import Draft
from perdure.models.failures import classify
from perdure.models.health import Route
from perdure.models.targets import Target
from perdure.schemas.context import Step
from perdure.schemas.messages import AssistantMessage, Usage, UserMessage


class ResponsesApi:
    def __init__(self) -> None:
        self._transport = OpenAITransport()

    def encode(self, target: Target, step: Step) -> list[Json]:
        first, *results = step.messages
        if isinstance(first, UserMessage):
            pictures = [
                {"type": "input_image", "image_url": url, "detail": "auto"} for url in images(target, first)
            ]
            return [
                {
                    "role": "user",
                    "content": [{"type": "input_text", "text": user_text(target, first)}, *pictures],
                }
            ]
        assert isinstance(first, AssistantMessage)
        calls = wire_calls(target, step)
        items = [
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
            for c in calls
        ]
        if first.sealed and is_own(target, first):
            # Reasoning must keep its place among the messages and calls that it led to.
            in_order = iter(items)
            items = [
                next(in_order) | item if item["type"] == "function_call" else item for item in first.sealed
            ]
        elif first.content.strip():
            items.insert(0, {"role": "assistant", "content": first.content})
        answers = zip(calls, results, strict=True)
        return [
            *items,
            *({"type": "function_call_output", "call_id": c.id, "output": r.content} for c, r in answers),
        ]

    def body(self, target: Target, prompt: Prompt, max_output: int | None) -> bytes:
        head = {
            "model": target.name,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"] if target.dialect.encrypted_reasoning else None,
            "tools": [{"type": "function", **tool, "strict": False} for tool in prompt.tools],
            "instructions": prompt.system,
        }
        tail = {
            "prompt_cache_key": prompt.cache_key if target.dialect.cache_key else None,
            "max_output_tokens": max_output,
        }
        return splice(head | target.extra_body, "input", prompt.items, tail)

    async def stream(self, route: Route, body: bytes, headers: dict[str, str], draft: Draft) -> None:
        await self._transport.stream(route, "/responses", body, headers, partial(_take, route.target, draft))

    async def aclose(self) -> None:
        await self._transport.aclose()


def _take(target: Target, draft: Draft, event: Json) -> None:
    match event["type"].removeprefix("response."):
        case "output_text.delta" | "refusal.delta":
            draft.add_text(event["delta"])
        case "reasoning_summary_text.delta" | "reasoning_text.delta":
            draft.reasoning += event["delta"]
        case "output_item.done":  # Only here is an item's encrypted content whole.
            _take_item(draft, event["item"])
        case "completed" | "incomplete":
            response = event["response"]
            reason = (response.get("incomplete_details") or {}).get("reason")
            draft.ending = "filtered" if reason == "content_filter" else "cut off" if reason else "complete"
            draft.usage = _usage(response.get("usage") or {})
            while draft.sealed and draft.sealed[-1]["type"] == "reasoning":
                draft.sealed.pop()  # Reasoning that led to nothing is refused when replayed.
        case "failed":
            raise classify(target, None, event["response"].get("error"), {})
        case "error":
            raise classify(target, None, event, {})


def _take_item(draft: Draft, item: Json) -> None:
    def only(*names: str) -> Json:
        return {name: item[name] for name in ("type", *names) if item.get(name) is not None}

    if item["type"] == "function_call":
        draft.add_call(item["call_id"], item["name"], item["arguments"])
        draft.sealed.append(only("id"))
    elif item["type"] == "message":
        draft.sealed.append(only("id", "role", "status", "phase", "content"))
    elif item["type"] == "reasoning" and item.get("encrypted_content"):
        draft.sealed.append(only("id", "summary", "encrypted_content"))


def _usage(usage: Json) -> Usage:
    details = usage.get("input_tokens_details") or {}
    return Usage(
        prompt_tokens=usage.get("input_tokens") or 0,
        completion_tokens=usage.get("output_tokens") or 0,
        cached_tokens=details.get("cached_tokens") or 0,
        cache_write_tokens=details.get("cache_write_tokens") or 0,
    )
