"""Messages and events, from their arrival until a turn takes them."""

import secrets
import time
from typing import Literal

from sqlalchemy import ColumnElement, Connection, Select, bindparam, delete, func, insert, select, update

from perdure.errors import NotFoundError, UsageError
from perdure.schemas.messages import UserMessage
from perdure.schemas.records import Receipt, SessionRef, Submission, Turn
from perdure.schemas.tasks import Task
from perdure.store import announcements, summons
from perdure.store import sessions as session_rows
from perdure.store import turns as turn_rows
from perdure.store.tables import inbox, sessions

Kind = Literal["join", "queue", "event", "note", "held"]
"""
join   a message that joins the open turn, or else begins one
queue  a message that waits for a turn of its own
event  news that joins the open turn, or else begins one
note   news that goes along with the next input, and wakes nobody
held   a posted event that nothing has waited for yet
"""

ANSWER = "answer"
"""The subject of a message that was sent while a question was open."""

_c = inbox.c
_INSERT = insert(inbox)
_WITH_SESSION = select(_c.id.label("message_id"), _c.fingerprint, *session_rows.REF_COLUMNS).join(sessions)
_BY_KEY = _WITH_SESSION.where(_c.sender == bindparam("sender"), _c.idempotency_key == bindparam("key"))
_TURN_NUMBER = select(_c.session_id, _c.turn).where(_c.id == bindparam("id"))
_TAKE = update(inbox).where(_c.id == bindparam("message_id"))


def accept(db: Connection, submission: Submission) -> Receipt:
    """Add a message, and its session if that is new. A repeated idempotency key adds nothing."""
    owner, task = submission.owner, submission.task
    sender = task.requester or owner
    if earlier := repeat_of(db, sender, submission.idempotency_key, submission.fingerprint):
        return earlier
    session, turn = session_rows.find(db, owner, submission.session.name), None
    is_new = not (session and session_rows.lock(db, session.id))
    if session and not is_new:
        turn = turn_rows.open_turn(db, session.id)
    else:
        session = session_rows.create(db, owner, submission.session)
    if submission.model:
        session_rows.set_model(db, session.id, submission.model)
    asked = (
        turn and turn.waiting and turn.waiting.reason == "question" and turn.task.requester == task.requester
    )
    answers = asked and submission.when_busy != "queue"
    joins = submission.when_busy == "join" and (turn is None or task.may_join(turn.task))
    add(
        db,
        session,
        "join" if answers or joins else "queue",
        submission.message,
        task,
        id=task.id,
        sender=sender,
        subject=ANSWER if answers else None,
        idempotency_key=submission.idempotency_key,
        fingerprint=submission.fingerprint,
    )
    if submission.notify:
        announcements.subscribe(db, session.id, task.id, submission.notify)
    if answers:
        announcements.settle_cards(db, session.id, status="answered")
    if turn:
        turn_rows.rouse(db, session, answered=bool(answers))
    else:
        summons.issue(db, (summons.Begin if is_new else summons.Wake)(session))
    return Receipt(message_id=task.id, session=session)


def repeat_of(db: Connection, sender: str, key: str | None, fingerprint: str) -> Receipt | None:
    if key is None or not (earlier := db.execute(_BY_KEY, {"sender": sender, "key": key}).first()):
        return None
    if earlier.fingerprint != fingerprint:
        raise UsageError("This Idempotency-Key was already used for a different request.")
    return Receipt(message_id=earlier.message_id, session=session_rows.ref(earlier))


def add(
    db: Connection,
    session: SessionRef,
    kind: Kind,
    message: UserMessage | None,
    task: Task,
    **columns: object,
) -> None:
    row = {"id": secrets.token_hex(12), "session_id": session.id, "sender": session.owner, "fingerprint": ""}
    state = {
        "kind": kind,
        "message": message,
        "task": task,
        "party": task.party,
        "stop_requested": False,
        "received_at": time.time(),
    }
    db.execute(_INSERT, {**row, **state, **columns})


def post(db: Connection, session: SessionRef, kind: Kind, news: str, task: Task, **columns: object) -> None:
    """Add an event, in the transaction of its cause."""
    add(db, session, kind, UserMessage(content="", events=(news,)), task.inherited(), **columns)
    if kind != "note":
        turn_rows.rouse(db, session)


def replace_note(db: Connection, session: SessionRef, subject: str, news: str, task: Task) -> None:
    db.execute(delete(inbox).where(_c.session_id == session.id, _c.turn.is_(None), _c.subject == subject))
    post(db, session, "note", news, task, subject=subject)


def untaken(session_id: str, *conditions: ColumnElement[bool]) -> Select[str, UserMessage]:
    """The oldest first."""
    query = select(_c.id, _c.message).where(_c.session_id == session_id, _c.turn.is_(None), *conditions)
    return query.order_by(_c.position)


def first_about(db: Connection, session_id: str, subject: str) -> tuple[str, UserMessage] | None:
    row = db.execute(untaken(session_id, _c.subject == subject, ~_c.stop_requested).limit(1)).first()
    return (row.id, row.message) if row else None


def count(db: Connection, session_id: str, *kinds: Kind) -> int:
    rows = untaken(session_id, _c.kind.in_(kinds), ~_c.stop_requested).order_by(None).subquery()
    return db.execute(select(func.count()).select_from(rows)).scalar_one()


def mark_taken(db: Connection, message_id: str, turn: int) -> None:
    """Its text is in the transcript now."""
    db.execute(_TAKE, {"message_id": message_id, "turn": turn, "message": None})


def receipt(db: Connection, owner: str, message_id: str) -> Receipt:
    row = db.execute(_WITH_SESSION.where(_c.id == message_id, sessions.c.owner == owner)).first()
    if row is None:
        raise NotFoundError("There is no such message; its session may have been deleted.")
    return Receipt(message_id=message_id, session=session_rows.ref(row))


def current(db: Connection, session: SessionRef) -> Receipt:
    """The message being worked on, else the next in line, else the last one answered."""
    ids = select(_c.id).where(_c.session_id == session.id).limit(1)
    turn = turn_rows.open_turn(db, session.id)
    found = (
        (turn and turn.message_id)
        or db.scalar(ids.where(session_rows.WAKING).order_by(_c.position))
        or db.scalar(ids.where(_c.turn > 0).order_by(_c.turn.desc(), _c.position))
    )
    if not found:
        raise NotFoundError(f"{session.name} has had no turn of its own yet.")
    return Receipt(message_id=found, session=session)


def turn_of(db: Connection, message_id: str) -> Turn | None:
    """The turn that it began or joined. None while it waits in line."""
    row = db.execute(_TURN_NUMBER, {"id": message_id}).first()
    if row is None:
        raise NotFoundError("The session was deleted.")
    return None if row.turn is None else turn_rows.find(db, row.session_id, row.turn)
