"""Turns the exit of a background command into an event for its session."""

import asyncio
import logging
from typing import NoReturn

from perdure.credentials import fresh_masker
from perdure.environments.local_commands import NO_WORKSPACE, LocalCommand, stop_runaway_commands
from perdure.errors import UnavailableError
from perdure.home import Home
from perdure.sandbox import watchdog
from perdure.schemas.text import event
from perdure.settings.live import LiveSettings
from perdure.store import sessions, watches
from perdure.store.database import Store
from perdure.tools import shell

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 1


async def watch_commands(home: Home, store: Store, settings: LiveSettings) -> NoReturn:
    """By polling, since a command belongs to no process of ours and may end while none is running."""
    while True:
        await stop_runaway_commands(home.spool)
        limits = settings.last_valid.sandbox
        await asyncio.to_thread(
            watchdog.end_overgrown, home.sandboxes, limits.memory_mb, limits.max_processes
        )
        try:
            for watch in await store.read(watches.commands, home.host):
                handle = watch.subject.removeprefix(watches.COMMAND)
                command = LocalCommand(home.spool / watch.session_id / handle, NO_WORKSPACE)
                if (status := await command.status()).state != "running":
                    session = await store.read(sessions.standing, watch.session_id)
                    masker = (
                        await fresh_masker(store, settings, session.ref.owner) if session else settings.masker
                    )
                    output = masker.mask(await shell.report(command, status, shell.GLANCE_BYTES))
                    await store.write(
                        watches.fire, watch, event(f"The background command {handle} has ended.", output)
                    )
        except UnavailableError as error:
            logger.warning("%s", error)
        await asyncio.sleep(_INTERVAL_SECONDS)
