"""Carries live events from workers to gateways, over Postgres's LISTEN and NOTIFY."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, NoReturn

import psycopg
from pydantic import Field, TypeAdapter, ValidationError

from perdure.bus import Bus
from perdure.schemas.events import Event

logger = logging.getLogger(__name__)

_CHANNEL = "perdure_events"
_PIECE = 7900
"""A notification holds less than 8,000 bytes."""
_PAUSE_SECONDS = 0.02
"""Between batches, since each takes a lock that is shared by the whole server."""
_BACKLOG = 10_000
_BATCH = TypeAdapter(list[Annotated[Event, Field(discriminator="type")]])

_Connection = psycopg.AsyncConnection[tuple[object, ...]]


class Relay:
    """What is lost while the database is away stays lost. Followers also look at the store."""

    def __init__(self, bus: Bus, connect: Callable[[], Awaitable[_Connection]]) -> None:
        self._bus = bus
        self._connect = connect
        self._name = secrets.token_hex(6)

    async def send(self) -> NoReturn:
        self._bus.outgoing = asyncio.Queue(_BACKLOG)
        await self._keep_connected(self._send)

    async def receive(self) -> NoReturn:
        await self._keep_connected(self._receive)

    async def _keep_connected(self, use: Callable[[_Connection], Awaitable[None]]) -> NoReturn:
        while True:
            try:
                async with await self._connect() as connection:
                    await use(connection)
            except psycopg.Error as error:
                logger.info("Live events are not relayed: %s", error)
            await asyncio.sleep(1)

    async def _send(self, connection: _Connection) -> None:
        waiting = self._bus.outgoing
        assert waiting is not None
        await connection.execute("SET synchronous_commit = off")
        while True:
            batch = [await waiting.get(), *(waiting.get_nowait() for _ in range(waiting.qsize()))]
            text = _BATCH.dump_json(batch, ensure_ascii=True).decode()
            # One transaction's notifications arrive together and in order. Each says how much is left.
            pieces = [
                f"{self._name} {max(len(text) - at - _PIECE, 0)} {text[at : at + _PIECE]}"
                for at in range(0, len(text), _PIECE)
            ]
            await connection.execute("SELECT pg_notify(%s, unnest(%s::text[]))", [_CHANNEL, pieces])
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _receive(self, connection: _Connection) -> None:
        await connection.execute(f"LISTEN {_CHANNEL}")
        pieces: list[str] = []
        async for notification in connection.notifies():
            try:
                sender, left, piece = notification.payload.split(" ", 2)
                pieces.append(piece)
                if left == "0":
                    text, pieces = "".join(pieces), []
                    for event in _BATCH.validate_json(text) if sender != self._name else ():
                        self._bus.deliver(event)
            except (ValueError, ValidationError):
                logger.info("Live events from another version of Perdure were passed over")
