"""One tool call."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from temporalio import activity
from temporalio.common import RawValue

from perdure.schemas.control import Activity, StepKey, ToolStep
from perdure.telemetry import observing
from perdure.tools.runner import ToolRunner


@dataclass
class ToolActivities:
    runner: ToolRunner
    _slow: dict[StepKey, asyncio.Task[ToolStep]] = field(default_factory=dict)
    """Attempts that have outlasted their local activity. They run on, for an ordinary one to take over."""

    @activity.defn(dynamic=True)
    async def run_tool(self, arguments: Sequence[RawValue]) -> ToolStep:
        """Serves every `tool:NAME`. The name is a label: what runs is the call stored under the key.

        A second argument is how many seconds to wait for it.
        """
        converter = activity.payload_converter()
        key = converter.from_payload(arguments[0].payload, StepKey)
        attempt = asyncio.ensure_future(self._slow.pop(key, None) or self._attempt(key))
        if len(arguments) > 1:
            try:
                await asyncio.wait([attempt], timeout=converter.from_payload(arguments[1].payload, float))
            except asyncio.CancelledError:
                attempt.cancel()
                raise
            if not attempt.done():
                self._slow[key] = attempt
                attempt.add_done_callback(lambda _: self._forget(key, attempt))
                return ToolStep(status="slow")
        return await attempt

    def _forget(self, key: StepKey, attempt: asyncio.Task[ToolStep]) -> None:
        """The next attempt finds its result in the store, or meets its failure again."""
        self._slow.pop(key, None)
        if not attempt.cancelled():
            attempt.exception()

    async def _attempt(self, key: StepKey) -> ToolStep:
        name = activity.info().activity_type.removeprefix(Activity.TOOL_PREFIX)
        with observing.tool_call(name, key) as span:
            step = await self.runner.run(key)
            span.error = "tool_error" if step.status == "failed" else None
            return step
