"""Keeps a station running for each channel in the settings, as they are edited."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from aiohttp import web

from perdure.errors import NotFoundError, PerdureError, SettingsError, UnavailableError
from perdure.gateway.channels.base import Callback, ChannelError
from perdure.gateway.chat import lease
from perdure.gateway.http.wire import read_signed
from perdure.gateway.inbox import Inbox
from perdure.settings.channels import ChannelOptions
from perdure.store import leases
from perdure.temporal.connection import TemporalConnection

if TYPE_CHECKING:
    from perdure.gateway.chat.station import Station

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 2
_RETRY_SECONDS = 5


class _Running(NamedTuple):
    station: "Station"
    task: asyncio.Task[None]


class Switchboard:
    def __init__(self, inbox: Inbox, temporal: TemporalConnection) -> None:
        self._inbox = inbox
        self._temporal = temporal
        self._running: dict[str, _Running] = {}
        self._broken: dict[str, str] = {}
        self._has_hung_up = False

    async def run(self) -> NoReturn:
        with lease.identity(self._inbox.home) as holder:
            try:
                while True:
                    with suppress(SettingsError):  # A half-saved file changes nothing.
                        self._inbox.settings.current()
                    wanted = {} if self._has_hung_up else self._inbox.settings.last_valid.channels.on()
                    await self._stop(
                        [n for n, each in self._running.items() if not each.station.adopt(wanted.get(n))]
                    )
                    for name in wanted.keys() - self._running.keys():
                        self._start(name, wanted[name], holder)
                    await asyncio.sleep(_LOOK_SECONDS)
            finally:
                await self._stop(list(self._running))

    async def hang_up(self) -> None:
        """Gives up every channel, so that another gateway takes over without waiting for a lease."""
        self._has_hung_up = True
        await self._stop(list(self._running))

    def _start(self, name: str, options: ChannelOptions, holder: str) -> None:
        from perdure.gateway.chat.station import Station  # With no channel on, none of it is imported.

        inbox = self._inbox
        station = Station(
            name, options, inbox, self._temporal, lease.Lease(inbox.store, inbox.home, name, holder)
        )
        self._running[name] = _Running(station, asyncio.create_task(self._keep_running(station)))

    async def _keep_running(self, station: "Station") -> None:
        """One channel's fault is no reason to stop the others, or the service."""
        while True:
            try:
                await station.run()
            except Exception as error:
                is_known = isinstance(error, PerdureError)
                why = str(error) if is_known else "It failed inside Perdure; see the service's log."
                if self._broken.get(station.name) != why or not is_known:
                    logger.error("The channel %s: %s", station.name, why, exc_info=not is_known)
                self._broken[station.name] = why
            await asyncio.sleep(_RETRY_SECONDS)

    async def _stop(self, names: list[str]) -> None:
        tasks = [self._running.pop(name).task for name in names]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def states(self) -> list[dict[str, object]]:
        """From the leases, so it is the same whichever gateway is asked."""
        states: list[dict[str, object]] = []
        held_up = None
        try:
            self._inbox.settings.current()
        except SettingsError as error:
            held_up = f"Its messages are kept until the settings are mended. {error}"
        for name in self._inbox.settings.last_valid.channels.on():
            held = await self._inbox.store.read(leases.find, name)
            is_held = held and time.time() - held.renewed_at < 6 * lease.LEASE_SECONDS
            is_held = held and is_held and not lease.is_dead(self._inbox.home, held.holder)
            trouble = held.trouble if held and is_held else self._broken.get(name, lease.CONNECTING)
            states.append({"channel": name, "connected": trouble is None, "trouble": held_up or trouble})
        return states

    async def answer_callback(self, request: web.Request) -> web.Response:
        name = request.match_info["channel"]
        if name not in self._inbox.settings.last_valid.channels.on():
            raise NotFoundError("No such channel is set up.")
        if not (name in self._running and (channel := self._running[name].station.channel)):
            raise UnavailableError("The channel is starting.")
        try:
            body = await read_signed(request)
            return await channel.answer_callback(
                Callback(request.method, request.query, request.headers, body)
            )
        except ChannelError as error:
            raise UnavailableError(str(error)) from None
