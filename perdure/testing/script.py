"""What a script sees and what it says."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    headers: Mapping[str, str]
    size: int
    """Of the body, in bytes."""
    received_at: float
    """By `time.perf_counter`."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = self.body["messages"]
        return messages

    @property
    def prompt(self) -> str:
        """The latest message from the user."""
        return str(self.messages[self._turn_start()]["content"])

    @property
    def step(self) -> int:
        """1 for a turn's first request. A retried request has the same step."""
        return 1 + sum(message["role"] == "assistant" for message in self.messages[self._turn_start() :])

    @property
    def results(self) -> list[str]:
        """This turn's tool results so far."""
        return [m["content"] for m in self.messages[self._turn_start() :] if m["role"] == "tool"]

    @property
    def last_result(self) -> str:
        return self.results[-1]

    def _turn_start(self) -> int:
        return next(i for i in reversed(range(len(self.messages))) if self.messages[i]["role"] == "user")


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence[tuple[str, str]] = ()
    """Tool names with their arguments as sent, so a script can send broken JSON too."""
    finish_reason: str | None = None
    delay: float = 0
    """Seconds before the first byte."""
    chunk_delay: float = 0
    status: int = 200
    """Any other makes `text` the message of an error."""
    headers: Mapping[str, str] = field(default_factory=dict)
    hang_up: bool = False
    """End the stream after the content, without finishing it."""
    chunks: Sequence[Mapping[str, Any]] | None = None
    """Send exactly these chunks instead."""


Responder = Callable[[Request], Reply | Awaitable[Reply]]
Script = Responder | Sequence[Reply | Responder]
"""A function of the request, or one entry for each step of a turn."""


def call(tool: str, /, **arguments: Any) -> Reply:
    return Reply(calls=[(tool, json.dumps(arguments))])


def calls(*replies: Reply) -> Reply:
    """Several tool calls in one reply."""
    return Reply(calls=[each for reply in replies for each in reply.calls])
