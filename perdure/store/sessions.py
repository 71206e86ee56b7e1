"""Sessions. Every lookup by name is scoped to the owner."""

import secrets
import time
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, exists, insert, select, update

from perdure.errors import NotFoundError
from perdure.schemas.context import Context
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
_MODEL_BY_NAME = _BY_NAME.with_only_columns(sessions.c.model)
_LOCK = update(sessions).where(sessions.c.id == bindparam("session")).values(updated_at=bindparam("now"))
_STANDING = select(sessions.c.owner, sessions.c.model, sessions.c.context_version).where(
    sessions.c.id == bindparam("session")
)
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
    fields |= {"context": Context(), "context_version": 0}
    db.execute(_INSERT, {**session.model_dump(), **fields, "started_at": now, "updated_at": now})
    transcript.begin_with(db, session.id, new.history)
    return session


def lock(db: Connection, session_id: str) -> bool:
    """Put this transaction in line with others on the session's inbox. False if the session is gone."""
    return db.execute(_LOCK, {"session": session_id, "now": time.time()}).rowcount == 1


class Standing(NamedTuple):
    """What each model call needs to know of its session."""

    owner: str
    model: str | None
    context_version: int


def standing(db: Connection, session_id: str) -> Standing | None:
    row = db.execute(_STANDING, {"session": session_id}).first()
    return Standing(*row) if row else None


def model_of(db: Connection, owner: str, name: str) -> str | None:
    found: str | None = db.scalar(_MODEL_BY_NAME, {"owner": owner, "name": name})
    return found


def set_model(db: Connection, session_id: str, model: str | None) -> None:
    db.execute(update(sessions).where(sessions.c.id == session_id).values(model=model))


def workspace(db: Connection, session_id: str) -> Workspace | None:
    found: Workspace | None = db.scalar(_WORKSPACE, {"session": session_id})
    return found


def summaries(db: Connection, owner: str, limit: int | None, name: str | None = None) -> list[SessionSummary]:
    """The most recently used first."""
    c = sessions.c
    queued = exists().where(inbox.c.session_id == c.id, inbox.c.turn.is_(None))
    wanted: list[ColumnElement[bool]] = [c.owner == owner, *([] if name is None else [c.name == name])]
    query = select(
        *(c.name, c.channel, c.model, c.workspace, c.turns, c.started_at, c.updated_at, turns.c.waiting),
        (turns.c.number.is_not(None) | queued).label("working"),
    ).outerjoin(turns, (turns.c.session_id == c.id) & (turns.c.status == "open"))
    return [
        SessionSummary(
            session=row.name,
            state="waiting" if row.waiting else "working" if row.working else "idle",
            waiting_for=row.waiting and row.waiting.text,
            model=row.model,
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
