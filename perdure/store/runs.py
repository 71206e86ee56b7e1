"""A job's runs, from falling due to ending. Every slot gets one record, and the first to write it wins."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import Connection, Row, delete, exists, func, insert, or_, select, update

from perdure import timing
from perdure.schemas.chat import Place
from perdure.schemas.jobs import SILENT, Job, Plan, Run, RunStatus
from perdure.schemas.messages import UserMessage
from perdure.schemas.records import Outcome, Submission
from perdure.schemas.tasks import JobOrders, Task
from perdure.schemas.text import clip, event
from perdure.store import documents, hosts, inbox, job_news, jobs, skill_uses, users
from perdure.store import sessions as session_rows
from perdure.store import turns as turn_rows
from perdure.store.tables import job_runs, sessions, turns
from perdure.store.tables import jobs as job_table

Trigger = Literal["schedule", "manual", "webhook"]

MAX_WAITING = 100
KEPT_SECONDS = 90 * 86_400
_SKIPS_WORTH_TELLING = 3
_PREVIOUS_CHARACTERS = 6000
_NO_RUN_TOOLS = ("clarify",)
"""An answer would go to the chat's own session."""

_c, _j = job_runs.c, job_table.c
_other = job_runs.alias("other").c
_IS_HELD_BACK = exists().where(
    _other.job_id == _c.job_id,
    or_(
        _other.status == "running",
        (_other.status == "due") & (_other.position < _c.position) & (_c.trigger != "manual"),
    ),
)
_NEXT_DUE = (
    select(_c.id, _c.job_id, _c.plan, _c.trigger, _c.due_at, _c.late)
    .where(jobs.MAY_BEGIN, _c.may_overlap | ~_IS_HELD_BACK)
    .order_by(_c.position)
    .limit(1)
)
_PARKED = select(func.count()).where(
    _c.status == "running",
    exists().where(turns.c.session_id == _c.session_id, turns.c.status == "open", turns.c.parked.is_not(None))
    | exists().where(sessions.c.id == _c.session_id, sessions.c.host.in_(hosts.AWAY)),
)


def of_key(db: Connection, job_id: str, trigger: Trigger, key: str) -> Run | None:
    return next(iter(listing(db, job_id, 1, _c.trigger == trigger, _c.key == key)), None)


def listing(db: Connection, job_id: str, limit: int, *which: Any) -> list[Run]:
    """The latest first."""
    query = select(job_runs, sessions.c.name.label("session")).outerjoin(sessions)
    rows = db.execute(query.where(_c.job_id == job_id, *which).order_by(_c.position.desc()).limit(limit))
    return [Run(**row._asdict()) for row in rows]


def latest(db: Connection, owner: str) -> dict[str, RunStatus]:
    """By job."""
    last = select(_c.status).where(_c.job_id == _j.id).order_by(_c.position.desc()).limit(1)
    return dict(db.execute(select(_j.id, last.scalar_subquery()).where(_j.owner == owner)).tuples().all())


def count(db: Connection, job_id: str, *statuses: RunStatus) -> int:
    return db.execute(select(func.count()).where(_c.job_id == job_id, _c.status.in_(statuses))).scalar_one()


def record_missed(db: Connection, job: Job, slots: Sequence[int], more: int) -> None:
    """`more` came before those, and are too many for a record each."""
    rows = [_row(job, "schedule", str(slot), slot, "missed", "Perdure was not running.") for slot in slots]
    if more:
        rows[0]["result"] = f"Perdure was not running, for this slot or the {more:,} before it."
    if rows:
        db.execute(insert(job_runs), rows)


def fall_due(
    db: Connection, job: Job, trigger: Trigger, key: str, due_at: float, plan: Plan, *, is_late: bool = False
) -> None:
    """The caller holds the job's lock."""
    ahead = count(db, job.id, "due", "running")
    # Slots are all alike, so one in line stands for any number. Each request has its own body.
    room = {"skip": 1, "queue": 2 if trigger == "schedule" else MAX_WAITING + 1, "allow": MAX_WAITING}
    if ahead >= room[job.overlap]:
        db.execute(
            insert(job_runs), _row(job, trigger, key, due_at, "skipped", "An earlier run was not over.")
        )
        _tell_if_stuck(db, job)
        return
    row = _row(job, trigger, key, due_at, "due", None)
    db.execute(insert(job_runs), row | {"plan": plan, "late": is_late})
    if trigger == "schedule" and (why := _too_late(job, due_at, plan)):
        _miss(db, job, row["id"], why)
    elif plan.verdict:
        _end(db, row["id"], plan.verdict, plan.why)
    elif job.kind == "reminder":
        _end(db, row["id"], "done", job.prompt)
    else:
        release(db)


