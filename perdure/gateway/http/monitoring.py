"""`/health` and `/metrics`, on the API's port and on `metrics_port`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from socket import socket

import prometheus_client
from aiohttp import web

from perdure.errors import UnavailableError
from perdure.gateway.http.wire import error_response, json_response
from perdure.store import backlog, hosts
from perdure.store.database import Store
from perdure.telemetry import metrics
from perdure.temporal.connection import TemporalConnection


@dataclass
class Monitoring:
    store: Store
    temporal: TemporalConnection
    is_draining: bool = False

    async def health(self, request: web.Request) -> web.Response:
        trouble = await self._trouble(needs_a_worker=request.query.get("for") != "messages")
        return error_response(503, trouble, "unavailable") if trouble else json_response({"status": "ok"})

    async def _trouble(self, *, needs_a_worker: bool) -> str | None:
        if self.is_draining:
            return "This process is about to stop."
        try:
            known = await self.store.read(hosts.everyone)
        except UnavailableError:
            return "The database is not available."
        if not await self.temporal.is_healthy():
            return "Temporal is not available."
        return "No worker is running." if needs_a_worker and all(host.is_away for host in known) else None

    async def metrics(self, request: web.Request) -> web.Response:
        try:
            for kind, size in (await self.store.read(backlog.sizes)).items():
                metrics.BACKLOG.labels(kind).set(size)
        except UnavailableError:  # An outage is when the rest is wanted most.
            metrics.BACKLOG.clear()
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)

    @asynccontextmanager
    async def serve(self, listener: socket) -> AsyncIterator[None]:
        """Without a key."""
        app = web.Application()
        app.add_routes([web.get("/health", self.health), web.get("/metrics", self.metrics)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()
