"""One attempt at a step: what it has to hand, and the ways in which it can come out."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from perdure.bus import Bus
from perdure.checkpoints import Checkpointer
from perdure.context.conversation import Conversation
from perdure.hosts.directory import Hosts
from perdure.library.shelf import Library
from perdure.models.apis.base import Prompt
from perdure.models.client import ModelClient
from perdure.models.draft import OnText
from perdure.models.health import Route
from perdure.models.targets import Lineup, Target, lineup
from perdure.safety.masking import Masker
from perdure.schemas.context import Context
from perdure.schemas.control import ModelRequest, ModelStep, StepKey, WaitReason
from perdure.schemas.events import Finished, Joined, Notice
from perdure.schemas.messages import AssistantMessage, ToolCall, Usage
from perdure.schemas.records import Outcome, Turn, Waiting
from perdure.schemas.tasks import Ending, Policy
from perdure.settings.options import Settings
from perdure.store import announcements, contexts, endings, intake, sessions, turns, usage
from perdure.store.database import Store
from perdure.telemetry import observing
from perdure.tools import policy
from perdure.tools.confining import Confiner

T = TypeVar("T")

ASK_THE_STORE = ModelStep()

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
    checkpointer: Checkpointer
    confiner: Confiner
    library: Library
    hosts: Hosts

    @property
    def key(self) -> StepKey:
        return self.request.key

    @property
    def lineup(self) -> Lineup:
        return lineup(self.settings, self.session.model)

    @property
    def policy(self) -> Policy:
        return policy.in_force(self.settings, self.session, self.turn.task)

    @property
    def is_at_step_cap(self) -> bool:
        return self.turn.replies >= (self.policy.max_steps or 0)

    @property
    def last_reply(self) -> AssistantMessage | None:
        """The step before this one, if that is a reply of this turn's."""
        last = self.conversation.last
        first = last.messages[0] if last and last.position[0] == self.key.turn else None
        return first if isinstance(first, AssistantMessage) else None

    @property
    def masker(self) -> Masker:
        return self.confiner.live.masker_for(self.session.ref.owner)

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

            def record(db: Connection) -> None:
                if sessions.lock(db, self.key.session) and turns.set_waiting(db, self.turn, waiting):
                    announcements.announce_block(db, self.session, self.turn.task, waiting, self.key.label)

            await self.checkpointer.seal(self.session)
            await self.store.write(record)
            self.bus.publish(Notice.of(self.turn.message_id, waiting))
        return self.again(wait, **changes).model_copy(update={"waiting_for": reason})

    async def make_call(self, call_id: str, tool: str, **arguments: object) -> ModelStep | AssistantMessage:
        """In the model's place, so that it is as durable and as limited as any of its own."""
        call = ToolCall(id=call_id, name=tool, arguments=json.dumps(arguments, ensure_ascii=False))
        reply = AssistantMessage(content="", calls=(call,))
        return reply if await self.store.write(turns.record_reply, self.key, reply) else ASK_THE_STORE

    async def join(self, failed_check: str | None = None) -> ModelStep:
        """Take in what has arrived, and go on from the step after it."""
        joined = await self.store.write(intake.join, self.key, failed_check=failed_check)
        if joined is None:
            return ASK_THE_STORE
        for message_id in joined.message_ids:
            self.bus.publish(Joined(message_id=message_id, turn_message_id=self.turn.message_id))
        return ModelStep(again=ModelRequest(key=joined.next_key))

    async def end(
        self, status: Ending, text: str, *, drop_turn: bool = False, progress: str = ""
    ) -> ModelStep:
        key, outcome = self.key, Outcome(status=status, text="\n\n".join(filter(None, [text, progress])))
        await self.checkpointer.seal(self.session)

        def close(db: Connection) -> Turn | None:
            closed = endings.abandon(db, key, outcome, if_at_step=key.step - 1, progress=progress)
            if closed and drop_turn:
                contexts.drop_turn(db, key.session, key.turn)
            return closed

        return self.announce(await self.store.write(close))

    def announce(self, closed: Turn | None) -> ModelStep:
        if closed:
            self.bus.publish(Finished.of(closed))
            observing.turn_ended(self.session.ref, closed, self.session.assignment)
        # A subagent may be given its next assignment without a signal.
        is_settled = closed and closed.outcome and not (closed.outcome.goes_on or self.session.parent_id)
        return ModelStep(is_settled=bool(is_settled))

    async def pay(self, purpose: str, target: Target, used: Usage, then: Callable[[Connection], T]) -> T:
        """Book a call's cost along with its result. One that lost a race was still paid for."""

        def book(db: Connection) -> T:
            payer = {"user_name": self.session.requester, "task_id": self.turn.task.id}
            usage.record(
                db, self.key, used, purpose=purpose, model=target.ref, endpoint=target.endpoint, **payer
            )
            return then(db)

        return await self.store.write(book)

    async def book(self, purpose: str, target: Target, used: Usage) -> None:
        await self.pay(purpose, target, used, lambda _: None)

    async def call(
        self, client: ModelClient, route: Route, prompt: Prompt, purpose: str, on_text: OnText | None = None
    ) -> AssistantMessage:
        """A call that fails or is stopped is booked here. One that succeeds is booked with its result."""
        wasted = partial(self.book, purpose, route.target)
        reply = await client.complete(
            route,
            prompt,
            purpose=purpose,
            max_output=self.request.max_output,
            on_text=on_text,
            on_waste=wasted,
        )
        return reply.model_copy(update={"content": self.masker.mask(reply.content)})

    def replace_context(self, db: Connection, context: Context) -> bool:
        return contexts.replace(db, self.key.session, self.conversation.version, context)
