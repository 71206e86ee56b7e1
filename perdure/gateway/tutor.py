"""Finds what there is to learn from, and gives it a workflow. It keeps no idle service alive."""

import asyncio
import logging
import time
from typing import NoReturn

from sqlalchemy import Connection
from temporalio.service import RPCError

from perdure import timing
from perdure.errors import UnavailableError
from perdure.learning import examining
from perdure.learning.learner import PROVIDER
from perdure.library import memory, skills
from perdure.library.shelf import Library
from perdure.scheduling.defining import usual_zone
from perdure.schemas.documents import EVERYONE, Pass
from perdure.schemas.jobs import Timing
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings
from perdure.store import documents, lessons, passes, provider_calls
from perdure.store.passes import ALL_SCOPES, Done
from perdure.temporal.connection import TemporalConnection
from perdure.temporal.dreams import Dreams

logger = logging.getLogger(__name__)

DREAMS: dict[Pass, str] = {"light": "0 */6 * * *", "deep": "0 3 * * *", "rem": "0 4 * * 0"}
_UPKEEP_SECONDS = 600
_REVIEWS_AT_ONCE = 4
_REPAIR_EVERY = 86_400


class Tutor:
    def __init__(self, library: Library, live: LiveSettings, temporal: TemporalConnection) -> None:
        self.dreams = Dreams(temporal)
        self._library = library
        self._store = library.store
        self._live = live
        self._next_upkeep = 0.0
        self._checked_until = (0, 0.0)
        """The generation, and the time of the latest memory whose health is known."""
        self._scheduled: tuple[str, int] | None = None
        """The zone and the day."""

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._library.mirror.pause_between_looks)
            try:
                await self._look(self._live.last_valid)
            except (UnavailableError, RPCError) as error:
                logger.debug("Learning is put off: %s", error)  # The reconciler reports it.
            except Exception:
                logger.exception("Learning could not be looked after")

    async def examine(self) -> bool:
        """Whether any turn had ended."""
        has_seen_any = False
        while await self._store.read(lessons.unexamined, 1):
            await self._store.until_calm()
            await self._store.write(examining.examine_some, self._live.last_valid)
            has_seen_any = True
        return has_seen_any

    async def _look(self, settings: Settings) -> None:
        generation, has_seen_turns = await self._library.sync(), await self.examine()
        for errand in [
            *await self._store.read(_errands, settings),
            *await self._repairs(settings, generation),
        ]:
            await self.dreams.start(errand)
        if time.monotonic() >= self._next_upkeep or (has_seen_turns and not self._scheduled):
            await self._library.sync(is_deep=True)
            await self._store.write(_keep_up, settings)
            await self._see_to_dreams(settings, has_seen_turns)
            self._next_upkeep = time.monotonic() + _UPKEEP_SECONDS

    async def _repairs(self, settings: Settings, generation: int) -> list[str]:
        if not settings.learning.of("repair") or generation == self._checked_until[0]:
            return []
        known, done = (
            await self._store.read(documents.of_kinds, ["memory", "user"]),
            await self._store.read(passes.of, "repair"),
        )
        changed = {each.scope for each in known if each.changed_at > self._checked_until[1]} - {EVERYONE}
        self._checked_until = generation, max((each.changed_at for each in known), default=0)
        errands = []
        for scope in changed:
            last = done.get(scope, Done())
            is_new = any(each.scope == scope and each.changed_at > last.read_until for each in known)
            if is_new and time.time() - last.at > _REPAIR_EVERY:
                score = memory.health(await self._library.shelf(scope, generation), settings.memory)
                errands += [f"repair/{scope}"] * (score < settings.learning.repair_below)
        return errands

    async def _see_to_dreams(self, settings: Settings, has_seen_turns: bool) -> None:
        """A home that has had no turn gets no schedule. One that was off at a dream's time has it now."""
        stamp = usual_zone(settings), int(time.time() // 86_400)
        for name, text in DREAMS.items():
            last = (await self._store.read(passes.of, name)).get(ALL_SCOPES)
            if not (settings.learning.of(name) and (last or has_seen_turns)):
                continue
            when = Timing(kind="cron", text=text, zone=stamp[0])
            if self._scheduled != stamp:
                await self.dreams.schedule(name, when)
            if last is None:
                await self._store.write(passes.record, name, ALL_SCOPES, Done(time.time()))
            elif (
                timing.next_after(when, last.at) or 0
            ) < time.time() - 60 and not await self.dreams.is_paused(name):
                await self.dreams.start(name)
        self._scheduled = stamp if last or has_seen_turns else None


def _errands(db: Connection, settings: Settings) -> list[str]:
    limits, errands = settings.learning, [PROVIDER] * bool(provider_calls.first_due(db))
    if limits.of("review"):
        due = lessons.sessions_to_review(db, limits.every_turns, limits.quiet_seconds, _REVIEWS_AT_ONCE)
        errands += [f"review/{session_id}" for session_id in due]
    return errands


def _keep_up(db: Connection, settings: Settings) -> None:
    skills.curate(db, settings.skills.stale_days, settings.skills.archive_days)
    lessons.purge(db)
    provider_calls.purge(db)
