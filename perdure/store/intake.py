"""From the inbox into the transcript: opening a turn, and joining the open one."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select, update

from perdure.schemas.control import LONGEST_SLEEP, StepKey
from perdure.schemas.messages import UserMessage
from perdure.schemas.records import Turn
from perdure.schemas.tasks import Task
from perdure.schemas.text import local_time
from perdure.store import inbox as inbox_rows
from perdure.store import loose_ends, stops, subagents, transcript, turns, watches
from perdure.store import sessions as session_rows
from perdure.store.sessions import Standing
from perdure.store.tables import inbox, sessions

_EVENT_CHARACTERS = 16_000
"""At one step. The rest wait for the next, so that none is compacted away before it has been read."""
_AT_ONCE = 0.001

_Mail = Row[*tuple[Any, ...]]

_c = inbox.c
_MAIL = (
    select(_c.id, _c.kind, _c.task, _c.message, _c.stop_requested)
    .where(_c.session_id == bindparam("session"), _c.turn.is_(None), _c.kind != "held")
    .order_by(_c.position)
)
_COUNT_TURN = (
    update(sessions)
    .where(sessions.c.id == bindparam("session"))
    .values(turns=sessions.c.turns + 1, updated_at=bindparam("now"))
    .returning(sessions.c.turns)
)


class Agenda(NamedTuple):
    session: Standing
    turn: Turn | None = None
    step: int = 1
    """The turn's next."""
    stay_seconds: float | None = None
    left_by: str | None = None
    """Another workflow run that had work in hand. How it ended must be known before going on."""
    is_last: bool = False
    """The turn has just been opened, with all that there was in the inbox."""


def agenda(db: Connection, session_id: str, run_id: str, host: str) -> Agenda | None:
    """The session's open turn, or else a new one for the oldest waiting message."""
    if not (session := session_rows.locked(db, session_id)) or session.ref.host != host:
        return None
    turn = turns.open_turn(db, session_id)
    if session.run_id != run_id:
        if session.run_id and (turn or session.duty == "queued" or loose_ends.of(db, session_id).will_wake):
            return Agenda(session, left_by=session.run_id)
        session_rows.hand_to(db, session_id, run_id)
    if turn:
        return Agenda(session, turn, turns.next_step(db, turn))
    if session.duty == "queued":
        return Agenda(session, stay_seconds=LONGEST_SLEEP)
    if opened := _open(db, session):
        return opened
    pending, now = loose_ends.of(db, session_id), time.time()
    deadline = session.assignment.deadline if session.assignment and session.duty == "working" else None
    if deadline and deadline <= now:  # Between turns, while it waited for background work.
        stops.stop_background(db, session_id)
        subagents.conclude(db, session_id, "timed out", "event")
        return Agenda(session)
    if pending.due_at and pending.due_at <= now:
        watches.fire_due(db, session.ref)
        return _open(db, session) or Agenda(session, stay_seconds=_AT_ONCE)
    until = min(filter(None, [now + LONGEST_SLEEP, pending.due_at, deadline]))
    return Agenda(session, stay_seconds=max(until - now, _AT_ONCE) if pending.will_wake else None)


def _open(db: Connection, session: Standing) -> Agenda | None:
    session_id, now = session.ref.id, time.time()
    mail = db.execute(_MAIL, {"session": session_id}).all()
    previous = turns.latest(db, session_id) if any(row.kind == "event" for row in mail) else None
    muted = {
        row.id for row in mail if row.kind == "event" and previous and _has_had_its_chance(previous, row.task)
    }
    if muted:
        db.execute(update(inbox).where(_c.id.in_(muted)).values(kind="note"))
    lead = next((row for row in mail if row.kind != "note" and row.id not in muted), None)
    if lead is None:
        return None
    if apart := [row.id for row in mail if row.kind == "join" and not row.task.may_join(lead.task)]:
        db.execute(update(inbox).where(_c.id.in_(apart)).values(kind="queue"))
    counted = {"session": session_id, "now": now}
    counted |= {"requester": lead.task.requester or session.ref.owner, "party": lead.task.party}
    turn = Turn(
        session=session_id,
        number=db.execute(_COUNT_TURN, counted).scalar_one(),
        message_id=lead.id,
        stop_requested=lead.stop_requested,
        # Whoever stopped it in line has had their answer, and a chat need not hear one for each.
        task=lead.task.model_copy(update={"place": None}) if lead.stop_requested else lead.task,
        # Or a model that kept waking itself would never reach the step cap.
        replies=previous.replies if previous and lead.kind == "event" else 0,
        deadline=subagents.deadline(db, session),
    )
    turns.add(db, turn)
    # News that a stopped turn took would be in the transcript, but would wake nobody.
    news = [] if lead.stop_requested else _news([row for row in mail if row is not lead], lead.task)
    transcript.append(db, StepKey(session=session_id, turn=turn.number, step=0), _merged([lead, *news]))
    for row in (lead, *news):
        inbox_rows.mark_taken(db, row.id, turn.number)
    return Agenda(session, turn, is_last=len(mail) == 1 + len(news))


def _has_had_its_chance(previous: Turn, task: Task) -> bool:
    """After a pause, or a failure of the same task, news waits until a person writes."""
    status = previous.outcome and previous.outcome.status
    return status == "paused" or (status == "failed" and previous.task.id == task.id)


class Joining(NamedTuple):
    next_key: StepKey
    message_ids: list[str]


def join(db: Connection, key: StepKey, *, failed_check: str | None = None) -> Joining | None:
    """Put what has arrived into the turn, from the step `key` on. None if the turn is elsewhere."""
    turn = turns.find(db, key.session, key.turn) if session_rows.lock(db, key.session) else None
    if not (turn and turn.may_go_on and turn.step == key.step - 1):
        return None
    mail = db.execute(_MAIL, {"session": key.session}).all()
    said = [row for row in mail if row.kind == "join" and not row.stop_requested]
    news = _news(mail, turn.task)
    inputs = [_merged(rows) for rows in (news, *([row] for row in said)) if rows]
    inputs = [message.model_copy(update={"interrupts": True}) for message in inputs]
    counts = {}
    if failed_check:
        inputs.insert(0, UserMessage(content="", events=(failed_check,)))
        counts = {"replies": 0, "checks": turn.checks + 1}
    for step, message in enumerate(inputs, key.step):
        turns.record_input(db, key.at(step), message, **counts)
    for row in (*said, *news):
        inbox_rows.mark_taken(db, row.id, turn.number)
    return Joining(key.at(key.step + len(inputs)), [row.id for row in said])


def _news(mail: Sequence[_Mail], task: Task) -> list[_Mail]:
    taken, room = [], _EVENT_CHARACTERS
    for row in mail:
        if (row.kind == "note" or (row.kind == "event" and row.task.party == task.party)) and room > 0:
            taken.append(row)
            room -= len(row.message.text)
    return taken


def _merged(rows: Sequence[_Mail]) -> UserMessage:
    """Only the first may have words of a person's."""
    first: UserMessage = rows[0].message
    events = tuple(event for row in rows for event in row.message.events)
    return first.model_copy(update={"events": events, "sent": first.sent or local_time(time.time())})
