"""Which snapshots of a workspace belong to which steps. The files are in the environment's keeping."""

import time
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, update

from perdure.schemas.control import StepKey
from perdure.store import sessions, turns
from perdure.store.tables import checkpoints, effects
from perdure.store.tables import sessions as session_table

_c = checkpoints.c


class Checkpoint(NamedTuple):
    turn: int
    first_step: int
    last_step: int
    before: int
    after: int | None
    """None while it is open."""
    undone_at: float | None


def begin(db: Connection, key: StepKey, before: int) -> None:
    session = sessions.locked(db, key.session)
    if not session or session.has_open_checkpoint or not turns.hold(db, key):
        return
    turn, step = session.assignment.root_position if session.assignment else key.position
    place = {"session_id": session.root_id, "turn": turn, "first_step": step, "last_step": step}
    facts = {"actor": key.session, "workspace": session.workspace.path, "before": before}
    db.execute(insert(checkpoints), place | facts | {"created_at": time.time()})


def seal(db: Connection, actor: str, after: int | None) -> None:
    """Nothing is kept of one in which nothing changed, or whose last snapshot could not be taken."""
    still_open = _c.actor == actor, _c.after.is_(None)
    db.execute(delete(checkpoints).where(*still_open, *([] if after is None else [_c.before >= after])))
    e = effects.c
    last_effect = select(func.max(e.step)).where(
        e.session_id == actor, e.turn == _c.turn, _c.session_id == actor
    )
    last_step = func.coalesce(last_effect.scalar_subquery(), _c.last_step)
    db.execute(update(checkpoints).where(*still_open).values(after=after, last_step=last_step))


def of_session(db: Connection, session_id: str) -> list[Checkpoint]:
    query = select(*(_c[name] for name in Checkpoint._fields)).where(_c.session_id == session_id)
    return [Checkpoint(*row) for row in db.execute(query.order_by(_c.turn, _c.id))]


def mark(db: Connection, session_id: str, turn: int, *, undone: bool) -> None:
    db.execute(
        update(checkpoints)
        .where(_c.session_id == session_id, _c.turn == turn)
        .values(undone_at=time.time() if undone else None)
    )


def _on(host: str) -> ColumnElement[bool]:
    return exists().where(session_table.c.id == _c.session_id, session_table.c.host == host)


def in_workspace(db: Connection, host: str, path: str, but: str = "") -> list[tuple[int, int | None]]:
    query = select(_c.before, _c.after).where(_c.workspace == path, _c.session_id != but, _on(host))
    return [(row.before, row.after) for row in db.execute(query)]


def expire(db: Connection, host: str, before: float) -> set[str]:
    """Returns the workspaces that lost some."""
    old = delete(checkpoints).where(_c.created_at < before, _c.after.is_not(None), _on(host))
    return set(db.scalars(old.returning(_c.workspace)))
