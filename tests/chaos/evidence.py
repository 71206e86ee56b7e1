"""What the outside world saw of a run. Nothing here comes from Perdure's store.

Every piece of work has a *ticket* that begins with its user's name, such as `user3-17`. A subagent's adds
`-c1`, and that of a job's slot `-s` and the slot's time. Every reply of the model has a number of its own,
its *take*, so two replies to one request can be told apart wherever they turn up.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

USER = re.compile(r"user\d+")
_TICKET = r"user\d+-\d+(?:-[cs]\d+)?"
TICKET = re.compile(_TICKET)
ORDER = re.compile(rf"Do (?P<ticket>{_TICKET}) as (?P<kind>\w+)\.")
STEP = re.compile(rf"Step (?P<ticket>{_TICKET}) (?P<action>\w+), take (?P<take>\d+)\.")
ANSWER = re.compile(rf"Done(?P<tickets>(?: {_TICKET})*), take (?P<take>\d+)\.")
MARK = re.compile(rf"(?P<ticket>{_TICKET}):(?P<action>\w+):(?P<take>\d+):end")
"""A full disk can cut one short, and that is then no mark."""


class Response(NamedTuple):
    at: float
    text: str


@dataclass
class Message:
    ticket: str
    kind: str
    way: str
    """`http` or `chat`."""
    conversation: str
    sent_at: float
    responses: list[Response] = field(default_factory=list)
    """As its sender first saw the answer, and again for each repeat with the same Idempotency-Key."""


@dataclass
class ModelCall:
    at: float
    worker: str
    prompt: str
    transcript: tuple[tuple[str, str], ...]
    """Roles and texts."""
    take: int
    session: str | None
    """Its first ticket. None for work in the background, such as learning."""
    fault: str | None = None

    @property
    def step(self):
        """Counted from the session's start, and from 0."""
        return sum(role == "assistant" for role, _ in self.transcript)


@dataclass
class Decision:
    ticket: str
    approves: bool
    seen_at: float
    made_at: float
    had_run: bool
    """Its command's mark was there before the decision was sent."""


@dataclass
class Job:
    ticket: str
    every: int | None
    """Seconds. None if it is to run once."""
    slots: list[tuple[int, str]] = field(default_factory=list)
    """The time and the status of each, as the API lists them."""


@dataclass
class Fault:
    kind: str
    target: str
    began: float
    ended: float
    in_flight: int
    """How many messages were waiting for their answers as it began."""


@dataclass
class Evidence:
    messages: list[Message] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    chats: dict[str, list[Response]] = field(default_factory=dict)
    """By user: the bot's posts, as they stood at the end."""
    files: dict[tuple[str, str, str], str] = field(default_factory=dict)
    """By home, workspace and name."""
    violations: list[str] = field(default_factory=list)
    """What the model's server or Slack refused as malformed."""
    counts: dict[str, int] = field(default_factory=dict)
    """Of things that are worth knowing and break no promise."""
    gave_up: bool = False
    """The run was ended because it stood still."""


def user_of(ticket):
    return USER.match(ticket)[0]


def answer_in(post):
    """A heading may come before an answer. In a draft, a line on its state comes after."""
    return ANSWER.fullmatch(post.rpartition("\n")[2])
