"""The routes behind the `perdure` commands."""

from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from pydantic import BaseModel, Field

from perdure import __version__
from perdure.errors import NotFoundError, UsageError
from perdure.gateway.http.wire import (
    CALLER,
    EventStream,
    error_response,
    json_response,
    parse_body,
    parse_query,
)
from perdure.gateway.inbox import Inbox, Incoming, check_name
from perdure.gateway.signals import workflow_id
from perdure.schemas.records import Receipt
from perdure.store import contexts, inbox, sessions, transcript


class _Hello(BaseModel):
    version: str
    settings: dict[str, str]


class _Send(BaseModel):
    text: str
    session: str | None = None
    workspace: Path
    umask: int = Field(ge=0, le=0o777)
    shell: dict[str, str]
    settings: dict[str, str]
    piped_from: int | None = None
    images: list[str] = []
    model: str | None = None
    detach: bool = False


class _Offer(BaseModel):
    settings: dict[str, str]


class _Drop(BaseModel):
    turn: int | None = None


class _ListQuery(BaseModel):
    limit: int | None = Field(None, ge=0, lt=10**9)


@dataclass
class CommandRoutes:
    inbox: Inbox

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/hello", self.hello),
            web.post("/api/messages", self.send),
            web.get("/api/messages/{id:[0-9a-f]+}/events", self.events),
            web.post("/api/messages/{id:[0-9a-f]+}/stop", self.stop),
            web.post("/api/messages/{id:[0-9a-f]+}/settings", self.offer_settings),
            web.post("/api/sessions/{name:[^/]+}/drop", self.drop_turn),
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
            umask=body.umask,
            piped_from=body.piped_from,
            images=body.images,
            model=body.model,
            followed=not body.detach,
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

    async def offer_settings(self, request: web.Request) -> web.Response:
        await self.inbox.offer_settings(
            await self._message(request), (await parse_body(request, _Offer)).settings
        )
        return json_response({})

    async def drop_turn(self, request: web.Request) -> web.Response:
        body, store = await parse_body(request, _Drop), self.inbox.store
        session = await store.read(sessions.get, request[CALLER], _session_name(request))
        return json_response({"turn": await store.write(contexts.drop_on_request, session.id, body.turn)})

    async def list_sessions(self, request: web.Request) -> web.Response:
        limit = parse_query(request, _ListQuery).limit
        return json_response(await self.inbox.store.read(sessions.summaries, request[CALLER], limit))

    async def show_session(self, request: web.Request) -> web.Response:
        store, owner, name = self.inbox.store, request[CALLER], _session_name(request)
        session = await store.read(sessions.get, owner, name)
        [summary] = await store.read(sessions.summaries, owner, 1, name)
        messages = [
            {
                "turn": step.position[0],
                **message.model_dump(exclude={"sealed", "request_bytes", "reasoning_field"}),
            }
            for step in await store.read(transcript.steps, session.id)
            for message in step.messages
        ]
        return json_response({**summary.model_dump(), "messages": messages})

    async def current_message(self, request: web.Request) -> web.Response:
        return _receipt_response(await self.inbox.current(request[CALLER], _session_name(request)))

    async def delete_session(self, request: web.Request) -> web.Response:
        await self.inbox.delete_session(request[CALLER], _session_name(request))
        return json_response({})

    async def _message(self, request: web.Request) -> Receipt:
        return await self.inbox.store.read(inbox.receipt, request[CALLER], request.match_info["id"])


def _session_name(request: web.Request) -> str:
    return check_name("session name", request.match_info["name"])


def _receipt_response(receipt: Receipt) -> web.Response:
    return json_response(
        {"id": receipt.message_id, "session": receipt.session.name, "workflow": workflow_id(receipt.session)}
    )
