"""Keeps the search index up with the transcripts."""

import asyncio
import logging
import time
from typing import NoReturn

from perdure.errors import UnavailableError
from perdure.store import search
from perdure.store.database import Store

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5
_PATIENCE_SECONDS = 10


async def fresh(store: Store) -> None:
    """Await this before a search. It gives up on a large backlog, since most results beat none."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    is_behind = await store.read(search.is_behind)
    while is_behind and time.monotonic() < deadline:
        is_behind = await store.write(search.catch_up)


async def keep_fresh(store: Store) -> NoReturn:
    while True:
        await asyncio.sleep(_INTERVAL_SECONDS)
        try:
            is_behind = await store.read(search.is_behind)
            while is_behind:
                await store.until_calm()
                is_behind = await store.write(search.catch_up)
        except UnavailableError:
            pass  # The reconciler reports it.
        except Exception:
            logger.exception("Indexing for search failed")
