"""The routes behind `perdure hosts`."""

import asyncio
from dataclasses import dataclass

from aiohttp import web
from pydantic import BaseModel
from sqlalchemy import Connection

from perdure.gateway.http.wire import json_response, parse_body, require_admin
from perdure.gateway.inbox import Inbox
from perdure.store import hosts, rehoming


class _Move(BaseModel, extra="forbid"):
    to: str | None = None


@dataclass
class HostRoutes:
    inbox: Inbox

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/hosts", self.listing), web.post("/api/hosts/{name}/move", self.move)]

    async def listing(self, request: web.Request) -> web.Response:
        require_admin(request)
        return json_response(await self.inbox.store.read_at_length(_listing))

    async def move(self, request: web.Request) -> web.Response:
        by, body = require_admin(request), await parse_body(request, _Move)
        heir, count, left = await self.inbox.store.write(
            rehoming.move, by, request.match_info["name"], body.to
        )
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
