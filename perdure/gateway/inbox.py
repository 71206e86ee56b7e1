"""What every way in shares: sending a message, stopping work, and deleting a session."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from sqlalchemy import Connection

from perdure.bus import Bus
from perdure.credentials import fresh_masker
from perdure.errors import NotFoundError, SettingsError, UsageError
from perdure.gateway import phrases, submissions
from perdure.gateway.reminding import Reminding
from perdure.gateway.submissions import Incoming
from perdure.home import Home
from perdure.hosts.chores import EndCommands, Erase
from perdure.hosts.directory import Hosts
from perdure.library.shelf import Library
from perdure.memory_providers.outside import OutsideMemory
from perdure.models.targets import callable_target, lineup
from perdure.schemas.chat import Language
from perdure.schemas.events import Notice
from perdure.schemas.records import Receipt, Turn, Workspace
from perdure.schemas.tasks import Task
from perdure.settings.live import LiveSettings
from perdure.store import (
    backlog,
    documents,
    inbox,
    jobs,
    overview,
    runs,
    sessions,
    skill_uses,
    stops,
    turns,
)
from perdure.store.database import ConflictError, Store
from perdure.store.sessions import Standing
from perdure.temporal.signals import Signals
from perdure.tools import policy
from perdure.tools.builtin import BUILTIN_TOOLS

_PATIENCE_SECONDS = 10

Also = Callable[[Connection], None]
"""Something more for a change's own transaction."""


class Stop(NamedTuple):
    had_turn: bool
    had_message: bool
    """One whose turn had not opened yet."""
    had_background_work: bool
    left_in_line: int

    def say(self, language: Language | None = None) -> str:
        idle = phrases.BACKGROUND_STOPPED if self.had_background_work else phrases.NO_OPEN_TURN
        said = [
            phrases.ENDINGS["stopped"] if self.had_turn or self.had_message else idle,
            *[phrases.STILL_IN_LINE] * bool(self.left_in_line),
        ]
        return " ".join(phrase.say(language, count=self.left_in_line) for phrase in said)


