"""Everything that enters Temporal's history: ids, tool names, counts and statuses. Never content.

Open workflows hold these values and names across upgrades. Give each new field a default.
"""

from enum import StrEnum
from typing import Literal

from perdure.schemas.base import Schema


class Activity(StrEnum):
    NEXT_TURN = "next_turn"
    END_TURN = "end_turn"
    CALL_MODEL = "call_model"
    TOOL_PREFIX = "tool:"


class Attribute(StrEnum):
    CHANNEL = "PerdureChannel"
    USER = "PerdureUser"
    STATE = "PerdureState"


UNAVAILABLE = "Unavailable"
"""The failure type of an activity that could not reach the store."""


class StepKey(Schema):
    """Names one piece of work, and is also its result's place in the transcript.

    Step 0 is the turn's input. In later steps, call 0 is the model's reply and calls 1 to n are the
    results of its tool calls. Turn 0 is history that the session began with.
    """

    session: str
    turn: int
    step: int
    call: int = 0

    @property
    def label(self) -> str:
        return f"{self.turn}.{self.step}.{self.call}"

    def at(self, step: int, call: int = 0) -> "StepKey":
        return StepKey(session=self.session, turn=self.turn, step=step, call=call)


class SessionInput(Schema):
    session: str
    idle_seconds: float


class OpenTurn(Schema):
    resume_at: StepKey
    model: str


class TurnEnding(Schema):
    key: StepKey
    reason: Literal["cancelled", "error"]


class ModelRequest(Schema):
    key: StepKey
    failures: int = 0
    """How often the provider has failed this step. Lost workers don't count."""


class PlannedCall(Schema):
    tool: str
    side_by_side: bool = False
    quick: bool = False
    """Runs as a local activity."""


class ModelStep(Schema):
    """What to do after a model call. With no calls and no wait, the store has the next move."""

    calls: tuple[PlannedCall, ...] = ()
    wait_seconds: float | None = None
    provider_failed: bool = False


class ToolStep(Schema):
    status: Literal["done", "failed", "skipped"]
    characters: int = 0
