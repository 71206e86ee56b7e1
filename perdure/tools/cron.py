"""Standing work, as the model makes and manages it."""

import asyncio
import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from sqlalchemy import Connection

from perdure.errors import ToolError
from perdure.sandbox.boundary import Confinement
from perdure.scheduling import defining, managing
from perdure.scheduling.defining import Wishes
from perdure.scheduling.dispatching import Dispatcher
from perdure.schemas.jobs import JobKind, Missed, Overlap
from perdure.schemas.rights import Need
from perdure.schemas.text import clip, fence
from perdure.store import jobs, runs
from perdure.tools.context import ToolContext, refusals_are_results
from perdure.tools.messaging import chat_named, is_own_chat
from perdure.tools.registry import Asking, Effect, tool

_READS = ("list", "runs")
_SHOWN = ("name", "schedule", "tz", "hours", "state", "note", "next", "deliver", "kind", "check", "last_run")


def _needs(asking: Asking, arguments: Mapping[str, Any]) -> tuple[Need, Confinement]:
    subject = (
        f"cronjob {json.dumps({k: v for k, v in arguments.items() if v is not None}, ensure_ascii=False)}"
    )
    asks = {}
    if asking.task.job and arguments["action"] not in ("pause", "remove"):
        asks[f"exactly {hashlib.sha256(subject.encode()).hexdigest()[:16]}"] = (
            "A job asks to set up more work."
        )
    chat = chat_named(arguments["deliver"], asking.settings)
    is_elsewhere = chat is not None and not is_own_chat(chat, asking.task)
    if chat and is_elsewhere:
        asks[f"send to {chat.target}"] = "Its results would go to another chat than the one that asked."
    facts = {"reasons": tuple(asks.values()), "patterns": tuple(asks), "leaves_sandbox": is_elsewhere}
    return Need(tool="cronjob", subject=subject, **facts), asking.usual


@tool(
    lambda arguments: Effect.READ if arguments["action"] in _READS else Effect.IDEMPOTENT,
    needs=_needs,
    changes_files=False,
)
async def cronjob(
    context: ToolContext,
    action: Literal["create", "list", "runs", "run", "update", "pause", "resume", "remove"],
    name: str | None = None,
    schedule: Annotated[
        str | None, Field(description='Cron, "every 2h", "in 30m" or a local ISO time')
    ] = None,
    prompt: Annotated[
        str | None, Field(description="Complete in itself: a run sees none of this chat")
    ] = None,
    kind: Annotated[
        JobKind | None,
        Field(description="A reminder posts the prompt as it is. A heartbeat goes through HEARTBEAT.md here"),
    ] = None,
    tz: Annotated[str | None, Field(description="IANA. Default: the user's")] = None,
    hours: Annotated[str | None, Field(description="Only within, as 09:00-18:00")] = None,
    check: Annotated[str | None, Field(description="A command. No run unless its output has changed")] = None,
    deliver: Annotated[str | None, Field(description="Another chat, as CHANNEL:ID")] = None,
    skills: list[str] | None = None,
    model: str | None = None,
    budget: str | None = None,
    overlap: Overlap | None = None,
    missed: Missed | None = None,
) -> str:
    """Schedule work for later, or to repeat. Results come to this chat. Tell the user the next times."""
    given = {field: value for field, value in locals().items() if value and field in Wishes.model_fields}
    with refusals_are_results():
        return await _act(context, action, name or "", Wishes(**given))


