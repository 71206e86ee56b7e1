"""The turn loop: call the model, run its tools, go round."""

from datetime import timedelta

from temporalio import workflow

from perdure.schemas.control import Activity, ModelRequest, ModelStep, OpenTurn, StepKey
from perdure.workflows.doorbell import Doorbell
from perdure.workflows.limits import AFTER_LOST_WORKER, HEARTBEAT_TIMEOUT
from perdure.workflows.state import set_state, show
from perdure.workflows.tools import run_tools

_MODEL_TIMEOUT = timedelta(hours=2)
"""A backstop. Steps keep their own, shorter time, and heartbeats find a dead worker."""


async def run_turn(turn: OpenTurn, doorbell: Doorbell) -> bool:
    """Return when the turn is over or the history is long. True if it has left nothing to see to."""
    request, model = ModelRequest(key=turn.resume_at), turn.model
    while True:
        step = await _attempt(request, model)
        key, model = request.key, step.model or model
        if step.again:  # After making room, taking in a message, a change of model or a wait.
            await _wait(key, step)
            request = step.again
        elif step.calls and await run_tools(key, step.calls, doorbell):
            request = ModelRequest(key=key.at(key.step + 1))
        else:
            return step.is_settled
        # Not amid a step's bounded retries, whose counts a new run would forget.
        if workflow.info().is_continue_as_new_suggested() and (request.key != key or step.waiting_for):
            return False


async def _wait(key: StepKey, step: ModelStep) -> None:
    if step.waiting_for:
        set_state("waiting")
    if step.wait_seconds > 0:
        reason = step.waiting_for or "retry"
        show(key, f"waiting ({reason})")
        await workflow.sleep(step.wait_seconds, summary=f"step {key.step}: {reason}")


async def _attempt(request: ModelRequest, model: str) -> ModelStep:
    activity, label, doing = Activity.CALL_MODEL, model[:100], f"calling `{model}`"
    if request.compact:
        activity, label, doing = Activity.COMPACT, "make room", "making room"
    elif request.check:
        activity, label, doing = Activity.CHECK_GOAL, "check the goal", "checking the goal"
    show(request.key, doing)
    step: ModelStep = await workflow.execute_activity(
        activity.value,
        request,
        result_type=ModelStep,
        summary=f"step {request.key.step}: {label}",
        start_to_close_timeout=_MODEL_TIMEOUT,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=AFTER_LOST_WORKER,
    )
    return step
