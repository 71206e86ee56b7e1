"""Puts the parts of a process together and runs them."""

import asyncio
import gc
import os
import secrets
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    closing,
    suppress,
)
from dataclasses import dataclass
from typing import Any, NoReturn

from perdure import recall
from perdure.bus import Bus
from perdure.checkpoints import expire_checkpoints
from perdure.command_watch import watch_commands
from perdure.concurrency import run_until_one_ends
from perdure.errors import SettingsError
from perdure.gateway.http.admission import Admission
from perdure.gateway.http.monitoring import Monitoring
from perdure.gateway.http.server import HttpServer
from perdure.gateway.inbox import Inbox
from perdure.gateway.reconciler import Reconciler
from perdure.gateway.switchboard import Switchboard
from perdure.gateway.timekeeper import Timekeeper
from perdure.gateway.tutor import Tutor
from perdure.home import Home, ServiceRecord, setting_variables
from perdure.hosts import presence
from perdure.hosts.directory import Hosts
from perdure.library.shelf import Library
from perdure.memory_providers.outside import OutsideMemory
from perdure.service import process
from perdure.settings.live import LiveSettings
from perdure.store import users
from perdure.store.database import Store
from perdure.telemetry import observing
from perdure.temporal.connection import TemporalConnection
from perdure.temporal.embedded import EmbeddedServer
from perdure.temporal.signals import Signals
from perdure.worker import Workers, build_workers

Job = Coroutine[Any, Any, Any]


@dataclass
class _Core:
    """What every kind of process has."""

    home: Home
    settings: LiveSettings
    store: Store
    temporal: TemporalConnection
    outside: OutsideMemory

    def __post_init__(self) -> None:
        self.bus = Bus()
        self.monitoring = Monitoring(self.store, self.temporal)
        self.signals = Signals(self.temporal, self.settings)
        self.store.on_summons = self.signals.send_soon
        self.library = Library(self.home, self.store)
        self.hosts = Hosts(self.home, self.store, self.signals.send_chore)

    def workers(self) -> AbstractAsyncContextManager[Workers]:
        return build_workers(self.hosts, self.library, self.settings, self.outside, self.bus, self.temporal)

    async def drain_on_sigterm(self, drain: Callable[[], Awaitable[None]]) -> None:
        """Returns when the process may end."""
        await process.until_terminated()
        self.monitoring.is_draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(drain(), self.settings.last_valid.drain_seconds)

    def host_jobs(self) -> list[Job]:
        jobs: list[Job] = [
            keep(self.home, self.store, self.settings) for keep in (watch_commands, expire_checkpoints)
        ]
        return [*jobs, presence.keep_present(self.home, self.store)] if self.store.is_shared else jobs

    def sharing_jobs(self, *, sends: bool, receives: bool) -> list[Job]:
        """What keeps it in step with other homes."""
        if not self.store.is_shared:
            return []
        from perdure.relay import Relay  # SQLite's users need not wait for psycopg.

        relay = Relay(self.bus, self.store.connect_directly)
        return [
            job() for job in [self.library.keep_mirrored, *[relay.send] * sends, *[relay.receive] * receives]
        ]


@asynccontextmanager
async def _core(home: Home, settings: LiveSettings, embedded: EmbeddedServer | None) -> AsyncIterator[_Core]:
    with closing(await Store.open(settings.at_start.database_url, home.database)) as store:
        temporal = await TemporalConnection.open(settings.at_start.temporal, embedded, store.id)
        await presence.settle_name(home, store)
        for user, values in (await store.read(users.all_credentials)).items():
            settings.learn_credentials(user, values)
        gc.freeze()  # Or every full collection walks all that was imported, and stalls a turn.
        gc.set_threshold(20_000)  # A step makes thousands of objects, and hardly a cycle.
        gc.enable()
        async with aclosing(OutsideMemory(settings, store.id)) as outside, AsyncExitStack() as stack:
            stack.enter_context(observing.tracing())
            core = _Core(home, settings, store, temporal, outside)
            if settings.at_start.metrics_port:
                listener = stack.enter_context(process.listen(settings.at_start, "metrics_port"))
                await stack.enter_async_context(core.monitoring.serve(listener))
            yield core


