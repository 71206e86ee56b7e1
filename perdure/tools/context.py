"""What a running tool can reach."""

import gzip
import io
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import IO, cast

from perdure.environments.base import Environment
from perdure.errors import ToolError
from perdure.schemas.control import StepKey
from perdure.schemas.records import Intent
from perdure.store import ledger
from perdure.store.database import Store

SAVED_OUTPUT_PREFIX = "output:"


@dataclass
class ToolContext:
    key: StepKey
    environment: Environment
    output_limit: int
    """Characters of a result that the model is shown."""
    store: Store
    intent: Intent | None
    """The ledger's entry for this call, once there is one."""

    async def intend(self, prepare: Callable[[], Awaitable[Intent]]) -> Intent:
        """Prepare an effect and put it in the ledger, unless another attempt at this call has.

        Every attempt gets the same intent back, and goes on to carry that one out.
        """
        if self.intent is None:
            self.intent = await self._claim(prepare)
        return self.intent

    async def _claim(self, prepare: Callable[[], Awaitable[Intent]]) -> Intent:
        try:
            mine = await prepare()
        except (ToolError, OSError):
            # The cause may be that a rival attempt has just made the change.
            if rival := await self.store.read(ledger.intent, self.key):
                return rival
            raise
        winner = await self.store.write(ledger.claim, self.key, mine)
        if winner != mine:
            await self.environment.discard(mine)
        if winner is None:
            raise ToolError("The call was stopped before it ran.")
        return winner

    async def saved_output(self, name: str) -> IO[bytes]:
        """The whole of an earlier result that was cut."""
        gzipped = await self.store.read(ledger.blob, self.key.session, name) if name.isprintable() else None
        if gzipped is None:
            raise ToolError(f"This session has no saved output named {name!r}.")
        return cast(IO[bytes], gzip.open(io.BytesIO(gzipped)))
