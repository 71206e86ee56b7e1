"""Live events. They are a preview: what counts is in the store."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from cachetools import TTLCache

from perdure.schemas.events import Event

_BACKLOG = 10_000
_RESERVED_SECONDS = 30


class Bus:
    def __init__(self) -> None:
        self._listeners: dict[str, list[asyncio.Queue[Event]]] = {}
        self._reserved: TTLCache[str, asyncio.Queue[Event]] = TTLCache(1000, _RESERVED_SECONDS)
        self.outgoing: asyncio.Queue[Event] | None = None
        """Set by the relay, if there may be listeners in other processes."""

    @property
    def audience(self) -> int:
        return len(self._listeners)

    def reserve(self, message_id: str) -> None:
        """Keep the message's events for its sender, who begins to listen a moment after sending."""
        self._reserved[message_id] = asyncio.Queue(_BACKLOG)

    def is_reserved(self, message_id: str) -> bool:
        return message_id in self._reserved

    def publish(self, event: Event) -> None:
        self.deliver(event)
        if self.outgoing and not self.outgoing.full():
            self.outgoing.put_nowait(event)

    def deliver(self, event: Event) -> None:
        """To this process's listeners."""
        for listener in filter(
            None, [self._reserved.get(event.message_id), *self._listeners.get(event.message_id, ())]
        ):
            # A listener that fell this far behind loses previews, and still gets the answer.
            with suppress(asyncio.QueueFull):
                listener.put_nowait(event)

    def listen(self, message_id: str) -> AbstractContextManager[asyncio.Queue[Event]]:
        reserved = self._reserved.pop(message_id, None)
        return self.also_listen(message_id, reserved or asyncio.Queue(_BACKLOG))

    @contextmanager
    def also_listen(self, message_id: str, listener: asyncio.Queue[Event]) -> Iterator[asyncio.Queue[Event]]:
        listeners = self._listeners.setdefault(message_id, [])
        listeners.append(listener)
        try:
            yield listener
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[message_id]
