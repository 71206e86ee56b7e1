"""A reply while it streams in, whichever API it comes by."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.models.failures import Failure, ModelError
from perdure.models.markup import MarkupFilter
from perdure.schemas.messages import AssistantMessage, ToolCall, Usage

MAX_CALLS = 256
"""Per reply. More is a model stuck in a loop, and would flood the workflow's history."""

Ending = Literal["complete", "cut off", "filtered", "overflow"]
OnText = Callable[[int, str], None]
"""Gets each piece of visible text with its offset in the reply."""


@dataclass
class DraftCall:
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra: dict[str, Any] | None = None


@dataclass
class Draft:
    text: MarkupFilter
    on_text: OnText
    calls: list[DraftCall] = field(default_factory=list)
    reasoning: str = ""
    reasoning_field: str | None = None
    sealed: list[dict[str, Any]] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    ending: Ending | None = None
    """None until the provider says that the reply is over."""
    _passed_on: int = 0
    _thinking_seen: int = 0

    def add_text(self, text: str) -> None:
        self.text.feed(text)
        if self._thinking_seen != len(self.text.thinking) and self.text.saw_stray_close:
            self._passed_on, self._thinking_seen = 0, len(self.text.thinking)  # Start the preview again.
        if new := self.text.visible[self._passed_on :]:
            self.on_text(self._passed_on, new)
            self._passed_on += len(new)

    def add_call(self, call_id: str = "", name: str = "", arguments: str = "") -> DraftCall:
        if len(self.calls) == MAX_CALLS:
            raise ModelError(Failure.BAD_REPLY, f"The model made over {MAX_CALLS} tool calls in one reply.")
        self.calls.append(DraftCall(call_id, name, arguments))
        return self.calls[-1]

    @property
    def output_bytes(self) -> int:
        parts = [
            self.text.visible,
            self.text.thinking,
            self.reasoning,
            *(call.arguments for call in self.calls),
        ]
        return sum(len(part.encode(errors="replace")) for part in parts)

    def finish(self) -> AssistantMessage:
        self.text.finish(cut_off=self.ending == "cut off")
        if self.ending is None:
            raise ModelError(Failure.BAD_REPLY, "The provider's reply ended before it was complete.")
        if self.ending == "filtered":
            raise ModelError(Failure.FILTERED, "The provider's content filter stopped the reply.")
        if self.ending == "overflow":
            raise ModelError(Failure.OVERFLOW, "The model ran out of room in its context window.")
        if not (self.text.visible.strip() or self.calls):
            why = ": it reached its output limit while thinking" * (self.ending == "cut off")
            raise ModelError(Failure.BAD_REPLY, f"The model sent an empty reply{why}.")
        calls: dict[str, ToolCall] = {}
        for call in self.calls:
            call_id = call.id if call.id and call.id not in calls else secrets.token_hex(5)[:9]
            calls[call_id] = ToolCall(id=call_id, name=call.name, arguments=call.arguments, extra=call.extra)
        return AssistantMessage(
            content=self.text.visible,
            calls=tuple(calls.values()),
            cut_off=self.ending == "cut off",
            call_as_text=self.text.saw_call and not calls,
            reasoning=self.reasoning or self.text.thinking.strip(),
            reasoning_field=self.reasoning_field,
            sealed=tuple(self.sealed),
        )
