"""Rows of the store, as the other layers see them."""

from datetime import datetime
from typing import Literal

from perdure.schemas.base import Schema, Text
from perdure.schemas.messages import Message, Usage, UserMessage

Ending = Literal["answered", "failed", "stopped", "paused"]


class Workspace(Schema):
    path: str
    host: str
    variables: dict[str, str]
    """PATH and the like, from the shell that began the session."""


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


class Turn(Schema):
    session: str
    number: int
    message_id: str
    step: int
    """The last step whose model reply is stored."""
    stop_requested: bool
    run_id: str
    """The workflow run that last took the turn up."""
    usage: Usage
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
    state: Literal["working", "idle"]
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
    last_progress: float
