"""The routes behind the `perdure` commands."""

from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from pydantic import BaseModel

from perdure import __version__
from perdure.errors import NotFoundError, UsageError
from perdure.gateway.http.wire import CALLER, EventStream, error_response, json_response, parse_body
from perdure.gateway.inbox import Inbox, Incoming, check_name
from perdure.schemas.records import Receipt
from perdure.store import inbox, sessions, transcript


class _Hello(BaseModel):
    version: str
    settings: dict[str, str]


class _Send(BaseModel):
    text: str
    session: str | None = None
    workspace: Path
    shell: dict[str, str]
    settings: dict[str, str]


@dataclass
class CommandRoutes:
    inbox: Inbox

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/hello", self.hello),
            web.post("/api/messages", self.send),
            web.get("/api/messages/{id:[0-9a-f]+}/events", self.events),
            web.post("/api/messages/{id:[0-9a-f]+}/stop", self.stop),
            web.get("/api/sessions", self.list_sessions),
            web.get("/api/sessions/{name:[^/]+}/transcript", self.show_session),
            web.get("/api/sessions/{name:[^/]+}/current", self.current_message),
            web.delete("/api/sessions/{name:[^/]+}", self.delete_session),
        ]

    async def hello(self, request: web.Request) -> web.Response:
        """A command checks its settings, and learns whether this process can honour them."""
        hello, settings = await parse_body(request, _Hello), self.inbox.settings
        changed = settings.at_start.needs_restart_for(settings.for_shell(hello.settings))
        if hello.version != __version__:
            changed.append("version")
        if changed:
            message = f"The service was started with another {' and '.join(f'`{name}`' for name in changed)}"
            return error_response(409, message, "restart_needed")
        settings.follow_shell(hello.settings)
        return json_response({})

    async def send(self, request: web.Request) -> web.Response:
        body = await parse_body(request, _Send)
        if not (body.workspace.is_absolute() and body.workspace.is_dir()):
            raise UsageError(f"The workspace {body.workspace} is not a folder.")
        incoming = Incoming(
            sender=request[CALLER],
            channel="cli",
            text=body.text,
            session=body.session,
            idempotency_key=request.headers.get("Idempotency-Key"),
            shell=body.shell,
            setting_variables=body.settings,
            workspace=body.workspace,
        )
        return _receipt_response(await self.inbox.submit(incoming))

    async def events(self, request: web.Request) -> web.StreamResponse:
        receipt = await self._message(request)
        stream = await EventStream.open(request)
        with suppress(NotFoundError):  # The client reconnects, and is told then.
            async with aclosing(self.inbox.follow(receipt)) as events:
                async for event in events:
                    await (stream.send(event) if event else stream.keep_alive())
        return stream.response

    async def stop(self, request: web.Request) -> web.Response:
        await self.inbox.stop(await self._message(request))
        return json_response({})

    async def list_sessions(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit")
        if limit is not None and not (limit.isdecimal() and len(limit) < 10):
            raise UsageError("`limit` must be a whole number below one billion.")
        rows = await self.inbox.store.read(sessions.summaries, request[CALLER], int(limit) if limit else None)
        return json_response(rows)

    async def show_session(self, request: web.Request) -> web.Response:
        store, owner, name = self.inbox.store, request[CALLER], _session_name(request)
        session = await store.read(sessions.get, owner, name)
        [summary] = await store.read(sessions.summaries, owner, 1, name)
        return json_response(
            {**summary.model_dump(), "messages": await store.read(transcript.whole, session.id)}
        )

    async def current_message(self, request: web.Request) -> web.Response:
        return _receipt_response(
            await self.inbox.store.read(inbox.current, request[CALLER], _session_name(request))
        )

    async def delete_session(self, request: web.Request) -> web.Response:
        await self.inbox.delete_session(request[CALLER], _session_name(request))
        return json_response({})

    async def _message(self, request: web.Request) -> Receipt:
        return await self.inbox.store.read(inbox.receipt, request[CALLER], request.match_info["id"])


def _session_name(request: web.Request) -> str:
    return check_name("session name", request.match_info["name"])


def _receipt_response(receipt: Receipt) -> web.Response:
    return json_response({"id": receipt.message_id, "session": receipt.session.name})
