"""The routes that search sessions, and bring in those held elsewhere."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from perdure import recall
from perdure.gateway.http.wire import CALLER, json_response, parse_body, parse_query, require_owner
from perdure.gateway.inbox import Inbox
from perdure.gateway.submissions import Incoming, check_name, check_workspace, new_session
from perdure.schemas.imports import ImportedSession
from perdure.schemas.records import NewSession, Workspace
from perdure.store import imports, search
from perdure.store.sessions import OWNER

_MOST_HITS = 200


class _Query(BaseModel):
    q: str = ""
    limit: int = Field(10, ge=0)


class _Import(BaseModel):
    sessions: list[ImportedSession]
    workspace: Path
    umask: int = Field(ge=0, le=0o777)
    shell: dict[str, str]
    settings: dict[str, str]


@dataclass
class SearchRoutes:
    inbox: Inbox

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/sessions/search", self.search), web.post("/api/sessions/import", self.add)]

    async def search(self, request: web.Request) -> web.Response:
        query, store = parse_query(request, _Query), self.inbox.store
        await recall.fresh(store)
        limit = min(query.limit, _MOST_HITS)
        return json_response(await store.read(search.sessions, request[CALLER], query.q, limit))

    async def add(self, request: web.Request) -> web.Response:
        """One transaction. Answers with what became of each session."""
        require_owner(request)
        body = await parse_body(request, _Import)
        check_workspace(body.workspace, self.inbox.home, self.inbox.settings.for_shell(body.settings))
        workspace = await self.inbox.hosts.workspace_for(OWNER, body.workspace, body.shell, body.umask)
        prepared = await asyncio.to_thread(self._prepare, body, workspace)

        def record(db: Connection) -> list[imports.Result]:
            both = zip(prepared, body.sessions, strict=True)
            return [imports.add(db, OWNER, new, given.started_at) for new, given in both]

        results = await self.inbox.store.write(record)
        await recall.fresh(self.inbox.store)
        return json_response(results)

    def _prepare(self, body: _Import, workspace: Workspace) -> list[NewSession]:
        masker = self.inbox.settings.masker_for(OWNER)
        incoming = Incoming(OWNER, "cli", "", None, None, body.shell)
        blank, _ = new_session(incoming, workspace, self.inbox.hosts, masker, is_new=True)
        prepared = []
        for given in body.sessions:
            history = [m.model_copy(update={"content": masker.mask(m.content)}) for m in given.history()]
            name = check_name("session name", given.session)
            prepared.append(blank.model_copy(update={"name": name, "history": tuple(history)}))
        return prepared
