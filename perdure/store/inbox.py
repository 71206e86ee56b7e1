"""Accepted messages, from their arrival until a turn has answered them."""

import time

from sqlalchemy import Connection, bindparam, false, func, insert, null, select, union_all, update

from perdure.errors import NotFoundError, UsageError
from perdure.schemas.records import Receipt, Submission, Turn, Unfinished
from perdure.store import sessions as session_rows
from perdure.store import turns as turn_rows
from perdure.store.tables import inbox, sessions, turns

_INSERT = insert(inbox)
_WITH_SESSION = select(inbox.c.id.label("message_id"), inbox.c.fingerprint, *session_rows.REF_COLUMNS).join(
    sessions
)
_BY_KEY = _WITH_SESSION.where(
    inbox.c.sender == bindparam("sender"), inbox.c.idempotency_key == bindparam("key")
)
_TURN_NUMBER = select(inbox.c.turn).where(inbox.c.id == bindparam("id"))


def accept(db: Connection, submission: Submission) -> Receipt:
    """Add a message, and its session if that is new. A repeated idempotency key adds nothing."""
    sender, key = submission.sender, submission.idempotency_key
    if key is not None and (earlier := db.execute(_BY_KEY, {"sender": sender, "key": key}).first()):
        if earlier.fingerprint != submission.fingerprint:
            raise UsageError("This Idempotency-Key was already used for a different request.")
        return Receipt(message_id=earlier.message_id, session=session_rows.ref(earlier))
    session = session_rows.find(db, sender, submission.session.name)
    if session is None or not session_rows.lock(db, session.id):
        session = session_rows.create(db, sender, submission.session)
    if submission.model:
        session_rows.set_model(db, session.id, submission.model)
    row = {
        "id": submission.id,
        "session_id": session.id,
        "sender": sender,
        "message": submission.message,
        "origin": submission.origin,
        "idempotency_key": key,
        "fingerprint": submission.fingerprint,
        "stop_requested": False,
        "received_at": time.time(),
    }
    db.execute(_INSERT, row)
    return Receipt(message_id=submission.id, session=session)


def receipt(db: Connection, owner: str, message_id: str) -> Receipt:
    row = db.execute(_WITH_SESSION.where(inbox.c.id == message_id, sessions.c.owner == owner)).first()
    if row is None:
        raise NotFoundError("There is no such message; its session may have been deleted.")
    return Receipt(message_id=message_id, session=session_rows.ref(row))


def current(db: Connection, owner: str, name: str) -> Receipt:
    """The message being worked on, else the next in line, else the last one answered."""
    session = session_rows.get(db, owner, name)
    ids = select(inbox.c.id).where(inbox.c.session_id == session.id).limit(1)
    if turn := turn_rows.open_turn(db, session.id):
        return Receipt(message_id=turn.message_id, session=session)
    waiting = db.scalar(ids.where(inbox.c.turn.is_(None)).order_by(inbox.c.position))
    return Receipt(message_id=waiting or db.scalar(ids.order_by(inbox.c.position.desc())), session=session)


def turn_of(db: Connection, message: Receipt) -> Turn | None:
    """None while the message waits in line."""
    row = db.execute(_TURN_NUMBER, {"id": message.message_id}).first()
    if row is None:
        raise NotFoundError("The session was deleted.")
    return None if row.turn is None else turn_rows.find(db, message.session.id, row.turn)


def request_stop(db: Connection, message: Receipt) -> Turn | None:
    """Mark the message's work as unwanted, whether or not it has begun."""
    session_rows.lock(db, message.session.id)
    db.execute(update(inbox).where(inbox.c.id == message.message_id).values(stop_requested=True))
    if turn := turn_of(db, message):
        turn_rows.request_stop(db, turn)
    return turn


def stop_all(db: Connection, session_id: str) -> Turn | None:
    """Bar every message of the session from further work. Returns the turn that is open."""
    session_rows.lock(db, session_id)
    db.execute(update(inbox).where(inbox.c.session_id == session_id).values(stop_requested=True))
    if turn := turn_rows.open_turn(db, session_id):
        turn_rows.request_stop(db, turn)
    return turn


def unfinished(db: Connection) -> list[Unfinished]:
    open_turns = select(
        turns.c.session_id,
        turns.c.number,
        turns.c.stop_requested,
        turns.c.waiting,
        turns.c.updated_at.label("progress"),
    ).where(turns.c.status == "open")
    waiting = (
        select(inbox.c.session_id, null(), false(), null(), func.min(inbox.c.received_at))
        .where(inbox.c.turn.is_(None))
        .where(inbox.c.session_id.not_in(open_turns.with_only_columns(turns.c.session_id)))
        .group_by(inbox.c.session_id)
    )
    work = union_all(open_turns, waiting).subquery()
    query = select(work, *session_rows.REF_COLUMNS).join(sessions, sessions.c.id == work.c.session_id)
    return [
        Unfinished(
            session=session_rows.ref(row),
            open_turn=row.number,
            stop_requested=row.stop_requested,
            waiting=row.waiting,
            last_progress=row.progress,
        )
        for row in db.execute(query)
    ]
