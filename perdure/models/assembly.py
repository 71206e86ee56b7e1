"""Builds one reply from the chunks of a Chat Completions stream."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from perdure.models.errors import ModelError
from perdure.schemas.messages import AssistantMessage, ToolCall, Usage

MAX_CALLS = 256
"""Per reply. More is a model stuck in a loop, and would flood the workflow's history."""


@dataclass
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ReplyBuilder:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._calls: list[_PartialCall] = []
        self._latest_at: dict[int | None, _PartialCall] = {}
        self._finish_reason: str | None = None
        self._usage = Usage()

    @property
    def is_finished(self) -> bool:
        return self._finish_reason is not None

    def add(self, chunk: dict[str, Any]) -> str:
        """Take in a chunk. Returns its text."""
        if usage := chunk.get("usage"):
            self._usage = Usage(**{name: usage.get(name) or 0 for name in Usage.model_fields})
        if not chunk.get("choices"):
            return ""
        choice = chunk["choices"][0]
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = choice.get("delta") or {}
        for fragment in delta.get("tool_calls") or ():
            self._add_call_fragment(fragment)
        text: str = delta.get("content") or delta.get("refusal") or ""
        self._text.append(text)
        return text

    def _add_call_fragment(self, fragment: dict[str, Any]) -> None:
        index, call_id, function = fragment.get("index"), fragment.get("id"), fragment.get("function") or {}
        call = self._latest_at.get(index)
        # Some servers give every call index 0, or none: then only a new id marks the next call.
        if call is None or (call_id and call.id and call_id != call.id and function.get("name")):
            call = self._latest_at[index] = _PartialCall()
            self._calls.append(call)
            if len(self._calls) > MAX_CALLS:
                raise ModelError(f"The model made over {MAX_CALLS} tool calls in one reply.", transient=False)
        call.id = call.id or call_id or ""
        call.name = call.name or function.get("name") or ""
        if (arguments := function.get("arguments")) is not None:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def build(self, model: str) -> AssistantMessage:
        text = "".join(self._text)
        if self._finish_reason == "content_filter":
            raise ModelError("The provider's content filter stopped the reply.", transient=False)
        if not (text.strip() or self._calls):
            raise ModelError("The model sent an empty reply.", transient=True)
        calls: dict[str, ToolCall] = {}
        for call in self._calls:
            call_id = call.id if call.id and call.id not in calls else f"call_{secrets.token_hex(8)}"
            calls[call_id] = ToolCall(id=call_id, name=call.name, arguments="".join(call.arguments))
        cut_off = self._finish_reason == "length"
        return AssistantMessage(
            content=text, calls=tuple(calls.values()), cut_off=cut_off, model=model, usage=self._usage
        )
