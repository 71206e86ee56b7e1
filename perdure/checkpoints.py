"""Workspace checkpoints: a snapshot before a turn's first effect, and one when it ends or waits."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import NoReturn

from perdure.environments.base import EnvironmentFor, FileHistory
from perdure.environments.local_history import LocalHistory
from perdure.errors import CheckpointError, UnavailableError
from perdure.home import Home
from perdure.schemas.control import StepKey
from perdure.settings.live import LiveSettings
from perdure.store import checkpoints
from perdure.store.database import Store
from perdure.store.sessions import Standing

logger = logging.getLogger(__name__)


@dataclass
class Checkpointer:
    store: Store
    environment_for: EnvironmentFor

    def history(self, session: Standing) -> FileHistory:
        return self.environment_for(session.ref.id, session.workspace).history

    async def begin(self, session: Standing, key: StepKey) -> None:
        """Raises CheckpointError."""
        if not session.has_open_checkpoint:
            await self.store.write(checkpoints.begin, key, await self.history(session).snapshot())

    async def seal(self, session: Standing) -> None:
        """What changes after this is not the session's doing."""
        if session.has_open_checkpoint:
            try:
                after = await self.history(session).snapshot()
            except CheckpointError as error:
                logger.warning("%s", error)
                after = None
            await self.store.write(checkpoints.seal, session.ref.id, after)


async def expire_checkpoints(home: Home, store: Store, settings: LiveSettings) -> NoReturn:
    while True:
        try:
            oldest = time.time() - settings.last_valid.checkpoints.keep_days * 86_400
            for workspace in await store.write(checkpoints.expire, home.host, oldest):
                spans = await store.read(checkpoints.in_workspace, home.host, workspace)
                await LocalHistory.of(home, workspace).prune(spans)
        except (UnavailableError, CheckpointError) as error:
            logger.warning("%s", error)
        await asyncio.sleep(3600)
