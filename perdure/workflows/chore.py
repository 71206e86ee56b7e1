"""Has a host do something to one of its workspaces for another process."""

from datetime import timedelta

from temporalio import workflow

from perdure.schemas.control import Activity, Workflow
from perdure.workflows.limits import AFTER_LOST_WORKER, HEARTBEAT_TIMEOUT


@workflow.defn(name=Workflow.CHORE.value)
class ChoreWorkflow:
    @workflow.run
    async def run(self, chore_id: str) -> None:
        await workflow.execute_activity(
            Activity.DO_CHORE.value,
            chore_id,
            start_to_close_timeout=timedelta(minutes=30),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=AFTER_LOST_WORKER,
        )
