"""Looking at a session's workflow run from outside it."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure
from temporalio.api.workflowservice.v1 import (
    ResetStickyTaskQueueRequest,
    RespondActivityTaskFailedByIdRequest,
)
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from perdure.errors import UnavailableError
from perdure.temporal.connection import RPC_TIMEOUT

_HAND_OVER_SECONDS = 2
"""Temporal's own timeouts see to the rest."""
_AT_ONCE = 8


async def was_ended_by_a_person(client: Client, workflow_id: str, run_id: str | None = None) -> bool:
    """Recovery must not undo a Terminate or a Cancel. A run that Temporal has lost is another matter."""
    try:
        run = await client.get_workflow_handle(workflow_id, run_id=run_id).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return False
        raise UnavailableError(f"Temporal is not available: {error.message}") from error
    is_to_be_cancelled = run.raw_description.workflow_extended_info.cancel_requested
    return run.status in (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.CANCELED) or (
        run.status == WorkflowExecutionStatus.RUNNING and is_to_be_cancelled
    )


async def free_from_dead_workers(client: Client, workflow_ids: Iterable[str]) -> None:
    """Has their started activities retried now. No worker may be polling for them."""
    service, room = client.workflow_service, asyncio.Semaphore(_AT_ONCE)
    lost = Failure(message="Its worker has died", application_failure_info=ApplicationFailureInfo())

    async def free(workflow_id: str) -> None:
        run = WorkflowExecution(workflow_id=workflow_id)
        with suppress(RPCError):
            async with room:
                await service.reset_sticky_task_queue(
                    ResetStickyTaskQueueRequest(namespace=client.namespace, execution=run)
                )
                described = await client.get_workflow_handle(workflow_id).describe()
                for each in described.raw_description.pending_activities:
                    if each.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
                        request = RespondActivityTaskFailedByIdRequest(
                            namespace=client.namespace,
                            workflow_id=workflow_id,
                            activity_id=each.activity_id,
                            failure=lost,
                        )
                        await service.respond_activity_task_failed_by_id(request)

    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*map(free, workflow_ids)), _HAND_OVER_SECONDS)
