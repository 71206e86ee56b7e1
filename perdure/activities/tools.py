"""One tool call."""

from dataclasses import dataclass

from temporalio import activity

from perdure.schemas.control import Activity, StepKey, ToolStep
from perdure.tools.runner import ToolRunner


@dataclass
class ToolActivities:
    runner: ToolRunner

    @activity.defn(name=Activity.RUN_TOOL.value)
    async def run_tool(self, key: StepKey) -> ToolStep:
        return await self.runner.run(key)
