"""Sees that every job has its schedule, and that no slot is lost if Temporal did not fire it."""

import asyncio
import logging
import time
from typing import NoReturn

from temporalio.service import RPCError

from perdure.errors import UnavailableError
from perdure.gateway.inbox import Inbox
from perdure.scheduling.dispatching import Dispatcher
from perdure.schemas.jobs import Job
from perdure.store import jobs, run_watch, runs, sessions
from perdure.temporal.connection import TemporalConnection
from perdure.temporal.schedules import Schedules

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1
_OVERDUE_SECONDS = 45
_AUDIT_SECONDS = 10
_FIRST_TIDY_SECONDS = 60
_TIDY_SECONDS = 3600
_AT_A_TIME = 50


class Timekeeper:
    def __init__(self, inbox: Inbox, temporal: TemporalConnection) -> None:
        self.dispatcher = Dispatcher(inbox.hosts, inbox.library, inbox.settings)
        self.has_active_jobs = False
        self._schedules = Schedules(temporal, inbox.store)
        self._inbox = inbox
        self._store = inbox.store
        self._started = time.time()
        self._next_audit = 0.0

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._look()
            except (UnavailableError, RPCError) as error:
                logger.warning("Jobs cannot be looked after now: %s", error)
            except Exception:  # Jobs are no reason to stop the service.
                logger.exception("Jobs could not be looked after")
            await asyncio.sleep(_LOOK_SECONDS)

    async def _look(self) -> None:
        # What fell due before this process began is not worth waiting for.
        overdue = max(self._started, time.time() - _OVERDUE_SECONDS)
        backlog = await self._store.read(jobs.backlog, overdue, _AT_A_TIME)
        self.has_active_jobs = backlog.any_is_active
        for job_id in backlog.needing_attention:
            try:
                await self._attend(job_id)
            except RPCError as error:  # Perhaps of this job alone, which must not hold up the others.
                logger.warning("The schedule of the job %s cannot be set: %s", job_id, error.message)
                if not await self._schedules.is_reachable():
                    raise
                await self.dispatcher.dispatch(job_id, overdue)
            except UnavailableError:
                raise
            except Exception:
                logger.exception("The job %s could not be looked after", job_id)
        for change in await self._store.read(run_watch.changes) if backlog.any_exists else ():
            await self._store.write(run_watch.apply, change)
        if backlog.has_due_runs:  # A run that has parked gives up its place without ending.
            await self._store.write(runs.release)
        if time.monotonic() >= self._next_audit:
            began = time.monotonic()
            await self._schedules.audit()
            pause = _AUDIT_SECONDS if backlog.any_exists else _TIDY_SECONDS
            self._next_audit = time.monotonic() + max(pause, min(20 * (time.monotonic() - began), 300))
        elif backlog.needing_attention:
            self._next_audit = min(self._next_audit, time.monotonic() + _AUDIT_SECONDS)

    async def _attend(self, job_id: str) -> None:
        """Temporal is asked first, since the job may have been paused there."""
        job = await self._schedules.sync(job_id)
        if job and job.next_at and job.next_at <= time.time():
            await self.dispatcher.dispatch(job_id, time.time())

    async def settle(self, job: Job, *, is_removed: bool = False) -> None:
        """So that a command returns with Temporal up to date. If it is away, the next look sees to it."""
        self.has_active_jobs = True
        self._next_audit = min(self._next_audit, time.monotonic() + _AUDIT_SECONDS)
        try:
            await (self._schedules.delete(self._schedules.id_of(job)) if is_removed else self._attend(job.id))
        except RPCError as error:
            logger.warning("The schedule of the job %s is not up to date: %s", job.id, error.message)

    async def catch_up(self) -> None:
        """With what has been done in Temporal's UI."""
        try:
            await self._schedules.audit()
        except RPCError as error:
            logger.warning("Temporal's schedules cannot be listed: %s", error.message)

    async def keep_tidy(self) -> NoReturn:
        await asyncio.sleep(_FIRST_TIDY_SECONDS)
        while True:
            try:
                await self.tidy()
            except UnavailableError as error:
                logger.warning("%s", error)
            await asyncio.sleep(_TIDY_SECONDS)

    async def tidy(self) -> None:
        keep = self._inbox.settings.last_valid.cron.keep_sessions
        for session_id in await self._store.read(runs.sessions_to_forget, keep):
            try:
                if session := await self._store.read(sessions.standing, session_id):
                    await self._inbox.delete_session(session)
            except Exception:
                logger.exception("The session %s of an old run could not be deleted", session_id)
        await self._store.write(runs.purge)
