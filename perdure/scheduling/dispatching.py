"""Turns a job's slots, and requests to run it, into records and runs."""

import asyncio
import secrets
import time
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from perdure import prompt, timing
from perdure.errors import NotFoundError, PerdureError, UnavailableError
from perdure.hosts.chores import make_workspace
from perdure.hosts.directory import HostAwayError, Hosts
from perdure.library import briefing
from perdure.library.shelf import Library, Shelf
from perdure.safety import context_files
from perdure.scheduling import materials
from perdure.schemas.jobs import SILENT, Job, Plan, Run
from perdure.schemas.records import NewSession
from perdure.schemas.text import event
from perdure.settings.live import LiveSettings
from perdure.store import chats, jobs, runs, sessions

_MISSED_RECORDS = 1000


@dataclass
class Dispatcher:
    hosts: Hosts
    library: Library
    settings: LiveSettings

    def __post_init__(self) -> None:
        self.store = self.library.store

    async def dispatch(self, job_id: str, until: float) -> None:
        """Deals with every slot up to then. However many workers do this at once, one does it."""
        seen = await self.store.read(jobs.find, job_id)
        if not (seen and seen.state == "active" and seen.next_at and seen.next_at <= until):
            return
        job = seen.definition
        slots, more = await asyncio.to_thread(_slots_between, job, int(seen.next_at), until)
        plan, last = await self._plan(job, slots[-1]), slots[-1]

        def record(db: Connection) -> None:
            now = jobs.locked(db, job_id)
            if not now or (now.state, now.next_at, now.definition) != ("active", seen.next_at, job):
                return
            jobs.advance(db, job_id, timing.next_after(job.timing, last))
            runs.record_missed(db, job, slots[:-1], more)
            runs.fall_due(db, job, "schedule", str(last), last, plan, is_late=len(slots) > 1)

        await self.store.write(record)

    async def trigger(self, job: Job, trigger: runs.Trigger, key: str, news: str | None = None) -> Run:
        """A run outside the schedule. The same key again gives the same run."""
        plan = await self._plan(job, now := time.time())
        plan = plan.model_copy(update={"events": (*plan.events, *filter(None, [news]))})

        def record(db: Connection) -> Run:
            if not jobs.locked(db, job.id):
                raise NotFoundError("The job has been removed.")
            if not runs.of_key(db, job.id, trigger, key):
                runs.fall_due(db, job, trigger, key, now, plan)
            run = runs.of_key(db, job.id, trigger, key)
            assert run is not None
            return run

        return await self.store.write(record)

    async def _plan(self, job: Job, due_at: float) -> Plan:
        limits = self.settings.last_valid.cron
        plan = Plan(at_once=limits.at_once, late_seconds=limits.late_seconds)
        if job.kind == "reminder":
            return plan
        shelf = await self.library.fresh(job.owner)
        try:
            if job.kind == "heartbeat":
                return plan.model_copy(update=await self._heartbeat(job, shelf))
            skills, home = materials.skills(shelf, job.skills), await self.hosts.home_of(job.workspace)
            told = [
                prompt.FOR_A_JOB,
                *(f"Follow this. {briefing.instructions(each, home)}" for each in skills),
            ]
            when = datetime.fromtimestamp(due_at, ZoneInfo(job.timing.zone))
            name = f"cron-{job.name}-{when:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
            session = await self._session(job, shelf, name, "cron", told)
            return plan.model_copy(
                update={"session": session, "skills": tuple(each.document.id for each in skills)}
            )
        except HostAwayError as error:  # A heartbeat's. Any other run waits for its host.
            return plan.model_copy(update={"verdict": "skipped", "why": str(error)})
        except UnavailableError:
            raise
        except (PerdureError, OSError) as error:
            why = f"{error.strerror}: {error.filename}." if isinstance(error, OSError) else str(error)
            return plan.model_copy(update={"verdict": "failed", "why": why})

    async def _heartbeat(self, job: Job, shelf: Shelf) -> dict[str, object]:
        if not (items := await materials.checklist(self.hosts, job.workspace)):
            return {"verdict": "skipped", "why": f"There is nothing on the checklist, {materials.CHECKLIST}."}
        if job.origin:
            name = (await self.store.read(chats.of, job.origin)).session_name
            details = job.origin.channel, [prompt.for_chat(job.origin)]
        else:
            found = await self.store.read(sessions.get, job.owner, job.session or "")
            name, details = found.name, (found.channel, [])
        headline = f"The checklist, {materials.CHECKLIST}. If nothing needs attention, answer only {SILENT}"
        items = self.settings.masker_for(job.owner).mask(items)
        session = await self._session(job, shelf, name, *details)
        return {"session": session, "events": (f"{event(headline)}\n{items}",)}

    async def _session(
        self, job: Job, shelf: Shelf, name: str, channel: str, instructions: list[str]
    ) -> NewSession:
        if folder := self.hosts.folder_of(job.workspace):
            make_workspace(self.hosts.home, job.workspace)
            folder.stat()  # A run in a folder that has gone would only report nonsense.
        files = await asyncio.to_thread(context_files.load, self.library.home.path, folder)
        known = briefing.for_prompt(shelf, self.settings.last_valid, self.hosts.search_path(job.workspace))
        text = prompt.with_briefing(prompt.system_prompt(job.workspace.path, files, instructions), known)
        masked = self.settings.masker_for(job.owner).mask(text)
        return NewSession(name=name, channel=channel, workspace=job.workspace, prompt=masked)


def _slots_between(job: Job, first: int, until: float) -> tuple[list[int], int]:
    """The latest of them, and how many more there are."""
    later = takewhile(lambda slot: slot <= until, timing.slots(job.timing, first))
    latest = deque([(0, first)], _MISSED_RECORDS + 1)
    latest.extend(enumerate(later, 1))
    return [slot for _, slot in latest], latest[0][0]
