"""One model call."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache
from sqlalchemy import Connection
from temporalio import activity

from perdure.bus import Bus
from perdure.errors import SettingsError
from perdure.models.chat_completions import ChatCompletions
from perdure.models.conversation import Conversation
from perdure.models.errors import ModelError
from perdure.schemas.control import Activity, ModelRequest, ModelStep, StepKey
from perdure.schemas.events import Finished, Notice, TextDelta
from perdure.schemas.messages import AssistantMessage, ToolResult
from perdure.schemas.records import Outcome, Turn
from perdure.settings import LiveSettings
from perdure.store import sessions, transcript, turns
from perdure.store.database import Store
from perdure.tools.registry import Registry

RETRY_WAITS = (0.5, 1, 2, 4)
"""Seconds before each further try, unless the provider asks for longer."""
_LONGEST_WAIT = 300
_WAIT_FOR_SETTINGS = 3
_CACHED_BYTES = 32 << 20

_ASK_THE_STORE = ModelStep()


class _Position(NamedTuple):
    """Where a turn stands, seen from one step: its reply is stored, or it is due to be asked for."""

    turn: Turn
    stored: AssistantMessage | None = None
    conversation: Conversation | None = None


@dataclass
class ModelActivities:
    store: Store
    settings: LiveSettings
    bus: Bus
    registry: Registry
    provider: ChatCompletions
    # Keeps the cost of a step flat as a session grows. Messages never change, so it cannot go stale.
    _conversations: LRUCache[str, Conversation] = field(
        default_factory=lambda: LRUCache(_CACHED_BYTES, lambda c: min(len(c.encoded), _CACHED_BYTES))
    )

    @activity.defn(name=Activity.CALL_MODEL.value)
    async def call_model(self, request: ModelRequest) -> ModelStep:
        key = request.key
        position = await self.store.read(_position, key, self._conversations.get(key.session))
        if position is None:
            return _ASK_THE_STORE
        if position.stored:
            return self._plan(position.stored)
        assert position.conversation is not None
        self._conversations[key.session] = position.conversation
        try:
            return await self._ask(key, position.turn, position.conversation)
        except ModelError as error:
            return await self._retry_or_give_up(request, position.turn, error)
        except SettingsError as error:
            # They were sound when the message was accepted. A half-saved file, or a restart from a
            # shell without the key, must not cost the user the work done so far.
            self._notify(position.turn, f"The turn waits for its settings. {error}")
            return ModelStep(wait_seconds=_WAIT_FOR_SETTINGS)

    async def _ask(self, key: StepKey, turn: Turn, conversation: Conversation) -> ModelStep:
        settings = self.settings.for_message(turn.message_id)
        if key.step > settings.max_steps:
            text = f"Paused after {turn.step} steps (max_steps); send this session another message to go on."
            return await self._end(key, Outcome(status="paused", text=text))

        def preview(offset: int, text: str) -> None:
            self.bus.publish(
                key.session, TextDelta(message_id=turn.message_id, step=key.step, offset=offset, text=text)
            )

        reply = await self.provider.complete(settings, conversation, preview)
        if reply.calls:
            return (
                self._plan(reply)
                if await self.store.write(turns.record_reply, key, reply)
                else _ASK_THE_STORE
            )
        if reply.cut_off:
            self._notify(turn, "The answer is cut short: the model reached its output limit.")
        if closed := await self.store.write(turns.record_answer, key, reply):
            self.bus.publish(key.session, Finished.of(closed))
        return _ASK_THE_STORE

    async def _retry_or_give_up(self, request: ModelRequest, turn: Turn, error: ModelError) -> ModelStep:
        asked = error.retry_after or 0
        if not error.transient or request.failures >= len(RETRY_WAITS) or asked > _LONGEST_WAIT:
            return await self._end(request.key, Outcome(status="failed", text=str(error)))
        self._notify(turn, f"{error} Trying again.")
        return ModelStep(wait_seconds=max(asked, RETRY_WAITS[request.failures]), provider_failed=True)

    async def _end(self, key: StepKey, outcome: Outcome) -> ModelStep:
        if closed := await self.store.write(turns.abandon, key, outcome, if_at_step=key.step - 1):
            self.bus.publish(key.session, Finished.of(closed))
        return _ASK_THE_STORE

    def _plan(self, reply: AssistantMessage) -> ModelStep:
        return ModelStep(calls=tuple(map(self.registry.plan, reply.calls)))

    def _notify(self, turn: Turn, text: str) -> None:
        self.bus.publish(turn.session, Notice(message_id=turn.message_id, text=text))


def _position(db: Connection, key: StepKey, cached: Conversation | None) -> _Position | None:
    """None if the store does not agree that this step is next, whatever the workflow believes."""
    turn = turns.find(db, key.session, key.turn)
    if turn is None or not turn.may_go_on or key.step not in (turn.step, turn.step + 1):
        return None
    if key.step == turn.step:
        reply = transcript.reply_and_result(db, key)[0]
        return _Position(turn, stored=reply) if isinstance(reply, AssistantMessage) else None
    if cached is None or (cached.up_to.turn, cached.up_to.step) > (key.turn, key.step):
        cached = Conversation.begin(key.session, sessions.prompt(db, key.session))
    new = transcript.between(db, cached.up_to, key)
    calls = sum(len(message.calls) for message in new if isinstance(message, AssistantMessage))
    if calls != sum(isinstance(message, ToolResult) for message in new):
        return None
    return _Position(turn, conversation=cached.extended(new, up_to=key))
