"""What open tasks are doing or waiting for, as trees."""

from collections import defaultdict
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, exists, select

from perdure.schemas.control import StepKey, WaitReason
from perdure.schemas.messages import AssistantMessage
from perdure.schemas.records import NEEDS_A_PERSON, Waiting
from perdure.schemas.tasks import TaskNode
from perdure.schemas.text import clip
from perdure.store import sessions as session_rows
from perdure.store import todos, transcript, watches
from perdure.store.sessions import REF_COLUMNS, WAKING, Standing, one_of
from perdure.store.tables import inbox, sessions, turns
from perdure.store.tables import todos as todo_table
from perdure.store.tables import watches as watch_table

_Row = Row[*tuple[Any, ...]]

_c, _t = sessions.c, turns.c
_OPEN_TURN = (_t.session_id == _c.id) & (_t.status == "open")


def open_tasks(db: Connection, owner: str) -> list[TaskNode]:
    """The most recently active first, without the subagents that have ended."""
    active, each = session_rows.ACTIVE, sessions.alias()
    # The empty text keeps SQLite from walking all of the owner's sessions by their index.
    roots = select(each.c.root_id).where(each.c.id.in_(active), each.c.owner + "" == owner)
    wanted = _c.root_id.in_(roots) & (_c.parent_id.is_(None) | session_rows.UNFINISHED | _c.id.in_(active))
    return _trees(db, wanted, None)[::-1]


def requesters(db: Connection, root_id: str, *, with_queue: bool) -> set[str]:
    """Those who have a turn, a subagent or a wait under way in the session."""
    in_line = select(inbox.c.task).where(inbox.c.session_id == root_id, WAKING, ~inbox.c.stop_requested)
    tasks = [
        *(db.scalars(in_line) if with_queue else ()),
        *db.scalars(select(_t.task).join(sessions).where(_t.status == "open", _c.root_id == root_id)),
        *db.scalars(select(watch_table.c.task).join(sessions).where(_c.root_id == root_id)),
    ]
    return {task.requester for task in tasks if task.requester}


def children_of(db: Connection, session: Standing) -> list[TaskNode]:
    return _trees(db, _c.root_id == session.root_id, session.ref.id)


def tree_of(db: Connection, session: Standing) -> TaskNode:
    siblings = _trees(db, _c.root_id == session.root_id, session.parent_id)
    return next(node for node in siblings if node.session == session.ref.name)


def blocked_subagent(db: Connection, session_id: str) -> tuple[str, Waiting] | None:
    """One under this root that cannot go on without a person."""
    under = _c.root_id == session_id, _c.id != session_id, one_of(_t.parked, *NEEDS_A_PERSON)
    row = db.execute(select(_c.name, _t.waiting).join(turns, _OPEN_TURN).where(*under).limit(1)).first()
    return (row.name, row.waiting) if row else None


def _trees(db: Connection, wanted: ColumnElement[bool], top: str | None) -> list[TaskNode]:
    query = select(
        *(*REF_COLUMNS, _c.parent_id, _c.duty, _c.assignment, _c.updated_at, _c.started_at),
        *(_t.number, _t.step, _t.waiting, _t.stop_requested),
        exists().where(inbox.c.session_id == _c.id, WAKING).label("has_mail"),
        exists().where(watch_table.c.session_id == _c.id).label("has_watches"),
        exists().where(todo_table.c.session_id == _c.id).label("has_todos"),
    ).outerjoin(turns, _OPEN_TURN)
    by_parent: dict[str | None, list[_Row]] = defaultdict(list)
    for row in db.execute(query.where(wanted)):
        by_parent[row.parent_id].append(row)

    def under(parent_id: str | None) -> list[TaskNode]:
        rows = sorted(by_parent[parent_id], key=lambda row: row.started_at if parent_id else row.updated_at)
        return [_node(db, row, under(row.id)) for row in rows]

    return under(top)


def _node(db: Connection, row: _Row, children: list[TaskNode]) -> TaskNode:
    state, doing, reason = _activity(db, row, children)
    items = todos.latest(db, row.id) if row.has_todos else ()
    return TaskNode(
        session=row.name,
        workflow=session_rows.ref(row).workflow_id,
        state=state,
        doing=doing,
        waiting_for=reason,
        title=row.assignment and row.assignment.title,
        step=row.step,
        todo=f"{sum(item.status == 'completed' for item in items)}/{len(items)}" if items else None,
        children=tuple(children),
    )


def _activity(db: Connection, row: _Row, children: list[TaskNode]) -> tuple[Any, str, WaitReason | None]:
    if row.waiting:
        return (
            "waiting",
            f"{'Asks: ' * (row.waiting.reason == 'question')}{row.waiting.text}",
            row.waiting.reason,
        )
    if row.number:
        return "working", "Stopping." if row.stop_requested else _last_move(db, row), None
    if row.duty == "queued":
        return "queued", "Waiting for a free place.", None
    if row.has_mail:
        return "working", "About to begin a turn.", None
    awaited = [watches.describe(each) for each in watches.subjects(db, row.id)] if row.has_watches else []
    if any(child.state in ("queued", "working", "waiting") for child in children):
        awaited.insert(0, "its subagents")
    if awaited:
        return "waiting", f"Will be woken by {clip(', '.join(awaited), 300)}.", None
    return row.duty or "idle", "", None


def _last_move(db: Connection, row: _Row) -> str:
    key = StepKey(session=row.id, turn=row.number, step=row.step)
    reply = transcript.reply_and_result(db, key)[0]
    if not isinstance(reply, AssistantMessage):
        return "Calling the model."
    answered = transcript.answered_calls(db, key)
    for number, call in enumerate(reply.calls, 1):
        if number not in answered:
            return f"Running {clip(call.name, 64)} {clip(call.arguments, 200)}"
    return "Calling the model." if reply.calls else "Checking the goal."
