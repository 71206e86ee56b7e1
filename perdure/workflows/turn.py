"""The turn loop: call the model, run its tools, go round."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from perdure.schemas.control import (
    Activity,
    ModelRequest,
    ModelStep,
    OpenTurn,
    PlannedCall,
    StepKey,
    ToolStep,
)
from perdure.workflows.state import set_state

# Activities deal with a provider's or a tool's failure themselves, so this only counts lost workers.
# The bound is for a step that kills every worker that touches it.
_AFTER_LOST_WORKER = RetryPolicy(
    initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=1), maximum_attempts=50
)
_HEARTBEAT_TIMEOUT = timedelta(seconds=4)
# Backstops. Steps keep their own, shorter time, and heartbeats find a dead worker.
_MODEL_TIMEOUT = timedelta(hours=2)
_TOOL_TIMEOUT = timedelta(hours=25)
_QUICK_TOOL_TIMEOUT = timedelta(minutes=2)
_MAX_SIDE_BY_SIDE = 16


async def run_turn(turn: OpenTurn) -> None:
    """Return when the turn is over or the history is long. Either way the store knows what is next."""
    request, model = ModelRequest(key=turn.resume_at), turn.model
    while True:
        step = await _attempt(request, model)
        key, model = request.key, step.model or model
        if step.again:  # After making room, on another model, or after a wait.
            await _wait(key, step)
            request = step.again
        elif step.calls:
            set_state("working")
            await _run_tools(key, step.calls)
            request = ModelRequest(key=key.at(key.step + 1))
        else:
            return
        # Not amid a step's bounded retries, whose counts a new run would forget.
        if workflow.info().is_continue_as_new_suggested() and (step.calls or step.waiting_for):
            return


async def _wait(key: StepKey, step: ModelStep) -> None:
    if step.waiting_for:
        set_state("waiting")
    if step.wait_seconds > 0:
        reason = step.waiting_for or "retry"
        _show(key, f"waiting ({reason})")
        await workflow.sleep(step.wait_seconds, summary=f"step {key.step}: {reason}")


async def _attempt(request: ModelRequest, model: str) -> ModelStep:
    _show(request.key, "making room" if request.compact else f"calling `{model}`")
    step: ModelStep = await workflow.execute_activity(
        (Activity.COMPACT if request.compact else Activity.CALL_MODEL).value,
        request,
        result_type=ModelStep,
        summary=f"step {request.key.step}: {'make room' if request.compact else model[:100]}",
        start_to_close_timeout=_MODEL_TIMEOUT,
        heartbeat_timeout=_HEARTBEAT_TIMEOUT,
        retry_policy=_AFTER_LOST_WORKER,
    )
    return step


async def _run_tools(key: StepKey, calls: Sequence[PlannedCall]) -> None:
    for batch in _batches(calls):
        _show(key, "running " + ", ".join(f"`{call.tool}`" for _, call in batch))
        await asyncio.gather(*(_run_tool(key.at(key.step, number), call) for number, call in batch))


def _batches(calls: Sequence[PlannedCall]) -> Iterator[list[tuple[int, PlannedCall]]]:
    """Neighbouring reads go together. A call with an effect goes alone, in the model's order."""
    batch: list[tuple[int, PlannedCall]] = []
    for number, call in enumerate(calls, 1):
        if batch and not (call.side_by_side and batch[-1][1].side_by_side and len(batch) < _MAX_SIDE_BY_SIDE):
            yield batch
            batch = []
        batch.append((number, call))
    yield batch


async def _run_tool(key: StepKey, call: PlannedCall) -> None:
    # The tool is in the activity's name too, since the UI's timeline leaves out a local one's summary.
    name, summary = f"{Activity.TOOL_PREFIX}{call.tool}", f"step {key.step}: {call.tool}"
    if call.quick:
        await workflow.execute_local_activity(
            name,
            key,
            result_type=ToolStep,
            summary=summary,
            start_to_close_timeout=_QUICK_TOOL_TIMEOUT,
            retry_policy=_AFTER_LOST_WORKER,
        )
    else:
        await workflow.execute_activity(
            name,
            key,
            result_type=ToolStep,
            summary=summary,
            start_to_close_timeout=_TOOL_TIMEOUT,
            heartbeat_timeout=_HEARTBEAT_TIMEOUT,
            retry_policy=_AFTER_LOST_WORKER,
        )


def _show(key: StepKey, doing: str) -> None:
    workflow.set_current_details(f"Turn {key.turn}, step {key.step}: {doing}")
