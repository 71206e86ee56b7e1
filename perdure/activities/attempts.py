"""Attempts at tool calls, which may begin before their activity does and outlast it.

Nothing here has to survive: another attempt at the same key, on any worker, does no harm.
"""

import asyncio
from functools import partial

from cachetools import TTLCache

from perdure.schemas.control import PlannedCall, StepKey, ToolStep
from perdure.telemetry import observing
from perdure.tools.runner import ToolRunner

_KEPT_SECONDS = 10


class Attempts:
    def __init__(self, runner: ToolRunner) -> None:
        self._runner = runner
        self._unattended: dict[StepKey, asyncio.Task[ToolStep]] = {}
        self._finished: TTLCache[StepKey, ToolStep] = TTLCache(10_000, _KEPT_SECONDS)

    def begin_early(self, key: StepKey, call: PlannedCall) -> None:
        """A reply's first call runs while Temporal is told of the reply. The store has the last word."""
        may = call.pace == "unknown" or (call.pace == "quick" and call.group == "reads")
        if may and key not in self._unattended:
            self._leave(key, asyncio.create_task(self._attempt(key, call.tool)))

    async def see_through(self, key: StepKey, tool: str, seconds: float | None) -> ToolStep:
        """After that many seconds it is left running, for the next activity to take over."""
        if step := self._finished.pop(key, None):
            return step
        earlier = self._unattended.pop(key, None)
        attempt = earlier or asyncio.create_task(self._attempt(key, tool))
        try:
            await asyncio.wait([attempt], timeout=seconds)
        except asyncio.CancelledError:
            attempt.cancel()
            raise
        if not attempt.done():
            self._leave(key, attempt)
            return ToolStep(status="slow")
        # It may have looked at the store before the signal that the workflow now counts as heard.
        if earlier and attempt.result().status == "waiting":
            return await self.see_through(key, tool, seconds)
        return attempt.result()

    def abandon(self) -> None:
        for attempt in self._unattended.values():
            attempt.cancel()

    def _leave(self, key: StepKey, attempt: asyncio.Task[ToolStep]) -> None:
        self._unattended[key] = attempt
        attempt.add_done_callback(partial(self._keep_result, key))

    def _keep_result(self, key: StepKey, attempt: asyncio.Task[ToolStep]) -> None:
        """If there is none, the next attempt meets the same wait or failure."""
        has_result = not (attempt.cancelled() or attempt.exception()) and attempt.result().status != "waiting"
        if self._unattended.pop(key, None) and has_result:
            self._finished[key] = attempt.result()

    async def _attempt(self, key: StepKey, tool: str) -> ToolStep:
        with observing.tool_call(tool, key) as span:
            step = await self._runner.run(key)
            span.error = "tool_error" if step.status == "failed" else None
            return step
