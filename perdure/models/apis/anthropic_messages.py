"""Anthropic's Messages API. Its SDK is an extra, so this is imported only when it is used."""

import json
from typing import Any, cast

import anthropic
import httpx2
from cachetools import LRUCache

from perdure.models.apis.base import (
    CACHE_HERE,
    CONNECT_SECONDS,
    Json,
    Prompt,
    images,
    is_own,
    splice,
    user_text,
    while_it_flows,
    wire_calls,
)
from perdure.models.draft import Draft, Ending
from perdure.models.failures import classify, unreachable
from perdure.models.health import Route
from perdure.models.targets import Target
from perdure.schemas.context import Step
from perdure.schemas.messages import AssistantMessage, ToolResult, Usage, UserMessage

_USUAL_MAX_OUTPUT = 32_000
_ENDINGS: dict[str, Ending] = {
    "max_tokens": "cut off",
    "refusal": "filtered",
    "model_context_window_exceeded": "overflow",
}


class AnthropicApi:
    def __init__(self) -> None:
        self._http = anthropic.DefaultAioHttpClient()
        self._clients: LRUCache[tuple[str, str | None], anthropic.AsyncAnthropic] = LRUCache(64)

    def encode(self, target: Target, step: Step) -> list[Json]:
        first, *results = step.messages
        if isinstance(first, UserMessage):
            blocks = [*map(_image, images(target, first)), {"type": "text", "text": user_text(target, first)}]
            return [{"role": "user", "content": blocks}]
        assert isinstance(first, AssistantMessage)
        calls = wire_calls(target, step)
        blocks = [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(c.arguments)} for c in calls
        ]
        if first.sealed and is_own(target, first):
            in_order = iter(blocks)  # Thinking must keep its place among the other blocks.
            blocks = [next(in_order) if block["type"] == "tool_use" else block for block in first.sealed]
        else:
            blocks.insert(0, {"type": "text", "text": first.content})
        blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
        answers = [
            {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": result.content,
                "is_error": result.failed,
            }
            for call, result in zip(calls, cast(list[ToolResult], results), strict=True)
        ]
        return [
            {"role": "assistant", "content": blocks},
            *([{"role": "user", "content": answers}] if answers else []),
        ]

    def body(self, target: Target, prompt: Prompt, max_output: int | None) -> bytes:
        # One breakpoint stays on the system prompt. The top-level one follows the last message.
        cache = {"cache_control": CACHE_HERE} if target.dialect.cache_control else {}
        head = {
            "model": target.name,
            "stream": True,
            **cache,
            "tools": [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in prompt.tools
            ],
            "system": [{"type": "text", "text": prompt.system, **cache}],
        }
        room = max(256, target.window - prompt.tokens)
        return splice(
            head | target.extra_body,
            "messages",
            prompt.items,
            {"max_tokens": min(max_output or _USUAL_MAX_OUTPUT, room)},
        )

    async def stream(self, route: Route, body: bytes, headers: dict[str, str], draft: Draft) -> None:
        target, reader = route.target, _Reader(draft)
        options: anthropic.RequestOptions = {
            "headers": headers,
            "timeout": anthropic.Timeout(target.timeout, connect=CONNECT_SECONDS),
        }
        try:
            async with await self._client(route).post(
                "/v1/messages",
                content=body,
                options=options,
                cast_to=object,
                stream=True,
                stream_cls=anthropic.AsyncStream[object],
            ) as events:
                async for event in while_it_flows(events, target):
                    reader.take(event)
        except anthropic.APIStatusError as error:
            # An error inside a stream comes with the stream's own 200.
            status = error.status_code if error.status_code >= 400 else None
            raise classify(target, status, error.body, error.response.headers) from None
        except (anthropic.APIConnectionError, httpx2.RequestError) as error:
            raise unreachable(target, error.__cause__) from None

    async def aclose(self) -> None:
        await self._http.aclose()

    def _client(self, route: Route) -> anthropic.AsyncAnthropic:
        url, key = account = str(route.target.url).rstrip("/").removesuffix("/v1"), route.key
        if account not in self._clients:
            self._clients[account] = anthropic.AsyncAnthropic(
                base_url=url, api_key=key or "none", max_retries=0, http_client=self._http
            )
        return self._clients[account]


class _Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._counts: dict[str, Any] = {}
        self._stop_reason = ""

    def take(self, event: Json) -> None:
        draft = self._draft
        match event:
            case {"type": "message_start", "message": message}:
                self._count(message.get("usage"))
            case {"type": "content_block_start", "content_block": {"type": "tool_use"} as block}:
                draft.add_call(block["id"], block["name"])
                draft.sealed.append({"type": "tool_use"})
            case {"type": "content_block_start", "content_block": block}:
                draft.sealed.append({key: value for key, value in block.items() if value is not None})
            case {"type": "content_block_delta", "delta": delta}:
                self._take_delta(delta)
            case {"type": "message_delta", "delta": delta}:
                self._stop_reason = delta.get("stop_reason") or self._stop_reason
                self._count(event.get("usage"))
            case {"type": "message_stop"}:
                draft.ending = _ENDINGS.get(self._stop_reason, "complete")
                if not any("thinking" in block["type"] for block in draft.sealed):
                    draft.sealed.clear()  # The stored form already says it all.

    def _take_delta(self, delta: Json) -> None:
        draft, block = self._draft, self._draft.sealed[-1]
        for name in delta.keys() & {"text", "thinking", "signature"}:
            block[name] = block.get(name, "") + delta[name]
        draft.reasoning += delta.get("thinking", "")
        if "text" in delta:
            draft.add_text(delta["text"])
        if "partial_json" in delta:
            draft.calls[-1].arguments += delta["partial_json"]

    def _count(self, usage: Json | None) -> None:
        """Counts are running totals, and `input_tokens` leaves out what the cache served or took."""
        self._counts |= {name: count for name, count in (usage or {}).items() if count}
        read, written = (self._counts.get(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
        self._draft.usage = Usage(
            prompt_tokens=self._counts.get("input_tokens", 0) + read + written,
            completion_tokens=self._counts.get("output_tokens", 0),
            cached_tokens=read,
            cache_write_tokens=written,
        )


def _image(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    header, _, data = url.partition(",")
    media_type = header.removeprefix("data:").partition(";")[0]
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
