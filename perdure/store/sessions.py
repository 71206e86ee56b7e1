"""Sessions. Every lookup by name is scoped to the owner."""

import secrets
import time
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, exists, insert, select, update

from perdure.errors import NotFoundError
from perdure.schemas.control import StepKey
from perdure.schemas.records import NewSession, SessionRef, SessionSummary, Workspace
from perdure.store import transcript
from perdure.store.tables import inbox, sessions, turns

OWNER = "owner"
"""The user whom the CLI and the API key stand for."""

REF_COLUMNS = (sessions.c.id, sessions.c.name, sessions.c.owner, sessions.c.channel)

_INSERT = insert(sessions)
_BY_NAME = select(*REF_COLUMNS).where(
    sessions.c.owner == bindparam("owner"), sessions.c.name == bindparam("name")
)
_LOCK = update(sessions).where(sessions.c.id == bindparam("session")).values(updated_at=bindparam("now"))
_PROMPT = select(sessions.c.prompt).where(sessions.c.id == bindparam("session"))
_WORKSPACE = select(sessions.c.workspace).where(sessions.c.id == bindparam("session"))


def ref(row: Row[*tuple[Any, ...]]) -> SessionRef:
    return SessionRef(id=row.id, name=row.name, owner=row.owner, channel=row.channel)


def find(db: Connection, owner: str, name: str) -> SessionRef | None:
    row = db.execute(_BY_NAME, {"owner": owner, "name": name}).first()
    return ref(row) if row else None


def get(db: Connection, owner: str, name: str) -> SessionRef:
    if session := find(db, owner, name):
        return session
    raise NotFoundError(f"There is no session named {name!r}.")


def create(db: Connection, owner: str, new: NewSession) -> SessionRef:
    session = SessionRef(id=secrets.token_hex(8), name=new.name, owner=owner, channel=new.channel)
    now = time.time()
    fields = {"profile": "default", "workspace": new.workspace, "prompt": new.prompt, "turns": 0}
    db.execute(_INSERT, {**session.model_dump(), **fields, "started_at": now, "updated_at": now})
    transcript.append(db, StepKey(session=session.id, turn=0, step=0), new.history)
    return session


def lock(db: Connection, session_id: str) -> bool:
    """Put this transaction in line with others on the session's inbox. False if the session is gone."""
    return db.execute(_LOCK, {"session": session_id, "now": time.time()}).rowcount == 1


def prompt(db: Connection, session_id: str) -> str:
    return db.scalar(_PROMPT, {"session": session_id}) or ""


def workspace(db: Connection, session_id: str) -> Workspace | None:
    found: Workspace | None = db.scalar(_WORKSPACE, {"session": session_id})
    return found


def summaries(db: Connection, owner: str, limit: int | None, name: str | None = None) -> list[SessionSummary]:
    """The most recently used first."""
    c = sessions.c
    working = exists().where(turns.c.session_id == c.id, turns.c.status == "open") | exists().where(
        inbox.c.session_id == c.id, inbox.c.turn.is_(None)
    )
    wanted: list[ColumnElement[bool]] = [c.owner == owner, *([] if name is None else [c.name == name])]
    query = select(
        c.name, c.channel, c.workspace, c.turns, c.started_at, c.updated_at, working.label("working")
    )
    return [
        SessionSummary(
            session=row.name,
            state="working" if row.working else "idle",
            channel=row.channel,
            workspace=row.workspace.path,
            turns=row.turns,
            started_at=row.started_at,
            updated_at=row.updated_at,
        )
        for row in db.execute(query.where(*wanted).order_by(c.updated_at.desc()).limit(limit))
    ]


def remove(db: Connection, session_id: str) -> None:
    # Locks are taken in the order that every other writer takes them: the session, then its turns.
    lock(db, session_id)
    db.execute(delete(turns).where(turns.c.session_id == session_id))
    db.execute(delete(sessions).where(sessions.c.id == session_id))
