"""Chat Completions requests, in the dialects of its many servers."""

from pydantic_core import to_json

from perdure.models.apis.base import CACHE_HERE, Json, Prompt, images, is_own, splice, user_text, wire_calls
from perdure.models.apis.chat_stream import ChatStream
from perdure.models.apis.openai_transport import OpenAITransport
from perdure.models.draft import Draft
from perdure.models.health import Route
from perdure.models.targets import Target
from perdure.schemas.context import Step
from perdure.schemas.messages import AssistantMessage, ToolCall, UserMessage

_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatApi:
    def __init__(self) -> None:
        self._transport = OpenAITransport()

    def encode(self, target: Target, step: Step) -> list[Json]:
        first, *results = step.messages
        if isinstance(first, UserMessage):
            text, urls = user_text(target, first), images(target, first)
            parts = [
                {"type": "text", "text": text},
                *({"type": "image_url", "image_url": {"url": u}} for u in urls),
            ]
            return [{"role": "user", "content": parts if urls else text}]
        assert isinstance(first, AssistantMessage)
        calls = wire_calls(target, step)
        answers = zip(calls, results, strict=True)
        return [
            _assistant(target, first, calls),
            *(
                {"role": "tool", "tool_call_id": call.id, "content": result.content}
                for call, result in answers
            ),
        ]

    def body(self, target: Target, prompt: Prompt, max_output: int | None) -> bytes:
        dialect = target.dialect
        # One breakpoint stays on the system prompt. The top-level one follows the last message.
        marked = [{"type": "text", "text": prompt.system, "cache_control": CACHE_HERE}]
        system = to_json({"role": "system", "content": marked if dialect.cache_control else prompt.system})
        head = {
            "model": target.name,
            "stream": True,
            "stream_options": {"include_usage": True} if dialect.stream_usage else None,
            "cache_control": CACHE_HERE if dialect.cache_control else None,
            "tools": [{"type": "function", "function": tool} for tool in prompt.tools],
        }
        tail = {
            "prompt_cache_key": prompt.cache_key if dialect.cache_key else None,
            dialect.max_tokens_field: max_output,
        }
        return splice(head | target.extra_body, "messages", system + b"," + prompt.items, tail)

    async def stream(self, route: Route, body: bytes, headers: dict[str, str], draft: Draft) -> None:
        if await self._transport.stream(route, "/chat/completions", body, headers, ChatStream(draft).take):
            draft.ending = draft.ending or "complete"

    async def aclose(self) -> None:
        await self._transport.aclose()


def _assistant(target: Target, reply: AssistantMessage, calls: list[ToolCall]) -> Json:
    wire: Json = {"role": "assistant", "content": reply.content}
    own, dialect = is_own(target, reply), target.dialect
    if dialect.reasoning == "always":
        wire["reasoning_content"] = reply.reasoning
    elif dialect.reasoning == "own" and own:
        if reply.sealed:
            wire["reasoning_details"] = reply.sealed
        elif reply.reasoning and reply.reasoning_field:
            wire[reply.reasoning_field] = reply.reasoning
    for number, call in enumerate(calls):
        item: Json = {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        if extra := call.extra or (_NO_SIGNATURE if dialect.signatures and number == 0 else None):
            item["extra_content"] = extra
        wire.setdefault("tool_calls", []).append(item)
    return wire
