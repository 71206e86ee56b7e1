"""Gives a workflow to every session that the store says has work to do.

This is the whole of recovery from a lost signal, a lost Temporal database or a failed run. It also
ends the wait of a parked turn when the settings change.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from typing import NoReturn

from sqlalchemy import Connection

from perdure.errors import SettingsError, UnavailableError
from perdure.gateway import phrases
from perdure.schemas.parcels import Say
from perdure.schemas.records import SessionRef
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings
from perdure.store import arrivals, audit, backlog, chores, drafts, hosts, outbox, rehoming, watches
from perdure.store.database import ConflictError, Store
from perdure.store.sessions import OWNER
from perdure.store.summons import Deliver, EnsureRunning, Interrupt, Summons, Wake
from perdure.temporal.signals import Signals

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 2
_CHECKS_A_ROUND: dict[type[Wake | EnsureRunning], int] = {Wake: 5, EnsureRunning: 20}
"""A needless signal costs a workflow task, and a needless start next to nothing."""
_TRUSTED_SECONDS = 3
_LOOKS_TO_BE_SURE = 3
_PURGE_SECONDS = 3600
_POLICY = ("sandbox", "approvals", "roles", "blocked_tools", "subagents", "budgets", "channels")


class Reconciler:
    def __init__(self, store: Store, signals: Signals, settings: LiveSettings) -> None:
        self._store = store
        self._signals = signals
        self._settings = settings
        self._settings_seen: Settings | None = None
        self._audited: Settings | None = None
        self._seen_away = Counter[str]()
        self._unvisited: list[SessionRef] = []
        self.last_saw_work = time.monotonic()
        self._next_purge = time.monotonic() + 60  # Not amid a start.

    async def run(self) -> NoReturn:
        stalled_since = time.time()
        while True:
            try:
                await self._audit_policy()
                if time.monotonic() >= self._next_purge:
                    await self._store.write(_purge)
                    self._next_purge = time.monotonic() + _PURGE_SECONDS
                if not await self._store.read(backlog.is_empty):
                    self.last_saw_work = time.monotonic()
                    await self._rouse(stalled_since)
                else:
                    self._signals.may_have_lost_some = False
            except UnavailableError as error:
                self._seen_away.clear()
                self.last_saw_work = time.monotonic()  # There may be some.
                logger.warning("%s", error)
            stalled_since = time.time()
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def _rouse(self, since: float) -> None:
        away = await self._store.read(hosts.away)
        await self._tell_chats_of(away)
        # Signals would only pile up in the history of a workflow that nobody runs.
        due = [s for s in await self._overdue(since) if isinstance(s, Deliver) or s.session.host not in away]
        for summons in self._worth_sending(due):
            await self._signals.send(summons)
        for host, chore_id in await self._store.read(chores.stalled, since):
            await self._signals.send_chore(host, chore_id)

    def _worth_sending(self, due: list[Summons]) -> list[Summons]:
        """Nearly all that look stalled are in a long step, or in line at a busy worker. So unless there is
        cause for doubt, they take turns."""
        signals, now = self._signals, time.monotonic()
        if signals.may_have_lost_some:
            signals.may_have_lost_some = False
            return due
        chosen: list[Summons] = [each for each in due if isinstance(each, Deliver | Interrupt)]
        for kind, most in _CHECKS_A_ROUND.items():
            by_age = sorted(
                (
                    (signals.sent_at.get(s.session.id, 0), number)
                    for number, s in enumerate(due)
                    if isinstance(s, kind)
                )
            )
            chosen += [due[number] for at, number in by_age[:most] if now - at > _TRUSTED_SECONDS]
        return chosen

    async def _overdue(self, since: float) -> list[Summons]:
        for session in await self._store.read(backlog.with_overdue_watches, since):
            await self._store.write(watches.fire_due, session)
        found = await self._store.read(backlog.stalled, since)
        if self._settings_changed():
            found += await self._store.read(backlog.cured_by_settings)
        # A waiting session gets its workflow back when it is due. This only brings that forward, to
        # notice a Terminate, and so it takes one a round however many there are.
        self._unvisited = self._unvisited or await self._store.read(backlog.waiting)
        if self._unvisited and await self._store.read(
            backlog.waiting, (next_one := self._unvisited.pop()).id
        ):
            found.append(EnsureRunning(next_one))
        return found

    async def _tell_chats_of(self, away: set[str]) -> None:
        """Not at first sight: after an outage of the database, every host looks away for a moment."""
        self._seen_away = Counter({host: self._seen_away[host] + 1 for host in away})
        if lasting := {host for host, looks in self._seen_away.items() if looks > _LOOKS_TO_BE_SURE}:
            with suppress(ConflictError):  # Another gateway has just told them.
                await self._store.write(_say_host_is_away, lasting)

    async def _audit_policy(self) -> None:
        """The service's own. A shell's variables show in what its calls were allowed."""
        settings = self._settings.last_valid
        if settings is not self._audited:
            await self._store.write(_record_changes, settings)
            self._audited = settings

    def _settings_changed(self) -> bool:
        seen = self._settings_seen
        try:
            self._settings_seen = self._settings.current()
        except SettingsError:
            self._settings_seen = None
        return self._settings_seen not in (seen, None)


def _say_host_is_away(db: Connection, away: set[str]) -> None:
    for session, message_id, place in rehoming.held_up_in_chats(db, away):
        if not outbox.has(db, parcel_id := f"{message_id}-host"):
            text = phrases.HOST_IS_AWAY.say(place.language, host=session.host)
            outbox.add(db, parcel_id, Say(place=place, markdown=text), session.id)


def _purge(db: Connection) -> None:
    for rows in (arrivals, outbox, drafts, chores):
        rows.purge(db)


def _record_changes(db: Connection, settings: Settings) -> None:
    usual = Settings()
    for name in _POLICY:
        now, at_first = (repr(getattr(each, name)) for each in (settings, usual))
        if now != (audit.last_outcome(db, "setting", name) or at_first):
            audit.record(db, OWNER, "setting", name, now)
