"""Makes room in a conversation. Each attempt makes at most one model call."""

import asyncio
from functools import partial

from perdure.context import compaction, summary
from perdure.context.conversation import one_off_prompt
from perdure.models.client import ModelClient
from perdure.models.failures import Failure, ModelError
from perdure.models.targets import Target
from perdure.schemas.control import ModelStep
from perdure.steps.recovery import fail_over
from perdure.steps.scene import Scene

MAX_SUMMARY_FAILURES = 3
_MAX_INPUT_BYTES = 300_000
_WORTH_WAITING_FOR = (Failure.RATE_LIMIT, Failure.QUOTA)


async def plan(scene: Scene, client: ModelClient, target: Target, tokens: int) -> compaction.Plan | None:
    request, conversation = scene.request, scene.conversation
    # After a failure, try again when the conversation has grown, not at every step.
    failed_at = conversation.summary_failed_at_tokens
    recently_failed = failed_at and tokens < failed_at + target.window // 10
    may_summarise = request.summary_failures < MAX_SUMMARY_FAILURES and not (
        recently_failed and compaction.fits(tokens, target) and not request.must_shrink
    )
    decide = partial(compaction.plan, must_shrink=request.must_shrink, may_summarise=may_summarise)
    return await asyncio.to_thread(decide, conversation, await client.api(target), target)


async def compact(scene: Scene, client: ModelClient) -> ModelStep:
    target = client.health.choose(scene.lineup.for_turns).target
    tokens = scene.conversation.prompt(await client.api(target), target).tokens
    chosen = await plan(scene, client, target, tokens)
    if chosen and chosen.to_summarise:
        return await _summarise(scene, client, chosen, tokens)
    if chosen:
        await scene.store.write(scene.replace_context, chosen.pruned)
    return scene.again(0, target, compact=False, must_shrink=False)


async def _summarise(scene: Scene, client: ModelClient, chosen: compaction.Plan, tokens: int) -> ModelStep:
    request, lineup = scene.request, scene.lineup
    # The last try goes to the main model, in case it is the cheap one that cannot do it.
    chain = lineup.for_turns if request.summary_failures == MAX_SUMMARY_FAILURES - 1 else lineup.for_side_work
    route = client.health.choose(chain)
    target, steps = route.target, chosen.to_summarise
    # Half the summariser's window, at three bytes a token, and half again after each failure.
    room = min(_MAX_INPUT_BYTES, target.window * 3 // 2) >> request.summary_failures
    text, count = summary.next_batch(chosen.pruned, steps, room)
    if request.summary_failures and count == len(steps):
        text, count = summary.next_batch(chosen.pruned, steps, max(1000, len(text.encode()) * 2 // 3))
    prompt = one_off_prompt(await client.api(target), target, summary.instructions(chosen.allowance), text)
    try:
        reply = await client.complete(route, prompt, purpose="summary")
        if reply.cut_off or not reply.content.strip():
            raise ModelError(Failure.BAD_REPLY, "The summary was cut short or empty.", usage=reply.usage)
    except ModelError as error:
        await scene.pay_in_vain("summary", target, error.usage)
        if error.failure in _WORTH_WAITING_FOR:
            return await fail_over(scene, client.health, chain, route, error)
        return _after_failure(scene, client, target, error, tokens)

    end = steps[count].position if count < len(steps) else chosen.end
    context = summary.absorbed(
        chosen.pruned, steps[:count], end, reply.content, chosen.allowance, scene.key.turn
    )
    await scene.pay("summary", target, reply.usage, lambda db: scene.replace_context(db, context))
    scene.notify("Compacted the conversation.")
    return scene.again(compact=False, must_shrink=False)


def _after_failure(
    scene: Scene, client: ModelClient, target: Target, error: ModelError, tokens: int
) -> ModelStep:
    failures = scene.request.summary_failures + 1
    client.health.learn_dialect(target, error.correction)
    if error.failure is Failure.OVERFLOW and error.limit:
        client.health.learn_window(target, max(error.limit, 2048))
    if failures == MAX_SUMMARY_FAILURES:
        scene.conversation.summary_failed_at_tokens = tokens
        scene.notify(f"The conversation could not be summarised, and is kept as it is. {error}")
    return scene.again(failures / 2, summary_failures=failures)
