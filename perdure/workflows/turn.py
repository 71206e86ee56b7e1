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
    key, failures = turn.resume_at, 0
    while True:
        step = await _call_model(ModelRequest(key=key, failures=failures), turn.model)
        if step.wait_seconds is not None:
            failures += step.provider_failed
            _show(key, "waiting to try the model again")
            await workflow.sleep(step.wait_seconds, summary=f"step {key.step}: wait to try again")
        elif step.calls:
            await _run_tools(key, step.calls)
            key, failures = key.at(key.step + 1), 0
        else:
            return
        if workflow.info().is_continue_as_new_suggested():
            return


async def _call_model(request: ModelRequest, model: str) -> ModelStep:
    _show(request.key, f"calling `{model}`")
    step: ModelStep = await workflow.execute_activity(
        Activity.CALL_MODEL.value,
        request,
        result_type=ModelStep,
        summary=f"step {request.key.step}: {model}",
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
