"""One tool call."""

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio import activity
from temporalio.common import RawValue

from perdure.activities.attempts import Attempts
from perdure.schemas.control import Activity, StepKey, ToolStep


@dataclass
class ToolActivities:
    attempts: Attempts

    @activity.defn(dynamic=True)
    async def run_tool(self, arguments: Sequence[RawValue]) -> ToolStep:
        """Serves every `tool:NAME`. The name is a label: what runs is the call stored under the key.

        A second argument is how many seconds to wait for it.
        """
        read = activity.payload_converter().from_payload
        seconds = read(arguments[1].payload, float) if len(arguments) > 1 else None
        tool = activity.info().activity_type.removeprefix(Activity.TOOL_PREFIX)
        return await self.attempts.see_through(read(arguments[0].payload, StepKey), tool, seconds)
