"""What is to wake a session while no tool call waits for it: a background command, or a wait that
a message cut short. A watch fires once, by turning into an event.

Its subject is `command:ID`, `event:NAME` or `time:ISO`. The event has the same one.
"""

import re
import time
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, delete, insert, select, update

from perdure.errors import UsageError
from perdure.schemas.control import StepKey
from perdure.schemas.records import SessionRef, Turn
from perdure.schemas.tasks import ON_DUTY, Task
from perdure.schemas.text import event
from perdure.store import inbox, sessions
from perdure.store.tables import inbox as inbox_table
from perdure.store.tables import sessions as session_table
from perdure.store.tables import watches

COMMAND, EVENT, TIME = "command:", "event:", "time:"
MAX_HELD_EVENTS = 100
EVENT_NAME = re.compile(r"\w[\w.:-]{0,63}")
EVENT_NAME_RULE = "An event's name is 1 to 64 letters, digits and the marks _ . : -"

_c = watches.c
_ITS_HOST = select(session_table.c.host).where(session_table.c.id == _c.session_id).scalar_subquery()
_COMMANDS = select(_c.session_id, _c.subject).where(
    _c.subject.startswith(COMMAND), bindparam("host") == _ITS_HOST
)


class Watch(NamedTuple):
    session_id: str
    subject: str


def describe(subject: str) -> str:
    kind, _, name = subject.partition(":")
    return {"command": f"the background command {name}", "event": f"the event {name}", "time": name}[kind]


def expiry(subject: str) -> str:
    if subject.startswith(TIME):
        return f"The wait until {describe(subject)} is over."
    return f"The wait for {describe(subject)} timed out."


def add(db: Connection, turn: Turn, subject: str, due_at: float | None = None) -> None:
    remove(db, turn.session, _c.subject == subject)
    row = {"session_id": turn.session, "subject": subject, "turn": turn.number, "due_at": due_at}
    db.execute(insert(watches), row | {"task": turn.task.inherited()})


def remove(db: Connection, session_id: str, *which: ColumnElement[bool]) -> list[Task]:
    return list(db.scalars(delete(watches).where(_c.session_id == session_id, *which).returning(_c.task)))


def end_waits(db: Connection, session_id: str, *which: ColumnElement[bool]) -> list[tuple[str, Task]]:
    """A command stays watched when the wait for it ends."""
    waits = _c.session_id == session_id, _c.due_at.is_not(None), *which
    ended = [(row.subject, row.task) for row in db.execute(select(_c.subject, _c.task).where(*waits))]
    db.execute(update(watches).where(*waits, _c.subject.startswith(COMMAND)).values(due_at=None))
    db.execute(delete(watches).where(*waits))
    return ended


def resume(db: Connection, session_id: str, subject: str) -> None:
    """A tool call waits for it again."""
    end_waits(db, session_id, _c.subject == subject)


def subjects(db: Connection, session_id: str) -> list[str]:
    return list(db.scalars(select(_c.subject).where(_c.session_id == session_id)))


def commands(db: Connection, host: str) -> list[Watch]:
    return [Watch(*row) for row in db.execute(_COMMANDS, {"host": host})]


def fire(db: Connection, /, watch: Watch, news: str, **columns: object) -> bool:
    session = sessions.locked(db, watch.session_id)
    if not (session and (tasks := remove(db, watch.session_id, _c.subject == watch.subject))):
        return False
    heir = session
    while heir.parent_id and heir.duty not in ON_DUTY:  # It has reported, so the news is its parent's.
        heir = sessions.standing(db, heir.parent_id) or heir._replace(parent_id=None)
    if heir is session:
        inbox.post(db, session.ref, "event", news, tasks[0], subject=watch.subject, **columns)
    else:
        inbox.post(db, heir.ref, "event", f"[From subagent {session.ref.name}] {news}", tasks[0], **columns)
    return True


def fire_due(db: Connection, session: SessionRef) -> None:
    sessions.lock(db, session.id)
    for subject, task in end_waits(db, session.id, _c.due_at <= time.time()):
        inbox.post(db, session, "event", event(expiry(subject)), task)


def settle(db: Connection, key: StepKey, subject: str) -> None:
    """The model has seen for itself, so it need not be told."""
    sessions.lock(db, key.session)
    remove(db, key.session, _c.subject == subject)
    about = inbox_table.c.session_id == key.session, inbox_table.c.subject == subject
    taken = update(inbox_table).where(*about, inbox_table.c.turn.is_(None))
    db.execute(taken.values(turn=key.turn, message=None))


def post_event(db: Connection, session: SessionRef, name: str, text: str, key: str | None, mark: str) -> None:
    """From a webhook. One that comes early is kept for the wait, and until then costs nothing."""
    if not sessions.lock(db, session.id) or inbox.repeat_of(db, session.owner, key, mark):
        return
    subject, columns = EVENT + name, {"idempotency_key": key, "fingerprint": mark}
    news = event(f"The event {name} was posted.", text)
    if not fire(db, Watch(session.id, subject), news, **columns):
        if (
            len(db.execute(inbox.untaken(session.id, inbox_table.c.subject == subject)).all())
            >= MAX_HELD_EVENTS
        ):
            raise UsageError(
                f"{session.name} already holds {MAX_HELD_EVENTS} such events, and has taken none."
            )
        inbox.post(db, session, "held", news, Task(id=""), subject=subject, **columns)