@dataclass
class Inbox:
    home: Home
    settings: LiveSettings
    store: Store
    bus: Bus
    signals: Signals
    library: Library
    outside: OutsideMemory
    hosts: Hosts
    has_worker: bool
    """In this process. No other learns a shell's variables."""

    @cached_property
    def _reminding(self) -> Reminding:
        return Reminding(self.hosts, self.library, self.settings, self.outside)

    def api_key(self) -> str:
        return self.settings.last_valid.api_key or self.home.generated_api_key()

    async def submit(self, incoming: Incoming, also: Also | None = None) -> Receipt:
        """When this returns, the message is on disk and will be answered."""
        name = incoming.session and submissions.check_name("session name", incoming.session)
        session, turn, generation = (
            await self.store.glance(_as_it_stands, incoming.owner, name) if name else (None, None, 0)
        )
        workspace = session.workspace if session else await self.workspace_for(incoming)
        if self.store.is_shared:
            await fresh_masker(self.store, self.settings, incoming.sender)
        briefing, events, invoked = await self._reminding.of(incoming, session, workspace, generation)
        incoming = replace(incoming, briefing=briefing, events=(*incoming.events, *events))
        submission, warnings = submissions.prepare(
            incoming, workspace, self.hosts, self.settings, is_new=not session
        )
        variables, task = incoming.setting_variables, submission.task
        self.require_sound_settings(variables, incoming.model or (session and session.model), task)
        if incoming.followed:
            self.bus.reserve(task.id)
        if variables is not None:
            self.settings.remember(task.id, variables)
            # An answer that comes days later may join a turn whose variables a restart has forgotten.
            if turn and turn.task.origin == task.origin and not self.settings.remembers(turn.task.id):
                self.settings.remember(turn.task.id, variables)
                await self.look_again(turn.session)

        def accept(db: Connection) -> Receipt:
            if also:
                also(db)
            receipt = inbox.accept(db, submission)
            if invoked and receipt.message_id == task.id:
                skill_uses.record(db, invoked.document, task.id)
            return receipt

        try:
            receipt = await self.store.write(accept)
        except ConflictError:  # A twin request made the session or used the key. Now we will find it.
            receipt = await self.store.write(accept)
        for warning in warnings:
            self.bus.publish(Notice(message_id=task.id, text=warning))
        return receipt.model_copy(update={"warnings": tuple(warnings)})

    async def workspace_for(self, incoming: Incoming) -> Workspace:
        """Of a session that the message begins."""
        return await self.hosts.workspace_for(
            incoming.owner, incoming.workspace, incoming.shell, incoming.umask
        )

    async def begin_session(self, incoming: Incoming) -> None:
        """With no message in it yet, unless it exists."""
        name = submissions.check_name("session name", incoming.session or "")
        if not await self.store.read(sessions.find, incoming.owner, name):
            masker = self.settings.masker_for(incoming.sender)
            new, _ = submissions.new_session(
                incoming, await self.workspace_for(incoming), self.hosts, masker, is_new=True
            )
            with suppress(ConflictError):
                await self.store.write(lambda db: sessions.create(db, incoming.owner, new))

    async def session(self, owner: str, name: str) -> Standing:
        found = await self.store.read(sessions.get, owner, submissions.check_name("session name", name))
        if standing := await self.store.read(sessions.standing, found.id):
            return standing
        raise NotFoundError("The session was deleted.")

    async def offer_settings(self, message: Receipt, variables: Mapping[str, str]) -> None:
        """A follower's variables serve a task that has lost its own to a restart, or is stuck with them."""
        turn = await self.store.read(inbox.turn_of, message.message_id)
        task_id = turn.task.id if turn else message.message_id
        stuck = await self.store.read(backlog.cured_by_settings, message.session.id)
        if stuck or not self.settings.remembers(task_id):
            with suppress(SettingsError):  # A shell with no model can still watch.
                session = await self.store.read(sessions.standing, message.session.id)
                self.require_sound_settings(variables, session and session.model)
                self.settings.remember(task_id, variables)
        await self.look_again(message.session.id)

    async def look_again(self, session_id: str) -> None:
        """End the wait of a parked turn and of its parked subagents, now that something has changed."""
        await self.store.write(backlog.unpark, session_id)

    async def stop_message(self, message: Receipt) -> None:
        await self._see_stop_through(message.session.id, await self.store.write(stops.stop_message, message))

    async def stop_session(
        self, session: Standing, *, with_queue: bool, by: str | None = None, also: Also | None = None
    ) -> Stop:
        def stop(db: Connection) -> tuple[Stop, stops.Commands]:
            if also:
                also(db)
            sessions.lock(db, session.ref.id)
            turn, state = turns.open_turn(db, session.ref.id), overview.tree_of(db, session).state
            had_message = not turn and stops.stop_next(db, session.ref.id, by or session.ref.owner)
            commands = stops.stop_session(db, session.ref, with_queue=with_queue)
            left = inbox.count(db, session.ref.id, "join", "queue")
            return Stop(turn is not None, had_message, state in ("queued", "waiting"), left), commands

        done, commands = await self.store.write(stop)
        await self._see_stop_through(session.ref.id, commands)
        return done

    async def cut_off(self, by: str, user: str, channel: str | None = None) -> None:
        """Ends the work of someone who has lost access, everywhere or on one channel."""

        def stop(db: Connection) -> dict[str, stops.Commands]:
            for job_id in jobs.pause_all_of(db, by, user, channel):
                runs.drop_waiting(db, job_id, "The job was paused.")
            return stops.stop_all_of(db, user, channel)

        for session_id, commands in (await self.store.write(stop)).items():
            await self._see_stop_through(session_id, commands)

    async def _see_stop_through(self, session_id: str, commands: stops.Commands) -> None:
        """On this host the commands are ended from here, so that needs no Temporal. Closing turns does."""
        if commands and (workspace := await self.store.read(sessions.workspace, session_id)):
            latest = await self.store.read(turns.latest, session_id)
            chore = EndCommands(
                workspace=workspace, commands=commands, latest_turn=latest.number if latest else 0
            )
            await self.hosts.have_done(chore)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while await self.store.read(stops.is_under_way, session_id) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def delete_session(self, session: Standing) -> None:
        if session.parent_id:
            raise UsageError(
                f"{session.ref.name} is a subagent: it is deleted with the session that began it."
            )
        await self.store.write(stops.stop_session, session.ref, with_queue=True)
        # Files go before the rows do: after a crash in between, deleting again finishes the job.
        family = await self.store.read(sessions.family, session.ref.id)
        await self.hosts.have_done(Erase(workspace=session.workspace, root=session.ref.id, family=family))

        def remove(db: Connection) -> None:
            sessions.lock(db, session.ref.id)
            runs.conclude_in(db, session.ref.id, stops.STOPPED)
            sessions.remove(db, session.ref.id)

        await self.store.write(remove)
        await self.store.flush_deleted()

    def require_sound_settings(
        self, variables: Mapping[str, str] | None, model: str | None, task: Task | None = None
    ) -> None:
        """Refuse now what could not run."""
        settings = self.settings.for_shell(variables)
        lineup(settings, model)
        if not (variables is None or self.has_worker or self.settings.is_own(variables)):
            raise SettingsError(
                "This shell's model or provider is not the gateway's, and no worker would learn of it."
            )
        policy.check_names(settings, [tool.name for tool in BUILTIN_TOOLS])
        if task and task.goal and settings.judge_model:
            callable_target(settings, settings.judge_model)


def _as_it_stands(db: Connection, owner: str, name: str) -> tuple[Standing | None, Turn | None, int]:
    """With the library's generation."""
    if not (found := sessions.find(db, owner, name)):
        return None, None, 0
    return sessions.standing(db, found.id), turns.open_turn(db, found.id), documents.generation(db)
