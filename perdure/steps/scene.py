"""Loads what an attempt at a step needs, and stores what comes of it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from cachetools import LRUCache
from sqlalchemy import Connection

from perdure.bus import Bus
from perdure.context import loops
from perdure.context.conversation import Conversation
from perdure.models.apis.base import Json, Prompt
from perdure.models.client import ModelClient
from perdure.models.draft import OnText
from perdure.models.health import Route
from perdure.models.targets import Lineup, Target, lineup
from perdure.schemas.context import Context, Position, Step
from perdure.schemas.control import ModelRequest, ModelStep, StepKey, WaitReason
from perdure.schemas.events import Finished, Notice
from perdure.schemas.messages import AssistantMessage, Usage
from perdure.schemas.records import Ending, Outcome, Turn, Waiting
from perdure.settings.options import Settings
from perdure.store import contexts, sessions, transcript, turns, usage
from perdure.store.database import Store

T = TypeVar("T")

ASK_THE_STORE = ModelStep()

_CACHED_CHARACTERS = 16 << 20
_RECHECK_SECONDS = 60
"""For what no event announces, such as midnight. A change of settings ends a wait at once."""


@dataclass
class Scene:
    """One attempt at a step that the store agrees is due."""

    request: ModelRequest
    turn: Turn
    session: sessions.Standing
    conversation: Conversation
    settings: Settings
    store: Store
    bus: Bus

    @property
    def key(self) -> StepKey:
        return self.request.key

    @property
    def lineup(self) -> Lineup:
        return lineup(self.settings, self.session.model)

    def notify(self, text: str) -> None:
        self.bus.publish(Notice(message_id=self.turn.message_id, text=text))

    def again(self, wait: float = 0, model: Target | None = None, /, **changes: object) -> ModelStep:
        return ModelStep(
            again=self.request.but(**changes), wait_seconds=wait, model=model.ref if model else None
        )

    async def park(
        self, reason: WaitReason, text: str, wait: float = _RECHECK_SECONDS, **changes: object
    ) -> ModelStep:
        """Wait on a durable timer. The user is told once, however many probes and restarts it takes."""
        before = self.turn.waiting
        if before is None or before.reason != reason:
            waiting = Waiting(reason=reason, text=text, since=time.time())
            if before and not (before.needs_a_person or waiting.needs_a_person):
                waiting = waiting.model_copy(update={"since": before.since})  # One spell of provider trouble.
            await self.store.write(turns.set_waiting, self.turn, waiting)
            self.bus.publish(Notice(message_id=self.turn.message_id, text=text, waiting_for=reason))
        return self.again(wait, **changes).model_copy(update={"waiting_for": reason})

    async def end(self, status: Ending, text: str, *, drop_turn: bool = False) -> ModelStep:
        key = self.key

        def close(db: Connection) -> Turn | None:
            sessions.lock(db, key.session)
            closed = turns.abandon(db, key, Outcome(status=status, text=text), if_at_step=key.step - 1)
            if closed and drop_turn:
                contexts.drop_turn(db, key.session, key.turn)
            return closed

        return self.announce(await self.store.write(close))

    def announce(self, closed: Turn | None) -> ModelStep:
        if closed:
            self.bus.publish(Finished.of(closed))
        return ASK_THE_STORE

    async def pay(self, purpose: str, target: Target, used: Usage, then: Callable[[Connection], T]) -> T:
        """Book a call's cost along with its result. One that lost a race was still paid for."""

        def book(db: Connection) -> T:
            usage.record(db, self.key, self.session.owner, purpose, target.ref, target.endpoint, used)
            return then(db)

        return await self.store.write(book)

    async def pay_in_vain(self, purpose: str, target: Target, used: Usage) -> None:
        await self.pay(purpose, target, used, lambda _: None)

    async def call(
        self, client: ModelClient, route: Route, prompt: Prompt, purpose: str, on_text: OnText | None = None
    ) -> AssistantMessage:
        """A call that fails or is stopped is booked here. One that succeeds is booked with its result."""
        wasted = partial(self.pay_in_vain, purpose, route.target)
        return await client.complete(
            route,
            prompt,
            purpose=purpose,
            max_output=self.request.max_output,
            on_text=on_text,
            on_waste=wasted,
        )

    def replace_context(self, db: Connection, context: Context) -> bool:
        return contexts.replace(db, self.key.session, self.conversation.version, context)


class Due(NamedTuple):
    turn: Turn
    session: sessions.Standing
    new_steps: list[Step]
    fresh: tuple[str, Context, int] | None
    """The prompt, context and version, if the conversation must be built anew."""


class Conversations:
    def __init__(self, store: Store, tools: Sequence[Json]) -> None:
        self._store = store
        self._tools = tools
        self._cache: LRUCache[str, Conversation] = LRUCache(
            _CACHED_CHARACTERS, lambda held: min(10_000 + held.characters, _CACHED_CHARACTERS)
        )

    async def look_up(self, key: StepKey) -> tuple[Due, Conversation] | AssistantMessage | None:
        """The step's stored reply; or what is needed to ask for one; or None if the step is not next."""
        held = self._cache.get(key.session)
        found = await self._store.read(_look_up, key, (held.version, held.up_to) if held else None)
        if not isinstance(found, Due):
            return found
        if found.fresh:
            system, context, version = found.fresh
            held = Conversation(key.session, system, self._tools, context, version)
        assert held is not None
        return found, held

    def advance(self, key: StepKey, due: Due, conversation: Conversation, settings: Settings) -> bool:
        """False if a rival attempt has taken the conversation past this step."""
        conversation.extend(due.new_steps, key.position, warn_of_loops=settings.loop_breaker)
        self._cache[key.session] = conversation
        return conversation.up_to == key.position


def _look_up(
    db: Connection, key: StepKey, held: tuple[int, Position] | None
) -> Due | AssistantMessage | None:
    turn, session = turns.find(db, key.session, key.turn), sessions.standing(db, key.session)
    if not (turn and session and turn.may_go_on and key.step in (turn.step, turn.step + 1)):
        return None
    if key.step == turn.step:
        reply = transcript.reply_and_result(db, key)[0]
        return reply if isinstance(reply, AssistantMessage) else None
    if held and held[0] == session.context_version and held[1] <= key.position:
        start, fresh = held[1], None
    else:
        fresh = contexts.load(db, key.session)
        # A little further back than the model is shown, so that a compaction does not hide a loop.
        start = min(fresh[1].summarised_before, (key.turn, max(0, key.step - loops.STOP_AT)))
    steps = transcript.steps(db, key.session, start, key.position)
    last = steps[-1].messages if steps else ()
    if last and isinstance(last[0], AssistantMessage) and len(last) <= len(last[0].calls):
        return None  # A call is still unanswered.
    return Due(turn, session, steps, fresh)
