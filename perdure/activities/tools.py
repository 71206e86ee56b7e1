"""One tool call."""

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio import activity
from temporalio.common import RawValue

from perdure.schemas.control import StepKey, ToolStep
from perdure.tools.runner import ToolRunner


@dataclass
class ToolActivities:
    runner: ToolRunner

    @activity.defn(dynamic=True)
    async def run_tool(self, arguments: Sequence[RawValue]) -> ToolStep:
        """Serves every `tool:NAME`. The name is a label: what runs is the call stored under the key."""
        return await self.runner.run(activity.payload_converter().from_payload(arguments[0].payload, StepKey))
