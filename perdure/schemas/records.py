"""Rows of the store, as the other layers see them."""

import time
from datetime import datetime
from typing import Literal

from pydantic import Field

from perdure.schemas.base import Schema, Text
from perdure.schemas.chat import Place
from perdure.schemas.control import WaitReason
from perdure.schemas.messages import Message, Usage, UserMessage
from perdure.schemas.tasks import Ending, Policy, Task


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
    host: str

    @property
    def workflow_id(self) -> str:
        """Its tail keeps it apart from a deleted session of the same name, and from a lost host's run."""
        return f"{self.owner}/{self.name}/{self.id[:8]}@{self.host}"


class NewSession(Schema):
    name: str
    channel: str
    workspace: Workspace
    prompt: Text
    history: tuple[Message, ...] = ()
    policy: Policy = Policy()


class Submission(Schema):
    """A message on its way into the inbox."""

    task: Task
    """Its id is the message's."""
    owner: str
    """Of the session."""
    session: NewSession
    """The session to join, and how to begin it if it does not exist."""
    message: UserMessage
    model: str | None = None
    """Switches the session to this model."""
    when_busy: Literal["join", "answer or queue", "queue"] = "join"
    notify: Place | str | None = None
    idempotency_key: str | None
    fingerprint: str
    """Tells a repeated request from a different one under the same key."""


class Receipt(Schema):
    message_id: str
    session: SessionRef
    warnings: tuple[Text, ...] = ()


class Outcome(Schema):
    status: Ending
    text: Text
    """The answer, or a sentence on why there is none."""
    usage: Usage = Usage()
    goes_on: bool = False
    """Subagents or a wait will wake the session again."""


CURED_BY_SETTINGS: tuple[WaitReason, ...] = ("outage", "quota", "budget", "settings")
NEEDS_A_PERSON: tuple[WaitReason, ...] = ("budget", "settings", "question", "approval")


class Waiting(Schema):
    """Why an open turn is parked."""

    reason: WaitReason
    text: Text
    since: float
    until: float | None = None
    """When a waiting tool call gives up or is due."""
    approval: str | None = None
    choices: tuple[Text, ...] = ()
    """Of a question. The text has them too."""

    @property
    def needs_a_person(self) -> bool:
        return self.reason in NEEDS_A_PERSON


class Turn(Schema):
    session: str
    number: int
    message_id: str
    task: Task
    step: int = 0
    """The last stored step: a model reply, or an input."""
    replies: int = 0
    """Since a person last began a turn, or since the goal was last checked."""
    checks: int = 0
    """Of its goal, that have failed."""
    stop_requested: bool = False
    deadline: float | None = None
    waiting: Waiting | None = None
    outcome: Outcome | None = None
    """None while the turn is open."""
    started_at: float = Field(default_factory=time.time)

    @property
    def may_go_on(self) -> bool:
        return self.outcome is None and not self.stop_requested


class Intent(Schema):
    """A ledger entry: what a tool call is about to do, in a form that any attempt can finish."""

    kind: Literal["write", "command", "process", "opaque", "wait"]
    handle: str
    subject: Text = ""
    """The path or the command."""
    report: Text = ""
    """What to tell the model once it is done, where that is known beforehand."""


class SessionSummary(Schema):
    session: str
    state: Literal["working", "waiting", "idle"]
    waiting_for: str | None
    model: str | None
    """None: the main model of the settings."""
    channel: str
    parent: str | None
    """Set for a subagent."""
    workspace: str
    turns: int
    started_at: datetime
    updated_at: datetime


class UsageTotal(Schema):
    group: str
    calls: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float
    unpriced_calls: int
    estimated_calls: int
