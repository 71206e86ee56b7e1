"""Gives a workflow to every session that the store says has work to do.

This is the whole of recovery from a lost signal, a lost Temporal database or a failed run. It also
ends the wait of a parked turn when the settings change.
"""

import asyncio
import logging
import time
from typing import NoReturn

from perdure.errors import SettingsError, UnavailableError
from perdure.gateway.signals import Signals
from perdure.schemas.records import Unfinished
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings
from perdure.store import inbox
from perdure.store.database import Store

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 2


class Reconciler:
    def __init__(self, store: Store, signals: Signals, settings: LiveSettings) -> None:
        self._store = store
        self._signals = signals
        self._settings = settings
        self._settings_seen: Settings | None = None
        self.last_saw_work = time.monotonic()

    async def run(self) -> NoReturn:
        stalled_since = time.time()
        while True:
            try:
                unfinished, new_settings = await self._store.read(inbox.unfinished), self._settings_changed()
                for work in unfinished:
                    self.last_saw_work = time.monotonic()
                    if new_settings and work.open_turn and work.waiting and work.waiting.settings_could_help:
                        await self._signals.interrupt(work.session, work.open_turn)
                    elif work.last_progress <= stalled_since:
                        await self._nudge(work)
            except UnavailableError as error:
                self.last_saw_work = time.monotonic()  # There may be some.
                logger.warning("%s", error)
            stalled_since = time.time()
            await asyncio.sleep(_INTERVAL_SECONDS)

    def _settings_changed(self) -> bool:
        seen = self._settings_seen
        try:
            self._settings_seen = self._settings.current()
        except SettingsError:
            self._settings_seen = None
        return self._settings_seen not in (seen, None)

    async def _nudge(self, work: Unfinished) -> None:
        if work.open_turn is None:
            await self._signals.wake(work.session)
        elif work.stop_requested:
            await self._signals.interrupt(work.session, work.open_turn)
        else:
            await self._signals.ensure_running(work.session)