async def _act(context: ToolContext, action: str, name: str, wishes: Wishes) -> str:
    store, owner, by = context.store, context.session.ref.owner, context.session.requester
    if action == "list":
        return "\n".join(map(_shown, await store.read(managing.summaries, owner))) or "There are no jobs."
    if action in ("create", "update"):
        _require_allowed(context, wishes)
        saved = await (_create if action == "create" else _update)(context, name, wishes)
        warnings = (
            managing.warnings(context.library.home, saved.definition)
            if context.session.role == "admin"
            else []
        )
        return "\n".join([_shown(managing.summary(saved)), *warnings])
    if action == "runs":
        job = (await store.read(jobs.named, owner, name)).definition
        is_for_us = (
            not job.deliver or job.requester == by
        )  # In a group, one may have results sent in private.
        lines = [
            f"{run.due_at.isoformat()} {run.status} {clip(run.result or '', 1500) * is_for_us}"
            for run in await store.read(runs.listing, job.id, 10)
        ]
        return fence("\n".join(lines)) if lines else "It has not run yet."
    if action == "run":
        job = (await store.write(managing.in_hand, owner, name, by)).definition
        run = await Dispatcher(context.hosts, context.library, context.live).trigger(
            job, "manual", context.call_id
        )
        return f"Its run is {run.status}, and its result will be delivered as usual."
    changed = await store.write(managing.CHANGES[action], owner, name, by)
    return "Removed." if action == "remove" else _shown(managing.summary(changed))


def _require_allowed(context: ToolContext, wishes: Wishes) -> None:
    if (wishes.schedule or "").strip().lower() == "webhook":
        raise ToolError("A webhook has a secret, so such a job is made with `perdure cron add`.")
    if (
        wishes.model
        and context.session.role != "admin"
        and wishes.model not in context.settings.models_on_offer
    ):
        raise ToolError(f"The models are {', '.join(context.settings.models_on_offer)}.")


async def _create(context: ToolContext, name: str, wishes: Wishes) -> jobs.Stored:
    session, task, settings = context.session, context.task, context.settings
    if earlier := await context.store.read(jobs.find, job_id := context.call_id):
        return earlier
    zone = task.zone or defining.usual_zone(settings)
    job = await asyncio.to_thread(
        defining.new_job,
        *(
            name or f"job-{job_id[:6]}",
            wishes,
            zone,
            await context.library.fresh(session.ref.owner),
            settings,
            context.masker,
        ),
        id=job_id,
        owner=session.ref.owner,
        requester=session.requester,
        workspace=session.workspace,
        blocked_tools=tuple(sorted(session.policy.blocked_tools.union(task.blocked_tools))),
        origin=task.place,
        session=None if task.place or task.job else session.ref.name,
    )

    def add(db: Connection) -> jobs.Stored:
        jobs.add(db, job, settings.cron.max_jobs)
        return jobs.named(db, job.owner, job.name)

    return await context.store.write(add)


async def _update(context: ToolContext, name: str, wishes: Wishes) -> jobs.Stored:
    shelf = await context.library.fresh(context.session.ref.owner)

    def edit(db: Connection) -> jobs.Stored:
        owner, by = context.session.ref.owner, context.session.requester
        before = managing.in_hand(db, owner, name, by, admins_too=False)
        job = defining.changed(before.definition, wishes, shelf, context.settings, context.masker)
        # Or a task could put its own words into a job that has more rights than it has.
        blocked = context.session.policy.blocked_tools.union(context.task.blocked_tools, job.blocked_tools)
        narrowed = {"blocked_tools": tuple(sorted(blocked))}
        has_more = (
            job.hosts
            or (job.deliver and not wishes.deliver)
            or job.workspace.path != context.session.workspace.path
        )
        if has_more and (wishes.prompt or wishes.check):
            raise ToolError(
                "That job has another workspace, target or hosts than this session: "
                "the user can change it with `perdure cron edit`, or you can make a new one."
            )
        if before.definition.budget and job.budget != before.definition.budget:
            raise ToolError("Only the user can change a job's budget, with `perdure cron edit`.")
        jobs.replace(db, by, before, job.model_copy(update=narrowed))
        return jobs.named(db, owner, name)

    return await context.store.write(edit)


def _shown(summary: Mapping[str, Any]) -> str:
    facts = {name: summary[name] for name in _SHOWN if summary.get(name)}
    return json.dumps(facts | {"prompt": clip(summary["prompt"], 300)}, ensure_ascii=False)
