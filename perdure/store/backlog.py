"""Work that the store says is outstanding, for the reconciler. Waiting work is passed over in SQL."""

from sqlalchemy import Connection, bindparam, exists, func, or_, select, union

from perdure.schemas.records import CURED_BY_SETTINGS, SessionRef
from perdure.schemas.tasks import ON_DUTY
from perdure.store import hosts, summons
from perdure.store import outbox as outbox_rows
from perdure.store import sessions as session_rows
from perdure.store import turns as turn_rows
from perdure.store.sessions import REF_COLUMNS, WAKING, one_of
from perdure.store.tables import chores, inbox, outbox, sessions, turns, watches
from perdure.store.turns import ROUSED

_t = turns.c
_SINCE = bindparam("since", type_=_t.updated_at.type)
_OPEN = _t.status == "open"
_OPEN_TURNS = (
    select(*REF_COLUMNS, _t.number, _t.stop_requested, _t.parked).join_from(turns, sessions).where(_OPEN)
)
_STALLED = _OPEN_TURNS.where(
    or_(
        (_t.updated_at <= _SINCE) & (_t.parked.is_(None) | (_t.parked == ROUSED)),
        _t.due_at <= _SINCE,
        _t.deadline <= _SINCE,
    )
)
_UNANSWERED = select(*REF_COLUMNS).where(
    sessions.c.id.in_(select(inbox.c.session_id).where(WAKING, inbox.c.received_at <= _SINCE)),
    ~exists().where(_t.session_id == sessions.c.id, _OPEN),
    sessions.c.duty.is_distinct_from("queued"),
)
_OVERDUE = select(*REF_COLUMNS).where(
    sessions.c.id.in_(select(watches.c.session_id).where(watches.c.due_at <= _SINCE))
)
_child = sessions.alias("child")
_CHILD_IS_UNFINISHED = _child.c.parent_id.is_not(None) & one_of(_child.c.duty, *ON_DUTY)
_WAITING = select(*REF_COLUMNS).where(
    or_(
        exists().where(_t.session_id == sessions.c.id, _OPEN, _t.parked.is_not(None)),
        exists().where(watches.c.session_id == sessions.c.id, watches.c.due_at.is_not(None)),
        exists().where(_child.c.parent_id == sessions.c.id, _CHILD_IS_UNFINISHED),
        sessions.c.duty == "queued",
    )
)
# Found by index, so that idle sessions are never walked.
_CANDIDATES = union(
    select(_t.session_id).where(_OPEN),
    select(watches.c.session_id),
    select(inbox.c.session_id).where(WAKING),
    select(_child.c.parent_id).where(_CHILD_IS_UNFINISHED),
)
_ANY = select(
    or_(
        exists().where(_OPEN),
        exists().where(WAKING),
        select(watches).exists(),
        exists().where(chores.c.answer.is_(None)),
        exists().where(outbox.c.status == "pending", outbox.c.channel.is_(None)),
    )
)


def is_empty(db: Connection) -> bool:
    return not db.scalar(_ANY)


def stalled(db: Connection, since: float) -> list[summons.Summons]:
    """What should have moved since then, and has not."""
    found: list[summons.Summons] = []
    for row in db.execute(_STALLED, {"since": since}):
        session = session_rows.ref(row)
        if row.stop_requested:
            found.append(summons.Interrupt(session, row.number))
        else:
            found.append((summons.Wake if row.parked == ROUSED else summons.EnsureRunning)(session))
    found += [summons.Wake(session_rows.ref(row)) for row in db.execute(_UNANSWERED, {"since": since})]
    return [*found, *outbox_rows.stalled(db, None, since)]  # A channel's lanes are its gateway's to watch.


def in_a_step(db: Connection, host: str) -> list[SessionRef]:
    """The host's sessions whose turns are not waiting."""
    query = _OPEN_TURNS.where(sessions.c.host == host, _t.parked.is_(None))
    return [session_rows.ref(row) for row in db.execute(query)]


def with_overdue_watches(db: Connection, since: float) -> list[SessionRef]:
    return [session_rows.ref(row) for row in db.execute(_OVERDUE, {"since": since})]


def cured_by_settings(db: Connection, session_id: str | None = None) -> list[summons.Interrupt]:
    """Of one session and its subagents, or of all."""
    which = [or_(sessions.c.id == session_id, sessions.c.root_id == session_id)] if session_id else []
    query = _OPEN_TURNS.where(one_of(_t.parked, *CURED_BY_SETTINGS), *which)
    return [summons.Interrupt(session_rows.ref(row), row.number) for row in db.execute(query)]


def unpark(db: Connection, session_id: str) -> None:
    session_rows.lock(db, session_id)
    for parked in cured_by_settings(db, session_id):
        turn = turn_rows.find(db, parked.session.id, parked.turn)
        if (
            turn and turn.waiting and turn.waiting.needs_a_person
        ):  # Or a follower is told of a wait that is over.
            turn_rows.set_waiting(db, turn, None)
        summons.issue(db, parked)


def waiting(db: Connection, only: str | None = None) -> list[SessionRef]:
    """Sessions whose workflows have nothing to do, and should be there when they have."""
    query = _WAITING.where(sessions.c.id == only) if only else _WAITING.where(sessions.c.id.in_(_CANDIDATES))
    return [session_rows.ref(row) for row in db.execute(query)]


def sizes(db: Connection) -> dict[str, int]:
    kinds = {
        "turns_working": select(_t.number).where(_OPEN, _t.parked.is_(None)),
        "turns_waiting": select(_t.number).where(_OPEN, _t.parked.is_not(None)),
        "messages_in_line": select(inbox.c.id).where(WAKING),
        "deliveries_pending": select(outbox.c.id).where(outbox.c.status == "pending"),
        "hosts_away": hosts.AWAY,
    }
    return {
        kind: db.execute(select(func.count()).select_from(rows.subquery())).scalar_one()
        for kind, rows in kinds.items()
    }
