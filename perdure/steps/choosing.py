"""Which models may take a step."""

import asyncio

from perdure.context import compaction
from perdure.models.client import ModelClient
from perdure.models.failures import Failure
from perdure.models.targets import Target
from perdure.steps.scene import Scene


async def for_turn(scene: Scene, client: ModelClient) -> list[Target]:
    """The main model and, while that is in trouble, each fallback that can hold the conversation."""
    main, *fallbacks = scene.lineup.for_turns
    trouble = client.health.trouble(client.health.choose([main]))
    if trouble is None:
        return [main]
    # A summary is for good, so it is not worth making for a small model only to skip a short wait.
    may_compact = trouble.error.failure is not Failure.RATE_LIMIT
    return [main, *[each for each in fallbacks if await _can_hold(scene, client, each, may_compact)]]


async def _can_hold(scene: Scene, client: ModelClient, target: Target, may_compact: bool) -> bool:
    target, conversation = client.health.as_learnt(target), scene.conversation
    api = await client.api(target)
    tokens = conversation.prompt(api, target).tokens
    if not compaction.is_crowded(tokens, target):
        return True
    if not may_compact:
        return False
    plan = await asyncio.to_thread(
        compaction.plan, conversation, api, target, must_shrink=False, may_summarise=True
    )
    return compaction.fits(plan.tokens if plan else tokens, target)