def _row(
    job: Job, trigger: Trigger, key: str, due_at: float, status: RunStatus, why: str | None
) -> dict[str, Any]:
    slot = {"id": secrets.token_hex(12), "job_id": job.id, "trigger": trigger, "key": key, "due_at": due_at}
    return slot | {"status": status, "result": why, "late": False, "may_overlap": job.overlap == "allow"}


def _too_late(job: Job, due_at: float, plan: Plan) -> str | None:
    if time.time() - due_at <= plan.late_seconds:
        return None
    if job.missed == "skip":
        return "It could not begin in time."
    return (
        "It could not begin within its hours."
        if timing.outside_hours_for(job.timing, int(time.time()))
        else None
    )


def _miss(db: Connection, job: Job, run_id: str, why: str) -> None:
    _end(db, run_id, "missed", why)
    if job.timing.kind == "once":
        job_news.tell_owner(db, job, f"missed-{run_id}", "missed")


def _tell_if_stuck(db: Connection, job: Job) -> None:
    unfinished = select(_c.id, _c.position).where(_c.job_id == job.id, _c.status.in_(["due", "running"]))
    first = db.execute(unfinished.order_by(_c.position).limit(1)).one()
    since = _c.job_id == job.id, _c.status == "skipped", _c.trigger != "manual", _c.position > first.position
    skips = db.execute(select(func.count()).where(*since)).scalar_one()
    if skips == (_SKIPS_WORTH_TELLING if job.timing.kind != "once" else 1):
        job_news.tell_owner(db, job, f"stuck-{first.id}", "stuck")


def release(db: Connection) -> None:
    """Begins the runs that are due, while there is room. One that waits for something takes none."""
    while due := db.execute(_NEXT_DUE).first():
        running = db.execute(select(func.count()).where(_c.status == "running")).scalar_one()
        if running - db.execute(_PARKED).scalar_one() >= due.plan.at_once:
            return
        now = time.time()
        is_late = due.late or (due.trigger == "schedule" and now - due.due_at > due.plan.late_seconds)
        begun = {"status": "running", "started_at": now, "late": is_late, "plan": None}
        if db.execute(update(job_runs).where(_c.id == due.id, _c.status == "due").values(begun)).rowcount:
            _begin(db, due)


def _begin(db: Connection, due: Row[*tuple[Any, ...]]) -> None:
    job, previous = db.execute(select(_j.definition, _j.last_result).where(_j.id == due.job_id)).one()
    if due.trigger == "schedule" and (why := _too_late(job, due.due_at, due.plan)):
        _miss(db, job, due.id, why)
        return
    if (user := users.get(db, job.requester)).disabled:
        _end(db, due.id, "failed", "The user whose rights it runs with is disabled.")
        return
    is_alone = job.kind != "heartbeat"
    existing = session_rows.find(db, job.owner, due.plan.session.name)
    if existing and (turn_rows.open_turn(db, existing.id) or inbox.count(db, existing.id, "join", "queue")):
        _end(db, due.id, "skipped", "The session was busy.")
        return
    chat = job.target if isinstance(job.target, Place) else None
    task = Task(
        id=due.id,
        requester=None if job.requester == job.owner else job.requester,
        place=(job.origin and job.origin.as_a_whole()) or chat,
        blocked_tools=(*job.blocked_tools, *_NO_RUN_TOOLS * is_alone),
        hosts=job.hosts if user.role == "admin" else (),
        zone=job.timing.zone,
        job=JobOrders(check=job.check, budget=job.budget, chat=chat and chat.target),
    )
    events = [event(f"This is the job {job.name!r}, due at {timing.local(due.due_at, job.timing.zone)}.")]
    if previous and is_alone:
        events.append(event("The last run that had something to say said this.", previous))
    sent = f"{timing.local(time.time(), job.timing.zone)} {job.timing.zone}"
    submission = Submission(
        task=task,
        owner=job.owner,
        session=due.plan.session,
        message=UserMessage(content=job.prompt, events=(*events, *due.plan.events), sent=sent),
        model=job.model,
        when_busy="queue",
        idempotency_key=None,
        fingerprint="",
    )
    session = inbox.accept(db, submission).session
    for skill in documents.with_ids(db, due.plan.skills) if due.plan.skills else ():
        skill_uses.record(db, skill, due.id)
    db.execute(update(job_runs).where(_c.id == due.id).values(session_id=session.id))


def has_changed(db: Connection, run_id: str, digest: str) -> bool:
    """Whether the check's output is news. An empty digest stands for no output."""
    db.execute(update(job_runs).where(_c.id == run_id).values(check_digest=digest))
    return digest not in ("", db.scalar(select(_j.check_digest).join(job_runs).where(_c.id == run_id)))


