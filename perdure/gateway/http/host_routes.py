"""The routes behind `perdure hosts`."""

import asyncio
from dataclasses import dataclass

from aiohttp import web
from pydantic import BaseModel
from sqlalchemy import Connection

from perdure.gateway.http.wire import json_response, parse_body, require_admin
from perdure.gateway.inbox import Inbox
from perdure.store import hosts, rehoming, stops
from perdure.temporal import runs
from perdure.temporal.connection import TemporalConnection


class _Move(BaseModel, extra="forbid"):
    to: str | None = None


@dataclass
class HostRoutes:
    inbox: Inbox
    temporal: TemporalConnection

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/hosts", self.listing), web.post("/api/hosts/{name}/move", self.move)]

    async def listing(self, request: web.Request) -> web.Response:
        require_admin(request)
        return json_response(await self.inbox.store.read_at_length(_listing))

    async def move(self, request: web.Request) -> web.Response:
        by, body = require_admin(request), await parse_body(request, _Move)
        name, store = request.match_info["name"], self.inbox.store
        for session, run_id in await store.read(rehoming.active_runs, name):
            if await runs.was_ended_by_a_person(self.temporal.client, session.workflow_id, run_id):
                await store.write(stops.stop_session, session, summon=False)
        heir, count, left = await store.write(rehoming.move, by, name, body.to)
        await asyncio.gather(*map(self.inbox.signals.end_left_behind, left))
        return json_response({"to": heir.name, "sessions": count})


def _listing(db: Connection) -> list[dict[str, object]]:
    users, sessions = hosts.user_counts(db), hosts.session_counts(db)
    return [
        {
            "name": host.name,
            "state": "away" if host.is_away else "here",
            "seen_at": host.seen_at,
            "workspaces": host.workspaces.path,
            "users": users.get(host.name, 0),
            "sessions": sessions.get(host.name, 0),
        }
        for host in hosts.everyone(db)
    ]
