"""Live events within one process. They are a preview: what counts is in the store."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from perdure.schemas.events import Event

_BACKLOG = 10_000


class Bus:
    def __init__(self) -> None:
        self._listeners: dict[str, list[asyncio.Queue[Event]]] = {}

    def publish(self, session_id: str, event: Event) -> None:
        for listener in self._listeners.get(session_id, ()):
            # A listener that fell this far behind loses previews, and still gets the answer.
            with suppress(asyncio.QueueFull):
                listener.put_nowait(event)

    @contextmanager
    def listen(self, session_id: str) -> Iterator[asyncio.Queue[Event]]:
        listener = asyncio.Queue[Event](_BACKLOG)
        listeners = self._listeners.setdefault(session_id, [])
        listeners.append(listener)
        try:
            yield listener
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[session_id]
