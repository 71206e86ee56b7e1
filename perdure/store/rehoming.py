"""Work whose host is away: whom to tell, and handing it to another host."""

from collections.abc import Callable
from pathlib import PurePath

from sqlalchemy import Connection, delete, exists, select, update

from perdure.errors import NotFoundError, UsageError
from perdure.schemas.chat import Place
from perdure.schemas.control import StepKey
from perdure.schemas.messages import OUTCOME_UNKNOWN, ToolResult
from perdure.schemas.records import SessionRef, Workspace
from perdure.schemas.tasks import Task
from perdure.schemas.text import event
from perdure.store import audit, hosts, inbox, ledger, summons
from perdure.store import sessions as session_rows
from perdure.store.hosts import Host
from perdure.store.sessions import REF_COLUMNS, WAKING
from perdure.store.tables import checkpoints, effects, job_runs, jobs, messages, sessions, turns
from perdure.store.tables import inbox as inbox_table

_s, _t, _i = sessions.c, turns.c, inbox_table.c


def held_up_in_chats(db: Connection, host_names: set[str]) -> list[tuple[SessionRef, str, Place]]:
    """For each session that waits only for one of these hosts, its oldest request and that one's chat."""
    there = _s.host.in_(host_names), _s.parent_id.is_(None)
    open_turns = select(*REF_COLUMNS, _t.message_id, _t.task).join(turns).where(_t.status == "open", *there)
    in_line = select(*REF_COLUMNS, _i.id.label("message_id"), _i.task).join(inbox_table).where(WAKING, *there)
    oldest = {
        row.id: row
        for query in (in_line.order_by(_i.position.desc()), open_turns.where(_t.parked.is_(None)))
        for row in db.execute(query)
        if row.task.place and not row.task.job
    }
    return [(session_rows.ref(row), row.message_id, row.task.place) for row in oldest.values()]


def active_runs(db: Connection, name: str) -> list[tuple[SessionRef, str]]:
    there = _s.host == _named(db, name).name, _s.id.in_(session_rows.ACTIVE), _s.run_id.is_not(None)
    return [
        (session_rows.ref(row), row.run_id)
        for row in db.execute(select(*REF_COLUMNS, _s.run_id).where(*there))
    ]


def move(db: Connection, by: str, name: str, heir_name: str | None) -> tuple[Host, int, list[SessionRef]]:
    """Gives all that was on a host to another. Returns that, the count of sessions, and the active ones."""
    old, heir = _named(db, name), _named(db, heir_name) if heir_name else hosts.least_used(db)
    if not old.is_away:
        raise UsageError(f"{name} is still here: stop its workers, and wait {hosts.AWAY_SECONDS} seconds.")
    if heir.is_away:
        raise UsageError(f"{heir.name} is away too." if heir_name else "No other host is here to take over.")

    def moved(workspace: Workspace) -> Workspace:
        path = PurePath(workspace.path)
        if not path.is_relative_to(old.workspaces.path):  # A folder that the owner chose.
            return workspace.model_copy(update={"host": heir.name})
        there = PurePath(heir.workspaces.path, path.relative_to(old.workspaces.path))
        return heir.workspaces.model_copy(update={"path": str(there)})

    # This locks them too. Snapshots and commands' spools stayed behind.
    db.execute(update(sessions).where(_s.host == name).values(run_id=None))
    db.execute(delete(checkpoints).where(checkpoints.c.session_id.in_(select(_s.id).where(_s.host == name))))
    _give_up_on_effects(db, name)
    active = db.execute(select(*REF_COLUMNS).where(_s.host == name, _s.id.in_(session_rows.ACTIVE))).all()
    news = event("The workspace is now on another machine. Its files are there only if they were copied.")
    rows = db.execute(select(*REF_COLUMNS, _s.workspace, _s.duty).where(_s.host == name)).all()
    for row in rows:
        change = {"host": heir.name, "workspace": moved(row.workspace)}
        db.execute(update(sessions).where(_s.id == row.id).values(change))
        inbox.post(db, session_rows.ref(row), "note", news, Task(id=""))
        session_rows.note_workspace(db, row.owner, moved(row.workspace))
    _move_jobs(db, name, moved)
    hosts.remove(db, name, heir.name)
    audit.record(db, by, "move host", name, heir.name)
    for session in (left := [session_rows.ref(each) for each in active]):
        summons.issue(db, summons.Wake(session.model_copy(update={"host": heir.name})))
    return heir, len(rows), left


def _named(db: Connection, name: str) -> Host:
    if name.isprintable() and (host := hosts.find(db, name)):
        return host
    raise NotFoundError(f"There is no host named {name!r}.")


def _give_up_on_effects(db: Connection, host: str) -> None:
    """Another host would take a staged file that it cannot find for one that has been written."""
    answered = exists().where(*(messages.c[column.name] == column for column in effects.primary_key))
    open_turn = (
        (_t.session_id == effects.c.session_id) & (_t.number == effects.c.turn) & (_t.status == "open")
    )
    begun = select(effects).join(turns, open_turn).join(sessions, _s.id == _t.session_id)
    for row in db.execute(begun.where(_s.host == host, ~answered)).all():
        key = StepKey(session=row.session_id, turn=row.turn, step=row.step, call=row.call)
        if row.intent.kind != "wait" and (state := ledger.call_state(db, key)):
            call = state.reply.calls[key.call - 1]
            result = ToolResult(call_id=call.id, name=call.name, content=OUTCOME_UNKNOWN, failed=True)
            ledger.record_result(db, key, result, None)


def _move_jobs(db: Connection, host: str, moved: Callable[[Workspace], Workspace]) -> None:
    for job_id, job in db.execute(select(jobs.c.id, jobs.c.definition)).all():
        if job.workspace.host == host:
            definition = job.model_copy(update={"workspace": moved(job.workspace)})
            db.execute(update(jobs).where(jobs.c.id == job_id).values(definition=definition))
    due = select(job_runs.c.id, job_runs.c.plan).where(job_runs.c.status == "due")
    for run_id, plan in db.execute(due).all():
        if plan.session and plan.session.workspace.host == host:
            session = plan.session.model_copy(update={"workspace": moved(plan.session.workspace)})
            plan = plan.model_copy(update={"session": session})
            db.execute(update(job_runs).where(job_runs.c.id == run_id).values(plan=plan))
