"""What one host has been asked to do for another. It is kept here so that no content passes Temporal."""

import secrets
import time
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from perdure.store import hosts
from perdure.store.tables import chores

_KEPT_SECONDS = 3600

_c = chores.c


class Asked(NamedTuple):
    kind: str
    request: bytes
    asked_at: float


def add(db: Connection, host: str, kind: str, request: bytes) -> str:
    row = {
        "id": (chore_id := secrets.token_hex(12)),
        "host": host,
        **Asked(kind, request, time.time())._asdict(),
    }
    db.execute(insert(chores), row)
    return chore_id


def unanswered(db: Connection, chore_id: str) -> Asked | None:
    query = select(*(_c[name] for name in Asked._fields)).where(_c.id == chore_id, _c.answer.is_(None))
    row = db.execute(query).first()
    return Asked(*row) if row else None


def stalled(db: Connection, since: float) -> list[tuple[str, str]]:
    """The host and the id of each."""
    query = select(_c.host, _c.id).where(
        _c.answer.is_(None), _c.asked_at <= since, _c.host.not_in(hosts.AWAY)
    )
    return list(db.execute(query).tuples())


def answer(db: Connection, chore_id: str, result: bytes) -> None:
    done = {"request": b"", "answer": result}
    db.execute(update(chores).where(_c.id == chore_id, _c.answer.is_(None)).values(done))


def take(db: Connection, chore_id: str) -> bytes | None:
    """Its answer. If it has none yet, it will not be begun."""
    found: bytes | None = db.scalar(delete(chores).where(_c.id == chore_id).returning(_c.answer))
    return found


def purge(db: Connection) -> None:
    """Answers that nobody waited for."""
    db.execute(delete(chores).where(_c.answer.is_not(None), _c.asked_at < time.time() - _KEPT_SECONDS))
