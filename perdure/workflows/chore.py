"""Has a host do something to one of its workspaces for another process."""

from datetime import timedelta

from temporalio import workflow

from perdure.schemas.control import Activity, Workflow
from perdure.workflows.limits import AFTER_LOST_WORKER


@workflow.defn(name=Workflow.CHORE.value)
class ChoreWorkflow:
    @workflow.run
    async def run(self, chore_id: str) -> None:
        """As a local activity, so that a stop does not wait behind the commands that it is to end."""
        await workflow.execute_local_activity(
            Activity.DO_CHORE.value,
            chore_id,
            start_to_close_timeout=timedelta(minutes=30),
            retry_policy=AFTER_LOST_WORKER,
        )
