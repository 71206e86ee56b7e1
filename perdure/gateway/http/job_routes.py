"""The routes behind `perdure cron`."""

import hashlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from perdure import timing
from perdure.environments.shell import UMASK
from perdure.errors import ForbiddenError, UsageError
from perdure.gateway import submissions
from perdure.gateway.http.wire import CALLER, USER, json_response, parse_body, parse_query, require_owner
from perdure.gateway.inbox import Inbox
from perdure.gateway.timekeeper import Timekeeper
from perdure.models.targets import lineup
from perdure.scheduling import defining, managing
from perdure.scheduling.defining import Wishes
from perdure.schemas.base import Text
from perdure.schemas.jobs import Job
from perdure.schemas.records import Workspace
from perdure.settings.options import Settings
from perdure.store import jobs, runs
from perdure.store.sessions import OWNER


class _NewJob(Wishes):
    name: Text
    session: Text | None = None
    # The rest come from the owner's shell.
    usual_tz: str | None = None
    settings: dict[str, str] | None = None
    workspace: Path | None = None
    shell: dict[str, str] | None = None
    umask: int = Field(UMASK, ge=0, le=0o777)


class _RunsQuery(BaseModel):
    limit: int = Field(20, ge=1, le=1_000_000)


@dataclass
class JobRoutes:
    inbox: Inbox
    timekeeper: Timekeeper

    def routes(self) -> list[web.RouteDef]:
        one = "/api/jobs/{name:[^/]+}"
        return [
            web.get("/api/jobs", self.listing),
            web.post("/api/jobs", self.add),
            web.patch(one, self.edit),
            web.delete(one, self.change),
            web.post(f"{one}/{{action:pause|resume}}", self.change),
            web.get(f"{one}/runs", self.runs),
            web.post(f"{one}/runs", self.run),
        ]

    async def listing(self, request: web.Request) -> web.Response:
        await self.timekeeper.catch_up()
        return json_response(await self.inbox.store.read(managing.summaries, request[CALLER]))

    async def add(self, request: web.Request) -> web.Response:
        body, user, inbox = await parse_body(request, _NewJob), request[CALLER], self.inbox
        settings = self._settings_for(request, body)
        if body.workspace or body.shell or body.settings:
            require_owner(request)
        # A command that sends this again, having lost the answer, gets the same job.
        key = request.headers.get("Idempotency-Key") or secrets.token_hex(8)
        job_id = hashlib.sha256(f"{user} {key} {body.name}".encode(errors="replace")).hexdigest()[:16]
        if not await inbox.store.read(jobs.find, job_id):
            session = await inbox.session(user, body.session) if body.session else None
            zone = body.usual_tz and timing.check_zone(body.usual_tz)
            zone = defining.usual_zone(settings, None, zone)
            job = defining.new_job(
                *(
                    body.name,
                    body,
                    zone,
                    await inbox.library.fresh(user),
                    settings,
                    inbox.settings.masker_for(user),
                ),
                id=job_id,
                owner=user,
                requester=user,
                workspace=session.workspace if session else await self._workspace(user, body, settings),
                session=session and session.ref.name,
            )
            if job.kind != "reminder":
                lineup(settings, job.model)
            await inbox.store.write(jobs.add, job, None if user == OWNER else settings.cron.max_jobs)
        has_other_model = (
            body.kind != "reminder" and body.settings and not inbox.settings.is_own(body.settings)
        )
        warnings = [f"It will run with the service's model, {settings.model}, and not this shell's."] * bool(
            has_other_model
        )
        return await self._saved(await inbox.store.read(jobs.named, user, body.name), *warnings)

    async def _workspace(self, user: str, body: _NewJob, settings: Settings) -> Workspace:
        if body.workspace and not (body.workspace.is_absolute() and body.workspace.is_dir()):
            raise UsageError(f"The workspace {body.workspace} is not a folder.")
        submissions.check_workspace(body.workspace, self.inbox.home, settings)
        return await self.inbox.hosts.workspace_for(
            user, body.workspace, body.shell or os.environ, body.umask
        )

    async def edit(self, request: web.Request) -> web.Response:
        wishes, user, inbox = await parse_body(request, Wishes), request[CALLER], self.inbox
        settings, masker = self._settings_for(request, wishes), inbox.settings.masker_for(user)
        shelf = await inbox.library.fresh(user)

        def edit(db: Connection) -> jobs.Stored:
            before = managing.in_hand(db, user, request.match_info["name"], user)
            has_more = before.definition.deliver and wishes.deliver is None
            if request[USER].role != "admin" and has_more and (wishes.prompt or wishes.check):
                raise ForbiddenError("An admin gave that job its target: take that away, or make a new job.")
            jobs.replace(
                db, user, before, defining.changed(before.definition, wishes, shelf, settings, masker)
            )
            return jobs.named(db, user, before.definition.name)

        return await self._saved(await inbox.store.write(edit))

    async def change(self, request: web.Request) -> web.Response:
        action, user = request.match_info.get("action", "remove"), request[CALLER]
        if action == "resume":
            self._settings_for(request, Wishes())
        if action != "remove":  # First, so that it is done to the state that the user sees.
            await self.timekeeper.settle(await self._job(request))
        job = await self.inbox.store.write(managing.CHANGES[action], user, request.match_info["name"], user)
        await self.timekeeper.settle(job.definition, is_removed=action == "remove")
        return json_response(managing.summary(job))

    async def runs(self, request: web.Request) -> web.Response:
        job, limit = await self._job(request), parse_query(request, _RunsQuery).limit
        found = await self.inbox.store.read(runs.listing, job.id, limit)
        local = [{"due_at": timing.local(run.due_at.timestamp(), job.timing.zone)} for run in found]
        return json_response([run.model_dump() | due for run, due in zip(found, local, strict=True)])

    async def run(self, request: web.Request) -> web.Response:
        self._settings_for(request, Wishes())
        key = submissions.check_name(
            "key for idempotency", request.headers.get("Idempotency-Key") or secrets.token_hex(8)
        )
        return json_response(
            await self.timekeeper.dispatcher.trigger(await self._job(request), "manual", key)
        )

    async def _job(self, request: web.Request) -> Job:
        return (
            await self.inbox.store.read(jobs.named, request[CALLER], request.match_info["name"])
        ).definition

    def _settings_for(self, request: web.Request, wishes: Wishes) -> Settings:
        """The service's own, since those are what a run will have."""
        settings, role = self.inbox.settings.current(), request[USER].role
        if "cronjob" in settings.roles.of(role).blocked_tools:
            raise ForbiddenError("Your role may not schedule work.")
        if role != "admin" and (wishes.deliver or wishes.allow):
            raise ForbiddenError("Only an admin may give a job a target or hosts.")
        if role != "admin" and wishes.model and wishes.model not in settings.models_on_offer:
            raise ForbiddenError(f"You can choose from: {', '.join(settings.models_on_offer)}.")
        return settings

    async def _saved(self, stored: jobs.Stored, *warnings: str) -> web.Response:
        job = stored.definition
        await self.timekeeper.settle(job)
        more: dict[str, Any] = {"warnings": [*warnings, *managing.warnings(self.inbox.home, job)]}
        if job.timing.kind == "webhook":
            public = str(self.inbox.settings.last_valid.public_url or "").rstrip("/")
            more["webhook"] = {"url": f"{public}/hooks/{job.id}", "secret": job.secret}
        return json_response(managing.summary(stored) | more)
