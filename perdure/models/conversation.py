"""A session's messages in Chat Completions form, encoded once and extended step by step."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json, to_json

from perdure.schemas.control import StepKey
from perdure.schemas.messages import AssistantMessage, Message, ToolCall, ToolResult


@dataclass(frozen=True)
class Conversation:
    encoded: bytes
    """The inside of the request's `messages` array."""
    up_to: StepKey
    """The first step that is not included."""

    @classmethod
    def begin(cls, session_id: str, prompt: str) -> Self:
        return cls(
            to_json({"role": "system", "content": prompt}), StepKey(session=session_id, turn=0, step=0)
        )

    def extended(self, messages: Sequence[Message], up_to: StepKey) -> "Conversation":
        return Conversation(b",".join([self.encoded, *(to_json(_on_the_wire(m)) for m in messages)]), up_to)


def _on_the_wire(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if isinstance(message, ToolResult):
        wire["tool_call_id"] = message.call_id
    elif isinstance(message, AssistantMessage) and message.calls:
        wire["tool_calls"] = [_call_on_the_wire(call) for call in message.calls]
    return wire


def _call_on_the_wire(call: ToolCall) -> dict[str, Any]:
    """Providers refuse a request that replays a malformed call, even one that they produced."""
    try:
        valid = isinstance(from_json(call.arguments, allow_inf_nan=False), dict)
    except ValueError:
        valid = False
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "_"
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": name, "arguments": call.arguments if valid else "{}"},
    }
