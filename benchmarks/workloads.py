"""The measurements. Each gives every agent the same prompts and checks that the work was done."""

import asyncio
import itertools
import json
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import aiohttp

from benchmarks.agents import Agent
from benchmarks.installing import SKILL_COUNT, SKILLS
from benchmarks.tasks import ANSWER, STEPS, Task, Tasks
from perdure.testing import Request
from perdure.testing.views import text_of

BURST_SECONDS = 240
"""A request that is unanswered by then counts as failed."""


@dataclass(frozen=True)
class Figure:
    value: float | None
    note: str = ""
    failed_requests: int = 0


class Workloads:
    """Those of one agent in one home."""

    def __init__(self, agent: Agent, tasks: Tasks, http: aiohttp.ClientSession, *, quick: bool):
        self.agent = agent
        self._tasks = tasks
        self._http = http
        self._quick = quick
        self._serving = False
        self._hundred_sessions: Figure | None = None

    async def serve(self):
        """A first turn loads what the agent loads lazily, so that no row pays for it."""
        if not self._serving:
            self.agent.start()
            self.agent.settle()
            self._idle_mb = self.agent.memory_mb()
            await self._turn(self._task("plain"))
            self.agent.finish_first_use()
            self._serving = True
        self.agent.settle()

    async def one_shot_ms(self, *, service_up: bool) -> Figure:
        times = []
        for _ in range(1 + self._repeats(3)):
            command = self.agent.one_shot_command(self._task("plain").prompt, service_up=service_up)
            start = time.perf_counter()
            output = self.agent.run(command)
            times.append(time.perf_counter() - start)
            assert ANSWER in output, output
            if not service_up:
                self.agent.stop_what_one_shot_started()
        return _median_ms(times[1:])  # The first run sets the home up and fills caches.

    async def warm_turn_ms(self) -> Figure:
        tasks = [self._task("plain") for _ in range(5 + self._repeats(30))]
        times = [await self._turn(task, session=_session(tasks[0])) for task in tasks]
        return _median_ms(times[5:])

    async def step_ms(self, kind: str) -> Figure:
        """From one model request to the next, which includes the scripted model's own time."""
        gaps = []
        for _ in range(self._repeats(10)):  # Long enough to outlast a burst of noise on a shared machine.
            task = self._task(kind)
            task.write_files(STEPS if kind == "read" else 0)
            await self._turn(task)
            assert len(task.arrivals) == STEPS + 1, "A step was left out."
            for step in range(1, STEPS + 1):
                assert f"marker-{step}" in task.results[step], f"A tool did not run: {task.results[step]}"
            gaps += [later - earlier for earlier, later in itertools.pairwise(task.arrivals)]
        return _median_ms(gaps)

    async def first_token_ms(self) -> Figure:
        tasks = [self._task("streamed") for _ in range(2 + self._repeats(20))]
        delays = []
        for task in tasks:
            received_at = await self._first_token_received_at(task, _session(tasks[0]))
            assert 0 < task.first_token_sent_at < received_at, "The first text was not the model's."
            delays.append(received_at - task.first_token_sent_at)
        return _median_ms(delays[2:])

    async def first_request_bytes(self) -> Figure:
        return Figure((await self._first_request()).size)

    async def first_request_bytes_with_skills(self) -> Figure:
        """Says how many the request lists, since each agent leaves some out by rules of its own."""
        names = [_skill_name(path.read_text()) for path in SKILLS.rglob("SKILL.md")]
        assert len(names) == SKILL_COUNT
        already_listed = _count_listed(names, await self._first_request())
        self.agent.kill()
        self._serving = False
        shutil.copytree(SKILLS / "skills", self.agent.skills, dirs_exist_ok=True)
        await self.serve()
        request = await self._first_request()
        listed = _count_listed(names, request)
        assert listed > already_listed, "The skills did not reach the request."
        return Figure(request.size, f"{listed} listed")

    async def idle_memory_mb(self) -> Figure:
        """Before any turn."""
        return Figure(self._idle_mb)

    async def fifty_sessions_rate(self) -> Figure:
        self._hundred_sessions = await self.turns_per_second(50, bursts=2)
        return self._hundred_sessions

    async def used_memory_mb(self) -> Figure:
        if self._hundred_sessions is None:
            await self.fifty_sessions_rate()
            self.agent.settle()
        failed = self._hundred_sessions.failed_requests
        return Figure(self.agent.memory_mb(), f"{failed} failed" if failed else "", failed)

    async def turns_per_second(self, sessions: int, bursts: int = 1) -> Figure:
        """Answered turns, over the time until the last answer: a request that hangs does not stretch it."""
        answered, seconds = 0, 0.0
        for _ in range(bursts):
            self.agent.settle()
            start, cpu_before = time.perf_counter(), time.process_time()
            turns = [self._turn(self._task("slow")) for _ in range(sessions)]
            outcomes = await asyncio.gather(*turns, return_exceptions=True)
            busy = (time.process_time() - cpu_before) / (time.perf_counter() - start)
            assert busy < 0.5, f"The model and the load generator took {busy:.0%} of a core."
            times = [outcome for outcome in outcomes if isinstance(outcome, float)]
            answered += len(times)
            seconds += max(times, default=0)
        failed = sessions * bursts - answered
        return Figure(answered / seconds if answered else 0, f"{failed} failed", failed)

    async def resume_seconds(self) -> Figure:
        """The kill comes while the model is being asked for a second step, and the caller does not retry."""
        times = []
        for _ in range(self._repeats(2)):  # A third kill in five minutes would put OpenClaw in safe mode.
            task = self._task("interrupted")
            task.write_files(1)
            turn = asyncio.create_task(self._turn(task))
            assert await _comes_true(lambda task=task: len(task.arrivals) == 2, 60), "The turn did not begin."
            await asyncio.sleep(1)  # Time for an agent that saves in the background to do so.
            self.agent.kill()
            await asyncio.gather(turn, return_exceptions=True)
            restarted_at = time.perf_counter()
            self.agent.start()
            patience = self.agent.seconds_to_wait_for_resume
            if not await _comes_true(lambda task=task: len(task.arrivals) > 2, patience):
                assert not times, "It resumed once, and then did not."
                return Figure(None, f"not resumed in {patience} s")
            assert "marker-1" in task.results[2], "The turn came back without its first step."
            times.append(task.arrivals[2] - restarted_at)
            self.agent.settle()
        return Figure(median(times))

    def _repeats(self, usual: int) -> int:
        return max(1, usual // 10) if self._quick else usual

    def _task(self, kind: str) -> Task:
        return self._tasks.new(kind, self.agent)

    async def _first_request(self) -> Request:
        task = self._task("plain")
        await self._turn(task)
        return task.first_request

    def _post(self, task: Task, session: str | None, **options):
        headers, body = self.agent.chat_request(session or _session(task), task.prompt)
        return self._http.post(f"{self.agent.url}/v1/chat/completions", headers=headers, json=body | options)

    async def _turn(self, task: Task, session: str | None = None) -> float:
        start = time.perf_counter()
        async with self._post(task, session) as response:
            body = await response.json()
        elapsed = time.perf_counter() - start
        assert response.status == 200 and ANSWER in body["choices"][0]["message"]["content"], body
        return elapsed

    async def _first_token_received_at(self, task: Task, session: str) -> float:
        pieces = []
        async with self._post(task, session, stream=True) as response:
            async for line in response.content:
                received_at = time.perf_counter()
                if line.startswith(b"data: {"):
                    for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                        if text := choice["delta"].get("content"):
                            pieces.append((received_at, text))
        assert ANSWER in "".join(text for _, text in pieces), pieces
        return pieces[0][0]


def _session(task: Task) -> str:
    """Unlike any prompt, since an agent may tell the model the session's name."""
    return task.prompt.replace("task", "session")


def _median_ms(seconds: list[float]) -> Figure:
    return Figure(median(seconds) * 1000)


def _skill_name(skill: str) -> str:
    return re.search(r"^name: *[\"']?([\w-]+)", skill, re.MULTILINE)[1]


def _count_listed(names: list[str], request: Request) -> int:
    """As entries of a list, because names such as `plan` are also ordinary words."""
    text = "\n".join(text_of(message["content"]) for message in request.messages)
    entries = re.findall(r"(?:^ *- |<name>)([\w-]+)(?=:|<|$)", text, re.MULTILINE)
    return len(set(names) & set(entries))


async def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return condition()
