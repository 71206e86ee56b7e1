"""Rows of the store, as the other layers see them."""

from datetime import datetime
from typing import Literal

from perdure.schemas.base import Schema, Text
from perdure.schemas.control import WaitReason
from perdure.schemas.messages import Message, Usage, UserMessage

Ending = Literal["answered", "failed", "stopped", "paused"]


class Workspace(Schema):
    path: str
    host: str
    variables: dict[str, str]
    """PATH and the like, from the shell that began the session."""
    umask: int = 0o022


class SessionRef(Schema):
    id: str
    name: str
    owner: str
    channel: str


class NewSession(Schema):
    name: str
    channel: str
    workspace: Workspace
    prompt: Text
    history: tuple[Message, ...] = ()


class Submission(Schema):
    """A message on its way into the inbox."""

    id: str
    sender: str
    session: NewSession
    """The session to join, and how to begin it if it does not exist."""
    message: UserMessage
    model: str | None = None
    """Switches the session to this model."""
    origin: str | None = None
    """A digest of the variables with which the sender's shell chose its model."""
    idempotency_key: str | None
    fingerprint: str
    """Tells a repeated request from a different one under the same key."""


class Receipt(Schema):
    message_id: str
    session: SessionRef


class Outcome(Schema):
    status: Ending
    text: Text
    """The answer, or a sentence on why there is none."""
    usage: Usage = Usage()


class Waiting(Schema):
    """Why an open turn is parked."""

    reason: WaitReason
    text: Text
    since: float

    @property
    def settings_could_help(self) -> bool:
        return self.reason != "rate limit"  # That wait is the provider's to set.

    @property
    def needs_a_person(self) -> bool:
        return self.reason in ("budget", "settings")


class Turn(Schema):
    session: str
    number: int
    message_id: str
    step: int
    """The last step whose model reply is stored."""
    stop_requested: bool
    run_id: str
    """The workflow run that last took the turn up."""
    origin: str | None
    waiting: Waiting | None
    outcome: Outcome | None
    """None while the turn is open."""

    @property
    def may_go_on(self) -> bool:
        return self.outcome is None and not self.stop_requested


class Intent(Schema):
    """A ledger entry: what a tool call is about to do, in a form that any attempt can finish."""

    kind: Literal["write", "command", "process", "opaque"]
    handle: str
    report: Text = ""
    """What to tell the model once it is done, where that is known beforehand."""


class SessionSummary(Schema):
    session: str
    state: Literal["working", "waiting", "idle"]
    waiting_for: str | None
    model: str | None
    """None: the main model of the settings."""
    channel: str
    workspace: str
    turns: int
    started_at: datetime
    updated_at: datetime


class Unfinished(Schema):
    """A session with an open turn or a message waiting."""

    session: SessionRef
    open_turn: int | None
    stop_requested: bool
    waiting: Waiting | None
    last_progress: float


class UsageTotal(Schema):
    group: str
    calls: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float
    unpriced_calls: int
    estimated_calls: int
