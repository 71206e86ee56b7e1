"""The model's script for the comparison: a prompt names a task, whose kind says how the turn goes."""

import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.agents import Agent
from perdure.testing import Reply, Request, call
from perdure.testing.views import text_of

ANSWER = "All done."
STEPS = 20
_PROMPT = re.compile(r"task-[a-z]+-\d+")
_ASIDE = Reply("Nothing to add.")  # To a title or a review, asked for on the side.


@dataclass
class Task:
    prompt: str
    kind: str
    agent: Agent
    arrivals: list[float] = field(default_factory=list)
    """When each of its requests reached the model."""
    results: list[str] = field(default_factory=list)
    """The latest tool result in each."""
    first_request: Request | None = None
    first_token_sent_at: float = 0

    def file(self, step: int) -> Path:
        return self.agent.workspace / f"{self.prompt}-{step}.txt"

    def write_files(self, count: int):
        self.agent.workspace.mkdir(parents=True, exist_ok=True)
        for step in range(1, count + 1):
            self.file(step).write_text(f"marker-{step}\n" + "A line of notes.\n" * 60)


class Tasks:
    def __init__(self):
        self._numbers = itertools.count()
        self._tasks: dict[str, Task] = {}

    def new(self, kind: str, agent: Agent) -> Task:
        task = Task(f"task-{kind}-{next(self._numbers)}", kind, agent)
        self._tasks[task.prompt] = task
        return task

    def script(self, request: Request) -> Reply:
        prompt, since = _latest_prompt(request)
        replies = [text_of(message.get("content")) for message in since if message["role"] == "assistant"]
        if prompt not in self._tasks or not request.body.get("tools") or ANSWER in replies:
            return _ASIDE
        task, step = self._tasks[prompt], len(replies) + 1
        if len(task.arrivals) > STEPS:
            return _ASIDE  # A review that quotes the prompt must not play the steps again.
        results = [text_of(message["content"]) for message in since if message["role"] == "tool"]
        task.results.append(results[-1] if results else "")
        task.arrivals.append(request.received_at)
        match task.kind:
            case "plain":
                task.first_request = task.first_request or request
            case "slow":
                return Reply(ANSWER, delay=1)
            case "streamed":
                return Reply(chunks=timed_chunks(task, request), chunk_delay=0.05)
            case "read" if step <= STEPS:
                return call(task.agent.read_tool, path=str(task.file(step)))
            case "shell" if step <= STEPS:
                return call(task.agent.shell_tool, command=f"echo marker-$(({step}))")
            case "interrupted" if len(task.arrivals) == 1:
                return call(task.agent.read_tool, path=str(task.file(1)))
            case "interrupted" if len(task.arrivals) == 2:
                return Reply(ANSWER, delay=600)  # The kill comes first.
        return Reply(ANSWER)


def _latest_prompt(request: Request) -> tuple[str | None, list[dict]]:
    """With the messages after it. OpenClaw adds user messages of its own, so it may not be the last."""
    for index, message in reversed(list(enumerate(request.messages))):
        if message["role"] == "user" and (found := _PROMPT.search(text_of(message["content"]))):
            return found[0], request.messages[index + 1 :]
    return None, []


def timed_chunks(task: Task, request: Request) -> Iterator[dict]:
    """The server takes each chunk just before it writes it, so the time noted is that of sending."""

    def chunk(delta: dict, finish_reason: str | None = None) -> dict:
        envelope = {"id": task.prompt, "object": "chat.completion.chunk", "model": request.model}
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return envelope | {"created": int(time.time()), "choices": [choice]}

    first, *rest = re.findall(r" ?\S+", ANSWER)
    yield chunk({"role": "assistant"})
    task.first_token_sent_at = task.first_token_sent_at or time.perf_counter()
    for word in (first, *rest):
        yield chunk({"content": word})
    yield chunk({}, "stop")
