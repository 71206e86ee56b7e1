"""What a script sees and what it says."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from perdure.testing.views import VIEWS, Api, text_of

_SENT = re.compile(r"\n\n\[Sent [^\]]*\]\Z")


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    headers: Mapping[str, str]
    size: int
    """Of the body, in bytes."""
    received_at: float
    """By `time.perf_counter`."""
    raw: bytes = field(default=b"", repr=False)
    api: Api = "chat"
    key: str = ""

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def purpose(self) -> str | None:
        return self.headers.get("X-Perdure-Purpose")

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """As Chat Completions has them, whichever API was called."""
        return VIEWS[self.api](self.body)

    @property
    def prompt(self) -> str:
        """The text of the latest message from the user, without the time that Perdure adds."""
        return _SENT.sub("", text_of(self.messages[self._turn_start()]["content"]))

    @property
    def texts(self) -> list[str]:
        """The text of every message after the system prompt, likewise."""
        return [_SENT.sub("", text_of(m["content"])) for m in self.messages if m["role"] != "system"]

    @property
    def step(self) -> int:
        """1 for a turn's first request. A retried request has the same step."""
        return 1 + sum(message["role"] == "assistant" for message in self.messages[self._turn_start() :])

    @property
    def results(self) -> list[str]:
        """This turn's tool results so far."""
        return [text_of(m["content"]) for m in self.messages[self._turn_start() :] if m["role"] == "tool"]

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
    """Send exactly these chunks instead. Where the API names its events, each is named by its `type`."""
    reasoning: str = ""
    body: Any = None
    """With a `status` other than 200, send exactly this JSON."""
    usage: Mapping[str, int] | None = None
    """Overrides any of `prompt_tokens` (the total), `completion_tokens`, `cached_tokens` and
    `cache_write_tokens`. If it is empty, Chat Completions reports no usage."""


Responder = Callable[[Request], Reply | Awaitable[Reply]]
Script = Responder | Sequence[Reply | Responder]
"""A function of the request, or one entry for each step of a turn."""


def call(tool: str, /, **arguments: Any) -> Reply:
    return Reply(calls=[(tool, json.dumps(arguments))])


def calls(*replies: Reply) -> Reply:
    """Several tool calls in one reply."""
    return Reply(calls=[each for reply in replies for each in reply.calls])