def is_silent(answer: str) -> bool:
    """Models put it in backticks or bold, and add a full stop. With more words, those are worth reading."""
    return answer.strip(" \n*`_.。").upper() in (SILENT, "SILENT", "")


def conclude(db: Connection, run_id: str, outcome: Outcome) -> None:
    if db.scalar(select(_c.status).where(_c.id == run_id)) != "running":
        _follow_up(db, run_id, outcome)
    elif outcome.status == "answered":
        _end(db, run_id, *(("quiet", None) if is_silent(outcome.text) else ("done", outcome.text)))
    else:
        _end(db, run_id, "stopped" if outcome.status == "stopped" else "failed", outcome.text)
    release(db)


def _follow_up(db: Connection, run_id: str, outcome: Outcome) -> None:
    """A run does not wait for a background command, which may be a server. Its exit can still be the news."""
    stored = jobs.locked(db, db.scalar(select(_c.job_id).where(_c.id == run_id)) or "")
    if not stored or outcome.status == "stopped" or is_silent(outcome.text):
        return
    status, again = "done" if outcome.status == "answered" else "failed", f"{run_id}.{secrets.token_hex(4)}"
    db.execute(
        update(job_runs)
        .where(_c.id == run_id)
        .values(status=status, result=outcome.text, ended_at=time.time())
    )
    if status == "failed":
        job_news.count_failure(db, stored, again, "failed", outcome.text)
    else:
        kept = clip(outcome.text, _PREVIOUS_CHARACTERS)
        db.execute(update(job_table).where(_j.id == stored.definition.id).values(last_result=kept))
        job_news.deliver(db, stored.definition, again, outcome.text, None)


def conclude_in(db: Connection, session_id: str, outcome: Outcome) -> None:
    """For a run that is cut off with no turn to close."""
    for run_id in db.scalars(select(_c.id).where(_c.session_id == session_id, _c.status == "running")).all():
        conclude(db, run_id, outcome)


def _end(db: Connection, run_id: str, status: RunStatus, result: str | None) -> None:
    this = _c.id == run_id, _c.status.in_(["due", "running"])
    stored = jobs.locked(db, db.scalar(select(_c.job_id).where(*this)) or "")
    if not (stored and (run := db.execute(select(job_runs).where(*this)).first())):
        return
    job, now = stored.definition, time.time()
    if status == "quiet" and run.check_digest is not None and not has_changed(db, run_id, run.check_digest):
        status = "unchanged"
    is_late = run.late or bool(
        run.plan and run.trigger == "schedule" and now - run.due_at > run.plan.late_seconds
    )
    ending = {"status": status, "result": result, "ended_at": now, "plan": None, "late": is_late}
    db.execute(update(job_runs).where(_c.id == run_id).values(ending))
    if status == "failed":
        job_news.count_failure(db, stored, run_id, "failed", result or "")
    elif status in ("done", "quiet", "unchanged"):
        kept: dict[str, object] = {"check_digest": run.check_digest}
        if result:
            kept["last_result"] = clip(result, _PREVIOUS_CHARACTERS)
        if not (result and job_news.deliver(db, job, run_id, result, run.due_at if is_late else None)):
            kept["failures"] = 0  # Otherwise its delivery decides.
        db.execute(update(job_table).where(_j.id == job.id).values(kept))


def sessions_at_work(db: Connection, job_id: str) -> list[str]:
    return list(
        filter(None, db.scalars(select(_c.session_id).where(_c.job_id == job_id, _c.status == "running")))
    )


def drop_waiting(db: Connection, job_id: str, why: str) -> None:
    """A webhook's requests have been accepted, so they wait for the job to be resumed."""
    waiting = update(job_runs).where(_c.job_id == job_id, _c.status == "due", _c.trigger != "webhook")
    db.execute(waiting.values(status="skipped", result=why, plan=None))


def sessions_to_forget(db: Connection, keep: int) -> list[str]:
    """Each job's older ones, and those of jobs that have been removed."""
    rank = func.row_number().over(partition_by=_c.job_id, order_by=_c.position.desc()).label("rank")
    ranked = select(_c.session_id, rank).where(_c.session_id.is_not(None)).subquery()
    s, kept = sessions.c, select(ranked.c.session_id).where(ranked.c.rank <= keep)
    old = s.channel == "cron", s.id.not_in(kept), s.id.not_in(session_rows.ACTIVE)
    return list(db.scalars(select(s.id).where(*old)))


def purge(db: Connection) -> None:
    oldest = time.time() - KEPT_SECONDS
    db.execute(delete(job_runs).where(_c.due_at < oldest, _c.status.not_in(["due", "running"])))
    db.execute(delete(job_table).where(_j.state == "done", _j.changed_at < oldest))
