"""The web application: its routes, and how errors are told."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from socket import socket

from aiohttp import web
from aiohttp.typedefs import Handler

from perdure.errors import (
    ForbiddenError,
    NotFoundError,
    PerdureError,
    SettingsError,
    UnavailableError,
    UsageError,
)
from perdure.gateway.channels.base import ForgedError
from perdure.gateway.http.admission import Admission
from perdure.gateway.http.approval_routes import ApprovalRoutes
from perdure.gateway.http.channel_routes import ChannelRoutes
from perdure.gateway.http.command_routes import CommandRoutes
from perdure.gateway.http.event_routes import EventRoutes
from perdure.gateway.http.hook_routes import HookRoutes
from perdure.gateway.http.host_routes import HostRoutes
from perdure.gateway.http.job_routes import JobRoutes
from perdure.gateway.http.library_routes import LibraryRoutes
from perdure.gateway.http.model_routes import ModelRoutes
from perdure.gateway.http.monitoring import Monitoring
from perdure.gateway.http.openai_routes import OpenAIRoutes
from perdure.gateway.http.search_routes import SearchRoutes
from perdure.gateway.http.session_routes import SessionRoutes
from perdure.gateway.http.user_routes import UserRoutes
from perdure.gateway.http.wire import (
    MAX_SIGNED_BYTES,
    error_response,
    is_signed,
    require_admin,
)
from perdure.gateway.inbox import Inbox
from perdure.gateway.switchboard import Switchboard
from perdure.gateway.timekeeper import Timekeeper
from perdure.gateway.tutor import Tutor
from perdure.hosts.directory import HostAwayError
from perdure.telemetry import metrics

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20

_STATUSES: dict[type[PerdureError], tuple[int, str]] = {
    UsageError: (400, "bad_request"),
    SettingsError: (400, "bad_settings"),
    ForbiddenError: (403, "forbidden"),
    NotFoundError: (404, "not_found"),
    UnavailableError: (503, "unavailable"),
    HostAwayError: (503, "host_away"),
}


@dataclass
class HttpServer:
    inbox: Inbox
    monitoring: Monitoring
    admission: Admission
    switchboard: Switchboard
    timekeeper: Timekeeper
    tutor: Tutor
    _open_requests: int = 0

    @asynccontextmanager
    async def serve(self, listener: socket) -> AsyncIterator[None]:
        app = web.Application(
            middlewares=[self._count, self._explain_errors, self.admission.admit],
            client_max_size=MAX_BODY_BYTES,
        )
        app.add_routes(
            [
                web.get("/health", self.monitoring.health),
                web.get("/metrics", self._metrics),
                *OpenAIRoutes(self.inbox).routes(),
                *CommandRoutes(self.inbox).routes(),
                *SearchRoutes(self.inbox).routes(),
                *SessionRoutes(self.inbox, self.switchboard).routes(),
                *ChannelRoutes(self.inbox, self.switchboard).routes(),
                *JobRoutes(self.inbox, self.timekeeper).routes(),
                *HookRoutes(self.inbox, self.timekeeper).routes(),
                *LibraryRoutes(self.inbox, self.tutor).routes(),
                *EventRoutes(self.inbox).routes(),
                *ApprovalRoutes(self.inbox).routes(),
                *UserRoutes(self.inbox).routes(),
                *HostRoutes(self.inbox, self.monitoring.temporal).routes(),
                *ModelRoutes(self.inbox).routes(),
            ]
        )
        # A caller that hangs up stops being followed. Its turn goes on.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            self._site = web.SockSite(runner, listener, backlog=2048)
            await self._site.start()
            yield
        finally:
            await runner.cleanup()

    async def drain(self) -> None:
        """Take no more connections, and return when no request is open."""
        await self._site.stop()
        while self._open_requests:
            await asyncio.sleep(0.05)

    async def _metrics(self, request: web.Request) -> web.Response:
        require_admin(request)
        return await self.monitoring.metrics(request)

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._open_requests += 1
        try:
            response = await handler(request)
            route = request.match_info.route.resource
            metrics.REQUESTS.labels(route.canonical if route else "", response.status).inc()
            if self.monitoring.is_draining:
                response.force_close()
            return response
        finally:
            self._open_requests -= 1

    @web.middleware
    async def _explain_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except PerdureError as error:
            status, code = _STATUSES.get(type(error), (500, "failed"))
            return error_response(status, str(error), code)
        except ForgedError as error:
            return error_response(401, str(error), "bad_signature")
        except web.HTTPRequestEntityTooLarge:
            limit = MAX_SIGNED_BYTES if is_signed(request) else MAX_BODY_BYTES
            return error_response(413, f"The request is over {limit >> 20} MiB.", "too_large")
        except web.HTTPException as error:
            return error_response(
                error.status, f"{error.reason}: {request.method} {request.raw_path}.", "bad_route"
            )
        except ConnectionError:
            return web.Response(status=499)  # The caller has hung up.
        except Exception:
            logger.exception("%s %s failed", request.method, request.raw_path)
            return error_response(500, "The request failed inside Perdure; see the service's log.", "failed")
