"""One tool call."""

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio import activity
from temporalio.common import RawValue

from perdure.schemas.control import Activity, StepKey, ToolStep
from perdure.telemetry import observing
from perdure.tools.runner import ToolRunner


@dataclass
class ToolActivities:
    runner: ToolRunner

    @activity.defn(dynamic=True)
    async def run_tool(self, arguments: Sequence[RawValue]) -> ToolStep:
        """Serves every `tool:NAME`. The name is a label: what runs is the call stored under the key."""
        key = activity.payload_converter().from_payload(arguments[0].payload, StepKey)
        with observing.tool_call(
            activity.info().activity_type.removeprefix(Activity.TOOL_PREFIX), key
        ) as span:
            step = await self.runner.run(key)
            span.error = "tool_error" if step.status == "failed" else None
            return step
