"""What to do about each class of failure. Every path is bounded, by a count or by the clock."""

import time
from collections.abc import Sequence

from perdure.models.apis.base import Prompt
from perdure.models.failures import Failure, ModelError
from perdure.models.health import QUICK_TRIES, Health, Route
from perdure.models.targets import Target
from perdure.schemas.control import ModelStep, WaitReason
from perdure.steps.scene import Scene
from perdure.store import usage

MAX_OVERFLOWS = 2
_MAX_ADJUSTMENTS = 6
_TRIES_BEFORE_PARKING = 4
_LONGEST_BACKOFF = 30
_SMALLEST_BELIEVABLE_WINDOW = 8192
"""For an overflow that names no figure. Below this, something other than the window is wrong."""

_WAIT_REASONS: dict[Failure, WaitReason] = {Failure.RATE_LIMIT: "rate limit", Failure.QUOTA: "quota"}
_DROP_HINT = "If every turn here now fails, `perdure sessions drop` takes out the one at fault."


async def recover(
    scene: Scene, health: Health, chain: Sequence[Target], route: Route, prompt: Prompt, error: ModelError
) -> ModelStep:
    request = scene.request
    match error.failure:
        case Failure.FILTERED:
            text = f"{error} The turn is left out of later requests, so the session can go on. {_DROP_HINT}"
            return await scene.end("failed", text, drop_turn=True)
        case Failure.OVERFLOW if request.overflows < MAX_OVERFLOWS:
            if window := error.limit or (
                prompt.tokens if prompt.tokens >= _SMALLEST_BELIEVABLE_WINDOW else None
            ):
                health.learn_window(route.target, max(window, 2048))
            return scene.again(compact=True, must_shrink=True, overflows=request.overflows + 1)
        case Failure.DIALECT | Failure.SEALED | Failure.OUTPUT_LIMIT if (
            request.adjustments < _MAX_ADJUSTMENTS
        ):
            return await _adjust(scene, health, route.target, error)
        case Failure.BAD_REPLY if request.bad_replies + 1 < QUICK_TRIES * len(chain):
            return await fail_over(scene, health, chain, route, error, bad_replies=request.bad_replies + 1)
        case (
            Failure.RATE_LIMIT
            | Failure.QUOTA
            | Failure.OUTAGE
            | Failure.UNREACHABLE
            | Failure.BAD_KEY
            | Failure.BAD_MODEL
        ):
            return await fail_over(scene, health, chain, route, error)
        case Failure.REFUSED if scene.key.turn > 1:
            return await scene.end("failed", f"{error} {_DROP_HINT}")
    return await scene.end("failed", str(error))


async def _adjust(scene: Scene, health: Health, target: Target, error: ModelError) -> ModelStep:
    """The refusal says what to send instead."""
    request, context, now = scene.request, scene.conversation.context, scene.key.position
    max_output = request.max_output
    if error.failure is Failure.DIALECT:
        health.learn_dialect(target, error.correction)
        if "images" in error.correction:
            scene.notify(f"{target.ref} does not take images, so it is only told that one was attached.")
    elif error.failure is Failure.OUTPUT_LIMIT:
        max_output = min(error.limit or 4096, max_output // 2 if max_output else 1 << 30) or 1
    elif context.unsigned_before == now:
        return await scene.end("failed", str(error))
    else:
        changes = {"unsealed_before": now, "unsigned_before": now}
        await scene.store.write(scene.replace_context, context.model_copy(update=changes))
    return scene.again(adjustments=request.adjustments + 1, max_output=max_output)


async def fail_over(
    scene: Scene, health: Health, chain: Sequence[Target], route: Route, error: ModelError, **changes: object
) -> ModelStep:
    """The next key, else the next model, else a wait for whichever is likeliest to come back."""
    health.failed(route, error)
    changes["failures"] = failures = scene.request.failures + 1
    backoff = min(_LONGEST_BACKOFF, 2 ** min(failures, 8) / 4)
    following = health.choose(chain)
    trouble = health.trouble(following)
    moved = (following.target.identity, following.key) != (route.target.identity, route.key)
    if moved and (trouble is None or not trouble.is_shunned):
        other = "the next key" if following.target.identity == route.target.identity else following.target.ref
        scene.notify(f"{error} Trying {other}.")
        return scene.again(backoff if trouble else 0, following.target, max_output=None, **changes)
    assert trouble is not None
    if trouble.is_permanent:
        return await scene.end("failed", str(error))

    cause, patience = trouble.error, scene.settings.outage_hours * 3600
    wait = max(backoff, trouble.allowed_at - time.time())
    reason = _WAIT_REASONS.get(cause.failure, "outage")
    brief = (
        failures < _TRIES_BEFORE_PARKING and wait < 10 and reason != "quota" and scene.turn.waiting is None
    )
    if brief or (cause.failure is Failure.BAD_REPLY and error.failure is Failure.BAD_REPLY):
        return scene.again(wait, following.target, **changes)
    # An address that has never answered is more likely mistyped than down.
    if cause.failure is Failure.UNREACHABLE and not await scene.store.read(
        usage.has_answered, following.target.endpoint
    ):
        return await scene.end("failed", str(cause))
    waited = time.time() - scene.turn.waiting.since if scene.turn.waiting else 0
    if waited + wait > patience:
        return await scene.end("failed", f"{cause} It will not wait longer than `outage_hours`.")
    return await scene.park(reason, f"{cause} The turn waits, and will go on by itself.", wait, **changes)
