"""Finds out whether a step is due, and keeps conversations in memory between steps."""

from typing import NamedTuple

from cachetools import LRUCache
from sqlalchemy import Connection

from perdure.context import loops
from perdure.context.conversation import Conversation
from perdure.schemas.context import Context, Position, Step
from perdure.schemas.control import StepKey
from perdure.schemas.messages import AssistantMessage
from perdure.schemas.records import Turn
from perdure.settings.options import Settings
from perdure.store import contexts, sessions, transcript, turns
from perdure.store.database import Store

_CACHED_CHARACTERS = 16 << 20


class Due(NamedTuple):
    turn: Turn
    session: sessions.Standing
    new_steps: list[Step]
    fresh: tuple[str, Context, int] | None
    """The prompt, context and version, if the conversation must be built anew."""


class Conversations:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache: LRUCache[str, Conversation] = LRUCache(
            _CACHED_CHARACTERS, lambda held: min(10_000 + held.characters, _CACHED_CHARACTERS)
        )

    async def look_up(self, key: StepKey) -> tuple[Due, Conversation] | AssistantMessage | None:
        """The step's stored reply; or what is needed to ask for one; or None if the step is not next."""
        held = self._cache.get(key.session)
        read = self._store.glance if held or key.position == (1, 1) else self._store.read
        found = await read(_look_up, key, (held.version, held.up_to) if held else None)
        if not isinstance(found, Due):
            return found
        if found.fresh:
            system, context, version = found.fresh
            held = Conversation(key.session, system, context, version)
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
    turn, session = turns.with_session(db, key) or (None, None)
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
    if steps and not steps[-1].is_complete:
        return None  # A call is still unanswered.
    return Due(turn, session, steps, fresh)
