"""Sessions. Every lookup by name is scoped to the owner."""

import os
import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    bindparam,
    delete,
    exists,
    insert,
    literal_column,
    or_,
    select,
    union,
    update,
)

from perdure.errors import NotFoundError
from perdure.schemas.context import Context
from perdure.schemas.records import NewSession, SessionRef, SessionSummary, Workspace
from perdure.schemas.rights import Role
from perdure.schemas.tasks import ON_DUTY, Assignment, Duty, Policy
from perdure.store import chunks, transcript
from perdure.store.tables import checkpoints, inbox, sessions, turns, users, watches, workspaces

OWNER = "owner"
"""The user whom the CLI and the API key stand for."""

MAX_NAME_LENGTH = 128


class Standing(NamedTuple):
    """What each step needs to know of its session."""

    ref: SessionRef
    model: str | None
    context_version: int
    workspace: Workspace
    policy: Policy
    run_id: str | None
    root_id: str
    parent_id: str | None
    assignment: Assignment | None
    duty: Duty | None
    requester: str
    """Whose rights, grants and budget the latest turn has."""
    role: Role
    """The requester's."""
    has_mail: bool
    """A message or an event is waiting to join the open turn."""
    has_open_checkpoint: bool


def one_of(column: ColumnElement[str], *values: str) -> ColumnElement[bool]:
    """Unlike a plain `in_`, this is not compiled again at every execution."""
    return column.in_([literal_column(f"'{value}'") for value in values])


_INTERRUPTING = ~inbox.c.stop_requested & or_(
    one_of(inbox.c.kind, "join"), one_of(inbox.c.kind, "event") & (inbox.c.party == sessions.c.party)
)
WAKING = inbox.c.turn.is_(None) & one_of(inbox.c.kind, "join", "queue", "event")
UNFINISHED = one_of(sessions.c.duty, *ON_DUTY)
ACTIVE = union(
    select(turns.c.session_id).where(turns.c.status == "open"),
    select(inbox.c.session_id).where(WAKING),
    select(watches.c.session_id),
)
REF_COLUMNS = (sessions.c.id, sessions.c.name, sessions.c.owner, sessions.c.channel, sessions.c.host)

_INSERT = insert(sessions)
_UPDATE = update(sessions).where(sessions.c.id == bindparam("session"))
_BY_NAME = select(*REF_COLUMNS).where(
    sessions.c.owner == bindparam("owner"), sessions.c.name == bindparam("name")
)
_this = sessions.alias("this")
_ROOT = select(_this.c.root_id).where(_this.c.id == bindparam("session")).scalar_subquery()
_LOCK = update(sessions).where(sessions.c.id == _ROOT).values(updated_at=bindparam("now"))
STANDING = select(
    *REF_COLUMNS,
    *(sessions.c[name] for name in Standing._fields if name in sessions.c),
    select(users.c.role).where(users.c.name == sessions.c.requester).scalar_subquery(),
    exists()
    .where(inbox.c.session_id == sessions.c.id, inbox.c.turn.is_(None), _INTERRUPTING)
    .label("has_mail"),
    exists()
    .where(checkpoints.c.actor == sessions.c.id, checkpoints.c.after.is_(None))
    .label("has_open_checkpoint"),
).where(sessions.c.id == bindparam("session"))
_KNOWN_WORKSPACE = select(workspaces).where(workspaces.c.path == bindparam("path"))
_WORKSPACE = select(sessions.c.workspace).where(sessions.c.id == bindparam("session"))


def ref(row: Row[*tuple[Any, ...]]) -> SessionRef:
    return SessionRef(id=row.id, name=row.name, owner=row.owner, channel=row.channel, host=row.host)


def find(db: Connection, owner: str, name: str) -> SessionRef | None:
    row = db.execute(_BY_NAME, {"owner": owner, "name": name}).first()
    return ref(row) if row else None


def get(db: Connection, owner: str, name: str) -> SessionRef:
    if session := find(db, owner, name):
        return session
    raise NotFoundError(f"There is no session named {name!r}.")


def create(db: Connection, owner: str, new: NewSession, **columns: object) -> SessionRef:
    session = SessionRef(
        id=secrets.token_hex(8), name=new.name, owner=owner, channel=new.channel, host=new.workspace.host
    )
    now = time.time()
    fields = {"profile": "default", "workspace": new.workspace, "prompt": new.prompt, "policy": new.policy}
    fields |= {"turns": 0, "context": Context(), "context_version": 0, "root_id": session.id}
    fields |= {"requester": owner, "party": ""}
    db.execute(_INSERT, {**session.model_dump(), **fields, "started_at": now, "updated_at": now, **columns})
    note_workspace(db, owner, new.workspace)
    transcript.begin_with(db, session.id, new.history)
    return session


