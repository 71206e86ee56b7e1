"""Follows a message to the end of the turn that it begins or joins."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack

from sqlalchemy import Connection

from perdure.errors import UnavailableError
from perdure.gateway import phrases
from perdure.gateway.inbox import Inbox
from perdure.schemas.events import Event, Finished, Joined, Notice
from perdure.schemas.records import Receipt
from perdure.store import hosts, overview, turns
from perdure.store import inbox as inbox_rows

_POLL_SECONDS = 0.5
_LONGEST_SILENCE = 5
_POLLS_A_SECOND = 20
"""Of all followers together."""


async def follow(inbox: Inbox, message: Receipt) -> AsyncGenerator[Event | None]:
    """Live events up to and including Finished, with None as a sign of life in quiet spells."""
    with ExitStack() as stack:
        is_just_sent = inbox.bus.is_reserved(message.message_id)
        events = stack.enter_context(inbox.bus.listen(message.message_id))
        following, told = message.message_id, set[tuple[str, float | None]]()
        event = (
            None if is_just_sent or not events.empty() else await _from_the_store(inbox, message, following)
        )
        unpolled = 0.0
        while not isinstance(event, Finished):
            if isinstance(event, Notice):
                yield None if (event.text, event.since) in told else event
                told.add((event.text, event.since))
            elif not isinstance(event, Joined):
                yield event
            elif event.turn_message_id != following:
                following = event.turn_message_id
                stack.enter_context(inbox.bus.also_listen(following, events))
                yield event
                event = await _from_the_store(inbox, message, following)  # It may be over already.
                continue
            try:
                pause = max(_POLL_SECONDS, inbox.bus.audience / _POLLS_A_SECOND)
                async with asyncio.timeout(min(pause, _LONGEST_SILENCE)):
                    event, unpolled = await events.get(), 0.0
            except TimeoutError:
                # Events from another process may be lost, and with SQLite never come.
                event, unpolled = None, unpolled + _LONGEST_SILENCE
                if unpolled >= pause:
                    event, unpolled = await _from_the_store(inbox, message, following), 0.0
        yield event


async def _from_the_store(inbox: Inbox, message: Receipt, following: str) -> Event | None:
    try:
        event = await inbox.store.read(_state, message, following)
    except UnavailableError as error:
        return Notice(message_id=following, text=f"{error} The turn waits for it.")
    if event is None and inbox.signals.are_failing:
        return Notice(message_id=following, text="Temporal does not answer. The turn waits for it.")
    return event


def _state(db: Connection, message: Receipt, following: str) -> Event | None:
    turn = inbox_rows.turn_of(db, message.message_id)
    if not (turn and turn.outcome) and (away := hosts.away_with(db, message.session.id)):
        return Notice(message_id=following, text=phrases.HOST_IS_AWAY.say(None, host=away))
    if turn is None:
        ahead = turns.open_turn(db, message.session.id)
        held_up = (
            ahead
            and ahead.waiting
            and f"The message is in line, behind a turn that waits: {ahead.waiting.text}"
        )
        return Notice(message_id=following, text=held_up) if held_up else None
    if turn.outcome:
        return Finished.of(turn)
    if turn.message_id != following:
        return Joined(message_id=following, turn_message_id=turn.message_id)
    if (
        turn.waiting
        and (blocked := overview.blocked_subagent(db, turn.session))
        and not turn.waiting.needs_a_person
    ):
        return Notice.of(following, blocked[1], subagent=blocked[0])
    return Notice.of(following, turn.waiting) if turn.waiting else None
