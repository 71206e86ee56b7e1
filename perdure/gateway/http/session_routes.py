"""The routes that read and change whole sessions."""

from dataclasses import dataclass

from aiohttp import web
from pydantic import BaseModel, Field

from perdure.gateway import branches
from perdure.gateway.http.wire import (
    CALLER,
    USER,
    json_response,
    parse_body,
    parse_query,
    receipt_body,
    require_owner,
)
from perdure.gateway.inbox import Inbox
from perdure.gateway.switchboard import Switchboard
from perdure.store import contexts, hosts, inbox, jobs, outbox, overview, sessions, transcript
from perdure.store.sessions import Standing


class _ListQuery(BaseModel):
    limit: int | None = Field(None, ge=0, lt=10**9)
    subagents: bool = False


class _Drop(BaseModel):
    turn: int | None = None


class _Stop(BaseModel):
    all: bool = False


@dataclass
class SessionRoutes:
    inbox: Inbox
    switchboard: Switchboard

    def routes(self) -> list[web.RouteDef]:
        one = "/api/sessions/{name:[^/]+}"
        return [
            web.get("/api/tasks", self.tasks),
            web.get("/api/sessions", self.list_sessions),
            web.get(f"{one}/transcript", self.show),
            web.get(f"{one}/current", self.current_message),
            web.post(f"{one}/stop", self.stop),
            web.post(f"{one}/drop", self.drop_turn),
            web.post(f"{one}/{{how:fork|rewind}}", self.branch),
            web.delete(one, self.delete),
        ]

    async def tasks(self, request: web.Request) -> web.Response:
        store, owner = self.inbox.store, request[CALLER]
        is_admin = request[USER].role == "admin"
        undelivered = await store.read(outbox.undelivered, owner, with_all_chats=is_admin)
        work = {
            "tasks": await store.read(overview.open_tasks, owner),
            "undelivered": [each._asdict() for each in undelivered],
            "failing_jobs": [
                {
                    "owner": job.definition.owner,
                    "name": job.definition.name,
                    "state": job.state,
                    "failures": job.failures,
                }
                for job in await store.read(jobs.troubled, None if is_admin else owner)
            ],
            "hosts_away": sorted(await store.read(hosts.away)) if is_admin else [],
            "channels": await self.switchboard.states() if is_admin else [],
        }
        return json_response(work)

    async def list_sessions(self, request: web.Request) -> web.Response:
        query, store = parse_query(request, _ListQuery), self.inbox.store
        return json_response(
            await store.read_at_length(
                sessions.summaries, request[CALLER], query.limit, subagents=query.subagents
            )
        )

    async def show(self, request: web.Request) -> web.Response:
        store, session = self.inbox.store, await self._session(request)
        [summary] = await store.read(sessions.summaries, session.ref.owner, 1, session.ref.name)
        hidden = {"sealed", "request_bytes", "reasoning_field", "interrupts", "keep", "ends_turn"}
        messages = [
            {"turn": step.position[0], "step": step.position[1], **message.model_dump(exclude=hidden)}
            for step in await store.read_at_length(transcript.steps, session.ref.id)
            for message in step.messages
        ]
        task = await store.read(overview.tree_of, session)
        return json_response({**summary.model_dump(), "task": task, "messages": messages})

    async def current_message(self, request: web.Request) -> web.Response:
        session = await self._session(request)
        return json_response(receipt_body(await self.inbox.store.read(inbox.current, session.ref)))

    async def stop(self, request: web.Request) -> web.Response:
        body = await parse_body(request, _Stop)
        stop = await self.inbox.stop_session(await self._session(request), with_queue=body.all)
        return json_response({"text": stop.say()})

    async def drop_turn(self, request: web.Request) -> web.Response:
        body, session = await parse_body(request, _Drop), await self._session(request)
        return json_response(
            {"turn": await self.inbox.store.write(contexts.drop_on_request, session.ref.id, body.turn)}
        )

    async def delete(self, request: web.Request) -> web.Response:
        await self.inbox.delete_session(await self._session(request))
        return json_response({})

    async def branch(self, request: web.Request) -> web.Response:
        body, source = await parse_body(request, branches.Request), await self._session(request)
        if body.settings is not None or body.model:
            require_owner(request)
        in_place, key = request.match_info["how"] == "rewind", request.headers.get("Idempotency-Key")
        return json_response(await branches.make(self.inbox, source, body, key, in_place=in_place))

    async def _session(self, request: web.Request) -> Standing:
        return await self.inbox.session(request[CALLER], request.match_info["name"])
