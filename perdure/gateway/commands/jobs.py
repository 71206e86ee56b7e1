"""The command for scheduled jobs."""

import secrets
from collections.abc import Mapping
from typing import Any

from perdure import timing
from perdure.errors import ForbiddenError
from perdure.gateway import phrases
from perdure.gateway.commands.base import Answer, Call, command
from perdure.scheduling import managing
from perdure.scheduling.dispatching import Dispatcher
from perdure.store import jobs, runs


@command(
    "cron [runs|run|pause|resume|remove NAME]",
    "(?u:( list| (runs?|pause|resume|remove) .+)?)",
    "Scheduled jobs",
    "定时任务",
)
async def _cron(call: Call) -> Answer:
    inbox, owner, by = call.inbox, call.incoming.owner, call.incoming.sender
    action, name = (call.words or ["list"])[0].lower(), " ".join(call.words[1:])
    if action == "list":
        found = await inbox.store.read(managing.summaries, owner)
        return Answer("\n".join(_job_line(call, job) for job in found) or call.say(phrases.NO_JOBS))
    if action == "runs":
        job = (await inbox.store.read(jobs.named, owner, name)).definition
        lines = [
            f"{timing.local(run.due_at.timestamp(), job.timing.zone)}  {run.status}  {run.delivery or ''}"
            for run in await inbox.store.read(runs.listing, job.id, 10)
        ]
        return Answer("\n".join(lines), is_verbatim=True) if lines else Answer(call.say(phrases.NO_RUNS))
    if (
        action in ("run", "resume")
        and "cronjob" in inbox.settings.last_valid.roles.of(call.role).blocked_tools
    ):
        raise ForbiddenError(call.say(phrases.NOT_FOR_YOUR_ROLE))
    if action == "run":
        job = (await inbox.store.write(managing.in_hand, owner, name, by)).definition
        key = call.incoming.idempotency_key or secrets.token_hex(8)
        run = await Dispatcher(inbox.hosts, inbox.library, inbox.settings).trigger(job, "manual", key)
        return Answer(
            call.say(phrases.RUN_SKIPPED if run.status == "skipped" else phrases.RUN_BEGUN, why=run.result)
        )
    changed = await call.write_once(managing.CHANGES[action], owner, name, by)
    return Answer(
        call.say(phrases.JOB_REMOVED, job=name)
        if action == "remove"
        else _job_line(call, managing.summary(changed))
    )


def _job_line(call: Call, job: Mapping[str, Any]) -> str:
    state = call.say(phrases.JOB_STATES[job["state"]], next="".join(job["next"][:1]) or "-")
    return " · ".join(filter(None, [job["name"], f"{job['schedule']} ({job['tz']})", state, job["note"]]))
