"""The hosts that have run a worker, and which of them has each user's workspace."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from perdure.errors import UnavailableError
from perdure.schemas.records import Workspace
from perdure.store.tables import chores, copies, hosts, sessions, users

AWAY_SECONDS = 30
"""Without a heartbeat. Longer than a restart takes, and than hosts' clocks should differ."""

_c = hosts.c


class Host(NamedTuple):
    name: str
    workspaces: Workspace
    """The folder that holds users' workspaces, with the variables that their commands get."""
    seen_at: float | None
    """None with SQLite, whose one host is always here."""

    @property
    def is_away(self) -> bool:
        return self.seen_at is not None and time.time() - self.seen_at > AWAY_SECONDS


_ALL = select(*(_c[name] for name in Host._fields)).order_by(_c.name)
_OF_USER = _ALL.join(users, users.c.host == _c.name).where(users.c.name == bindparam("user"))
_NAMED = _ALL.where(_c.name == bindparam("name"))
AWAY = select(_c.name).where(
    _c.seen_at < bindparam("heard_by", callable_=lambda: time.time() - AWAY_SECONDS, type_=_c.seen_at.type)
)
_AWAY_WITH = select(sessions.c.host).where(sessions.c.id == bindparam("session"), sessions.c.host.in_(AWAY))


def everyone(db: Connection) -> list[Host]:
    return [Host(*row) for row in db.execute(_ALL)]


def find(db: Connection, name: str) -> Host | None:
    row = db.execute(_NAMED, {"name": name}).first()
    return Host(*row) if row else None


def away(db: Connection) -> set[str]:
    return set(db.scalars(AWAY))


def away_with(db: Connection, session_id: str) -> str | None:
    """The session's host, if it is away."""
    found: str | None = db.scalar(_AWAY_WITH, {"session": session_id})
    return found


def join(db: Connection, host: Host, machine: str) -> None:
    row = host._asdict() | {"machine": machine}
    if not db.execute(update(hosts).where(_c.name == host.name).values(row)).rowcount:
        db.execute(insert(hosts), row)


def start_clocks(db: Connection) -> None:
    """Of a host that has come over from SQLite, so that it counts as away if no worker starts there."""
    db.execute(update(hosts).where(_c.seen_at.is_(None)).values(seen_at=time.time()))


def beat(db: Connection, name: str, machine: str) -> bool:
    """False if a worker on another machine has since joined under this name."""
    mine = update(hosts).where(_c.name == name, _c.machine == machine)
    return db.execute(mine.values(seen_at=time.time())).rowcount == 1


def remove(db: Connection, name: str, heir: str) -> None:
    db.execute(update(users).where(users.c.host == name).values(host=heir))
    for table in (chores, copies):
        db.execute(delete(table).where(table.c.host == name))
    db.execute(delete(hosts).where(_c.name == name))


def of_user(db: Connection, user: str) -> Host | None:
    row = db.execute(_OF_USER, {"user": user}).first()
    return Host(*row) if row else None


def least_used(db: Connection) -> Host:
    """One that is here, if any is."""
    counts = user_counts(db)
    if not (known := everyone(db)):
        raise UnavailableError("No worker has started yet.")
    return min(known, key=lambda host: (host.is_away, counts.get(host.name, 0)))


def assign(db: Connection, user: str) -> Host:
    """For good, since the user's files will be there. The first assignment wins."""
    host = least_used(db)
    db.execute(update(users).where(users.c.name == user, users.c.host.is_(None)).values(host=host.name))
    return of_user(db, user) or host


def user_counts(db: Connection) -> dict[str, int]:
    return dict(db.execute(select(users.c.host, func.count()).group_by(users.c.host)).tuples().all())


def session_counts(db: Connection) -> dict[str, int]:
    return dict(db.execute(select(sessions.c.host, func.count()).group_by(sessions.c.host)).tuples().all())
