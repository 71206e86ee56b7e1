"""Everything that enters Temporal's history: ids, tool names, counts and statuses. Never content.

Open workflows hold these values and names across upgrades. Give each new field a default, and never
change one.
"""

from datetime import timedelta
from enum import StrEnum
from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer

from perdure.schemas.base import Schema


class Activity(StrEnum):
    NEXT_TURN = "next_turn"
    END_TURN = "end_turn"
    CALL_MODEL = "call_model"
    COMPACT = "compact"
    CHECK_GOAL = "check_goal"
    DELIVER = "deliver"
    DISPATCH = "dispatch"
    LEARN = "learn"
    DO_CHORE = "do_chore"
    TOOL_PREFIX = "tool:"


class Workflow(StrEnum):
    SESSION = "Session"
    DELIVERY = "Delivery"
    DISPATCH = "Dispatch"
    LEARNING = "Learning"
    CHORE = "Chore"


UNAVAILABLE = "Unavailable"
"""The failure type of an activity that could not reach the store."""


ToolWait = Literal["time", "event", "command", "question", "approval", "subagents"]
WaitReason = Literal["rate limit", "outage", "quota", "budget", "settings", ToolWait]


# Temporal's priorities, of which less is sooner.
AWAITED = 3
"""A person's own turn. It is the default."""
IN_BULK = 4
"""Subagents and jobs' runs."""
UNHURRIED = 5
"""Work that nobody is waiting on."""
WORKFLOW_TASK_TIMEOUT = timedelta(seconds=4)
"""How long a session is held up by a worker that dies during a workflow task or a local activity."""


LONGEST_SLEEP = 86_400
"""Seconds. A longer wait is made of several."""


class StepKey(Schema):
    """Names one piece of work, and is also its result's place in the transcript.

    Step 0 is the turn's input. In later steps, call 0 is the model's reply, or a message that joined,
    and calls 1 to n are the results of the reply's tool calls. Turn 0 is history that the session began
    with, a message a step.
    """

    session: str
    turn: int
    step: int
    call: int = 0

    @property
    def label(self) -> str:
        return f"{self.turn}.{self.step}.{self.call}"

    @property
    def position(self) -> tuple[int, int]:
        return self.turn, self.step

    def at(self, step: int, call: int = 0) -> "StepKey":
        return StepKey(session=self.session, turn=self.turn, step=step, call=call)


class SessionInput(Schema):
    session: str
    idle_seconds: float


class DeliveryInput(Schema):
    lane: str
    task_queue: str
    """That of the process that holds the channel's connection."""


class Wakening(Schema):
    job: str
    at: float
    """By Temporal's clock."""


class OpenTurn(Schema):
    resume_at: StepKey
    model: str
    seconds_left: float | None = None
    """A subagent's turn has a time limit."""
    is_last: bool = False
    """Nothing was in line behind it."""


class NextMove(Schema):
    turn: OpenTurn | None = None
    stay_seconds: float | None = None
    """With no turn: something is pending, so look again after this long instead of completing."""


class TurnEnding(Schema):
    session: str
    broken_turn: int | None = None
    """None: the workflow was cancelled, which stops all of the session's work."""


class _Sparse(Schema):
    """Leaves its defaults out of the history, where every byte is paid for at every step."""

    @model_serializer(mode="wrap")
    def _without_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        return {
            name: value
            for name, value in serialize(self).items()
            if getattr(self, name) != fields[name].default
        }


class ModelRequest(_Sparse):
    """One attempt at a step, and what the earlier attempts at it have led to."""

    key: StepKey
    compact: bool = False
    """Make room first."""
    check: bool = False
    """See whether the last reply has met the task's goal."""
    failures: int = 0
    """Of any provider. Lost workers don't count."""
    bad_replies: int = 0
    adjustments: int = 0
    summary_failures: int = 0
    overflows: int = 0
    must_shrink: bool = False
    """The provider said that the request is too long, whatever our own count says."""
    escalated: bool = False
    """The cheap model was tried, and the turn needs the main one."""
    max_output: int | None = None

    def but(self, **changes: object) -> "ModelRequest":
        return self.model_copy(update=changes)


class PlannedCall(Schema):
    tool: str
    group: str | None = None
    """Neighbouring calls of one group run side by side."""
    pace: Literal["quick", "unknown", "apart"] = "unknown"
    """Where it runs: in a local activity; there until it proves slow; or only in an ordinary one."""


class ModelStep(_Sparse):
    """What to do after an attempt. With neither calls nor `again`, the store has the next move."""

    calls: tuple[PlannedCall, ...] = ()
    again: ModelRequest | None = None
    wait_seconds: float = 0
    waiting_for: WaitReason | None = None
    is_settled: bool = False
    """The turn is over, and nothing that it began will wake the session."""
    model: str | None = None
    """The model that the next attempt is likely to use, where that is known."""


class Child(Schema):
    session: str
    workflow_id: str


class ToolStep(_Sparse):
    status: Literal["done", "failed", "skipped", "waiting", "slow"]
    characters: int = 0
    waiting_for: WaitReason | None = None
    wait_seconds: float = 0
    """A waiting call is run again at the next signal, or after this long."""
    children: tuple[Child, ...] = ()
    """Subagents whose workflows are to be started."""
