"""What a follower of a turn sees as it runs."""

from typing import Literal, Self

from perdure.schemas.base import Schema, Text
from perdure.schemas.control import WaitReason
from perdure.schemas.messages import Usage
from perdure.schemas.records import Ending, Turn


class TurnEvent(Schema):
    message_id: str


class TextDelta(TurnEvent):
    type: Literal["text"] = "text"
    step: int
    offset: int
    """Where the text sits in the step's reply. A retry starts again from 0."""
    text: Text


class ToolProgress(TurnEvent):
    type: Literal["tool"] = "tool"
    step: int
    name: str
    state: Literal["started", "resumed", "done", "failed"]
    detail: Text


class Notice(TurnEvent):
    type: Literal["notice"] = "notice"
    text: Text
    waiting_for: WaitReason | None = None
    """Set when the turn is parked."""


class Finished(TurnEvent):
    """Sent only after the outcome is stored."""

    type: Literal["finished"] = "finished"
    status: Ending
    step: int
    text: str
    usage: Usage

    @classmethod
    def of(cls, turn: Turn) -> Self:
        assert turn.outcome is not None
        return cls(message_id=turn.message_id, step=turn.step, **turn.outcome.model_dump())


Event = TextDelta | ToolProgress | Notice | Finished
