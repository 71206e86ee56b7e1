"""A step's tool calls, with the waits and subagents that they lead to."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import Priority
from temporalio.exceptions import WorkflowAlreadyStartedError

from perdure.schemas.control import (
    IN_BULK,
    WORKFLOW_TASK_TIMEOUT,
    Activity,
    Child,
    PlannedCall,
    SessionInput,
    StepKey,
    ToolStep,
    Workflow,
)
from perdure.workflows.doorbell import Doorbell
from perdure.workflows.limits import AFTER_LOST_WORKER, HEARTBEAT_TIMEOUT
from perdure.workflows.state import attributes_for_child, set_state, show

# Backstops. Tools keep their own, shorter time, and heartbeats find a dead worker.
_TOOL_TIMEOUT = timedelta(hours=25)
_QUICK_TOOL_TIMEOUT = timedelta(minutes=2)
MAX_SIDE_BY_SIDE = 16
_LOCAL_SECONDS = 0.25
"""A local activity sends no heartbeat, and its workflow hears no signal meanwhile."""


async def run_tools(key: StepKey, calls: Sequence[PlannedCall], doorbell: Doorbell) -> bool:
    """False if a call is still waiting and the history is long. A new run takes the wait up again."""
    for batch in batches(calls):
        set_state("working")
        show(key, "running " + ", ".join(f"`{call.tool}`" for _, call in batch))
        if not all(
            await asyncio.gather(*(_see_through(key.at(key.step, n), call, doorbell) for n, call in batch))
        ):
            return False
    set_state("working")
    return True


def batches(calls: Sequence[PlannedCall]) -> Iterator[list[tuple[int, PlannedCall]]]:
    """Neighbouring calls of a group go together. Any other goes alone, in the model's order."""
    batch: list[tuple[int, PlannedCall]] = []
    for number, call in enumerate(calls, 1):
        if batch and not (call.group and call.group == batch[-1][1].group and len(batch) < MAX_SIDE_BY_SIDE):
            yield batch
            batch = []
        batch.append((number, call))
    yield batch


async def _see_through(key: StepKey, call: PlannedCall, doorbell: Doorbell) -> bool:
    while True:
        rings = doorbell.rings
        step = await _attempt(key, call)
        await asyncio.gather(*map(_start, step.children))
        if step.status != "waiting":
            return True
        set_state("waiting")
        show(key, f"waiting ({step.waiting_for})")
        await doorbell.wait(rings, step.wait_seconds, f"step {key.step}: {step.waiting_for}")
        if workflow.info().is_continue_as_new_suggested():
            return False


async def _attempt(key: StepKey, call: PlannedCall) -> ToolStep:
    # The tool is in the activity's name too, since the UI's timeline leaves out a local one's summary.
    name, summary = f"{Activity.TOOL_PREFIX}{call.tool}", f"step {key.step}: {call.tool}"
    step = ToolStep(status="slow")
    if call.pace != "apart":  # This saves a trip to the server, which takes longer than most calls do.
        step = await workflow.execute_local_activity(
            name,
            args=[key] if call.pace == "quick" else [key, _LOCAL_SECONDS],
            result_type=ToolStep,
            summary=summary,
            start_to_close_timeout=_QUICK_TOOL_TIMEOUT,
            retry_policy=AFTER_LOST_WORKER,
        )
    if step.status == "slow":
        step = await workflow.execute_activity(
            name,
            key,
            result_type=ToolStep,
            summary=summary,
            start_to_close_timeout=_TOOL_TIMEOUT,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=AFTER_LOST_WORKER,
        )
    return step


async def _start(child: Child) -> None:
    """No handle is kept. Results and stops go through the store, so they outlive this run."""
    with suppress(WorkflowAlreadyStartedError):
        await workflow.start_child_workflow(
            Workflow.SESSION.value,
            SessionInput(session=child.session, idle_seconds=0),
            id=child.workflow_id,
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            priority=Priority(IN_BULK),  # The fairness key is inherited.
            search_attributes=attributes_for_child(),
            static_summary="A subagent",
        )
