"""Gives a workflow to every session that the store says has work to do.

This is the whole of recovery from a lost signal, a lost Temporal database or a failed run.
"""

import asyncio
import logging
import time
from typing import NoReturn

from perdure.errors import UnavailableError
from perdure.gateway.signals import Signals
from perdure.schemas.records import Unfinished
from perdure.store import inbox
from perdure.store.database import Store

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 2


class Reconciler:
    def __init__(self, store: Store, signals: Signals) -> None:
        self._store = store
        self._signals = signals
        self.last_saw_work = time.monotonic()

    async def run(self) -> NoReturn:
        stalled_since = time.time()
        while True:
            try:
                for work in await self._store.read(inbox.unfinished):
                    self.last_saw_work = time.monotonic()
                    if work.last_progress <= stalled_since:
                        await self._nudge(work)
            except UnavailableError as error:
                self.last_saw_work = time.monotonic()  # There may be some.
                logger.warning("%s", error)
            stalled_since = time.time()
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def _nudge(self, work: Unfinished) -> None:
        if work.open_turn is None:
            await self._signals.wake(work.session)
        elif work.stop_requested:
            await self._signals.interrupt(work.session, work.open_turn)
        else:
            await self._signals.ensure_running(work.session)