def note_workspace(db: Connection, owner: str, workspace: Workspace) -> None:
    if owner == OWNER and not db.scalar(_KNOWN_WORKSPACE, row := {"path": os.path.realpath(workspace.path)}):
        db.execute(insert(workspaces), row)


def lock(db: Connection, session_id: str) -> bool:
    """Put this transaction in line with others on the session's family. False if the session is gone.

    Results go up a tree and stops go down it, so the one lock is the root's. It comes before any turn's.
    """
    return db.execute(_LOCK, {"session": session_id, "now": time.time()}).rowcount == 1


def standing(db: Connection, session_id: str) -> Standing | None:
    row = db.execute(STANDING, {"session": session_id}).first()
    return standing_in(row) if row else None


def standing_in(row: Row[*tuple[Any, ...]]) -> Standing:
    """A row that begins with the columns of STANDING."""
    return Standing(ref(row), *row[len(REF_COLUMNS) : len(REF_COLUMNS) + len(Standing._fields) - 1])


def locked(db: Connection, session_id: str) -> Standing | None:
    return standing(db, session_id) if lock(db, session_id) else None


def hand_to(db: Connection, session_id: str, run_id: str) -> None:
    db.execute(_UPDATE, {"session": session_id, "run_id": run_id})


def family(db: Connection, root_id: str) -> list[str]:
    """The ids of a session and of every subagent under it."""
    return list(db.scalars(select(sessions.c.id).where(sessions.c.root_id == root_id)))


def free_names(db: Connection, owner: str, name: str, joint: str) -> Iterator[str]:
    """`name`, `joint` and a number, counting on from those in use."""
    stem = name[: MAX_NAME_LENGTH - len(joint) - 6] + joint
    like = sessions.c.name.startswith(stem, autoescape=True)
    taken = set(db.scalars(select(sessions.c.name).where(sessions.c.owner == owner, like)))
    return (new for number in count(1) if (new := f"{stem}{number}") not in taken)


def set_model(db: Connection, session_id: str, model: str | None) -> None:
    db.execute(_UPDATE, {"session": session_id, "model": model})


def workspace(db: Connection, session_id: str) -> Workspace | None:
    found: Workspace | None = db.scalar(_WORKSPACE, {"session": session_id})
    return found


def summaries(
    db: Connection, owner: str, limit: int | None, name: str | None = None, *, subagents: bool = False
) -> list[SessionSummary]:
    """The most recently used first."""
    c = sessions.c
    busy = or_(
        turns.c.number.is_not(None), exists().where(inbox.c.session_id == c.id, WAKING), UNFINISHED
    ).label("working")
    expecting = or_(
        exists().where(watches.c.session_id == c.id),
        exists().where(_this.c.parent_id == c.id, one_of(_this.c.duty, *ON_DUTY)),
    ).label("expecting")
    wanted: list[ColumnElement[bool]] = [c.owner == owner]
    wanted += (
        [c.name == name]
        if name is not None
        else []
        if subagents
        else [c.parent_id.is_(None), c.channel != "cron"]
    )
    parent = select(_this.c.name).where(_this.c.id == c.parent_id).scalar_subquery().label("parent")
    query = select(
        *(c.name, c.channel, c.model, c.workspace, c.turns, c.started_at, c.updated_at, turns.c.waiting),
        *(busy, expecting, parent),
    ).outerjoin(turns, (turns.c.session_id == c.id) & (turns.c.status == "open"))
    return [
        SessionSummary(
            session=row.name,
            state="working"
            if row.working and not row.waiting
            else "waiting"
            if row.waiting or row.expecting
            else "idle",
            waiting_for=row.waiting and row.waiting.text,
            model=row.model,
            channel=row.channel,
            parent=row.parent,
            workspace=row.workspace.path,
            turns=row.turns,
            started_at=row.started_at,
            updated_at=row.updated_at,
        )
        for row in db.execute(query.where(*wanted).order_by(c.updated_at.desc()).limit(limit))
    ]


def remove(db: Connection, root_id: str) -> None:
    # Locks are taken in the order that every other writer takes them: the session, then its turns.
    lock(db, root_id)
    chunks.forget(db, root_id)
    members = select(sessions.c.id).where(sessions.c.root_id == root_id)
    db.execute(delete(turns).where(turns.c.session_id.in_(members)))
    db.execute(delete(sessions).where(sessions.c.root_id == root_id))