class _Gateway:
    """The ways in, and what looks after the work that has come through them."""

    def __init__(self, core: _Core, listener: socket.socket, *, has_worker: bool) -> None:
        home, settings = core.home, core.settings
        self._temporal, self.url = core.temporal, _local_url(listener)
        self._inbox = inbox = Inbox(
            home,
            settings,
            core.store,
            core.bus,
            core.signals,
            core.library,
            core.outside,
            core.hosts,
            has_worker,
        )
        self._switchboard = Switchboard(inbox, core.temporal)
        self._reconciler = Reconciler(core.store, core.signals, settings)
        self._timekeeper = Timekeeper(inbox, core.temporal)
        self._tutor = Tutor(core.library, settings, core.temporal)
        settings.has_jobs = lambda: self._timekeeper.has_active_jobs
        self._admission = Admission(inbox, secrets.token_urlsafe(32))
        settings.learn_secrets([self._admission.command_token, home.generated_api_key()])
        self.http = HttpServer(
            inbox, core.monitoring, self._admission, self._switchboard, self._timekeeper, self._tutor
        )

    def jobs(self) -> list[Job]:
        upkeep = self._timekeeper.keep_tidy(), self._tutor.run(), recall.keep_fresh(self._inbox.store)
        return [self._reconciler.run(), self._switchboard.run(), self._timekeeper.run(), *upkeep]

    async def drain(self) -> None:
        await asyncio.gather(self._switchboard.hang_up(), self.http.drain())

    def last_busy(self) -> float:
        if self._inbox.settings.has_standing_work:
            return time.monotonic()
        return max(self._reconciler.last_saw_work, self._admission.last_request)

    def announce(self, embedded: EmbeddedServer | None, *, background: bool) -> None:
        """To the home's commands."""
        server = {
            "address": self._temporal.client.service_client.config.target_host,
            "namespace": self._temporal.client.namespace,
            "ui": embedded.ui if embedded else None,
            "pid": embedded.pid if embedded else None,
        }
        record = ServiceRecord(os.getpid(), background, self.url, self._admission.command_token, server)
        self._inbox.home.write_service_record(record)

    async def stand_in_for_the_service(self) -> NoReturn:
        """So that commands in this home reach a gateway, instead of starting a service beside it."""
        while not (lock := self._inbox.home.try_service_lock()):
            await asyncio.sleep(1)
        with lock:
            self.announce(None, background=False)
            while True:
                await asyncio.sleep(3600)


def _join_in(home: Home, role: str) -> LiveSettings:
    """For one of several processes."""
    settings = LiveSettings(home, setting_variables(os.environ))
    if "TEMPORAL_ADDRESS" not in settings.at_start.temporal:
        raise SettingsError(f"A {role} needs TEMPORAL_ADDRESS; `perdure status` shows the embedded server's.")
    process.start_logging(home, settings, f"{role}-{os.getpid()}", to_terminal=True)
    return settings


async def run_worker(home: Home) -> None:
    settings = _join_in(home, "worker")
    async with _core(home, settings, None) as core, core.workers() as workers:
        print(f"Perdure is working as the host {home.host}.", file=sys.stderr)
        await run_until_one_ends(
            workers.run(),
            core.drain_on_sigterm(workers.drain),
            *core.host_jobs(),
            *core.sharing_jobs(sends=True, receives=False),
        )


async def run_gateway(home: Home) -> None:
    settings = _join_in(home, "gateway")
    with process.listen(settings.at_start) as listener:
        async with _core(home, settings, None) as core:
            gateway = _Gateway(core, listener, has_worker=False)
            async with gateway.http.serve(listener):
                print(f"Perdure's gateway is at {gateway.url}", file=sys.stderr)
                await run_until_one_ends(
                    gateway.stand_in_for_the_service(),
                    core.drain_on_sigterm(gateway.drain),
                    *gateway.jobs(),
                    *core.sharing_jobs(sends=False, receives=True),
                )


async def run_service(
    home: Home,
    settings: LiveSettings,
    listener: socket.socket,
    embedded: EmbeddedServer | None,
    *,
    background: bool,
) -> None:
    async with _core(home, settings, embedded) as core, core.workers() as workers:
        gateway = _Gateway(core, listener, has_worker=True)

        async def after_temporal_restart() -> None:
            gateway.announce(embedded, background=background)
            await core.temporal.prepare_namespace(embedded)  # Its database may be a new one.
            core.signals.may_have_lost_some = True

        async with gateway.http.serve(listener):
            jobs = [
                workers.run(),
                # Open requests are not waited for, since their turns take no further step here.
                core.drain_on_sigterm(workers.drain),
                *gateway.jobs(),
                *core.host_jobs(),
                *core.sharing_jobs(sends=True, receives=True),
            ]
            if embedded:
                jobs.append(embedded.keep_running(after_temporal_restart))
            if background:
                jobs.append(_until_idle(settings, gateway.last_busy))
                process.leave_terminal(home)
            else:
                ui = f", and Temporal's UI is at {embedded.ui}" if embedded else ""
                print(
                    f"Perdure is serving at {settings.at_start.public_url or gateway.url}{ui}",
                    file=sys.stderr,
                )
            gateway.announce(embedded, background=background)
            await run_until_one_ends(*jobs)


async def _until_idle(settings: LiveSettings, last_busy: Callable[[], float]) -> None:
    # The reconciler looks for work every few seconds, so a shorter spell proves nothing.
    while (left := last_busy() + max(3, settings.last_valid.service_idle_seconds) - time.monotonic()) > 0:
        await asyncio.sleep(min(left, 60))


def _local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
