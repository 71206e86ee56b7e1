"""Opening turns, and ending those that will get no answer."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from temporalio import activity

from perdure.bus import Bus
from perdure.checkpoints import Checkpointer
from perdure.environments.ending import end_commands
from perdure.hosts.chores import make_workspace
from perdure.hosts.directory import Hosts
from perdure.schemas.control import Activity, NextMove, OpenTurn, StepKey, TurnEnding
from perdure.schemas.events import Finished
from perdure.schemas.records import Outcome, Turn
from perdure.settings.live import LiveSettings
from perdure.store import endings, intake, ledger, sessions, stops, turns
from perdure.store.sessions import Standing
from perdure.telemetry import observing
from perdure.temporal import runs

_STOPPED_IN_TEMPORAL = Outcome(status="stopped", text="The turn was stopped from Temporal.")
_TIMED_OUT = Outcome(status="timed out", text="The subagent ran out of time.")
_BROKEN = Outcome(status="failed", text="A step failed inside Perdure; the cause is in the service's log.")


@dataclass
class TurnActivities:
    hosts: Hosts
    settings: LiveSettings
    bus: Bus

    def __post_init__(self) -> None:
        self.store, self.environment_for = self.hosts.store, self.hosts.environment_for

    @activity.defn(name=Activity.NEXT_TURN.value)
    async def next_turn(self, session_id: str) -> NextMove:
        """The turn to work on and the step to go on from, whoever was working on it before."""
        run_id = activity.info().workflow_run_id or ""
        while agenda := await self.store.write(intake.agenda, session_id, run_id, self.hosts.home.host):
            session, turn = agenda.session, agenda.turn
            if agenda.left_by:
                if await runs.was_ended_by_a_person(
                    activity.client(), session.ref.workflow_id, agenda.left_by
                ):
                    await self._stop(session)
                await self.store.write(sessions.hand_to, session_id, run_id)
            elif turn is None:
                return NextMove(stay_seconds=agenda.stay_seconds)
            elif turn.deadline and turn.deadline <= time.time():
                await self._abandon(session, turn, _TIMED_OUT)
            elif turn.stop_requested:
                await self._abandon(session, turn, stops.STOPPED)
            else:
                with suppress(OSError):  # Its tools will say so.
                    make_workspace(self.hosts.home, session.workspace)
                return NextMove(
                    turn=OpenTurn(
                        resume_at=StepKey(session=session_id, turn=turn.number, step=agenda.step),
                        model=session.model or self.settings.best_for(turn).model or "model",
                        seconds_left=turn.deadline and max(turn.deadline - time.time(), 0.001),
                        is_last=agenda.is_last,
                    )
                )
        return NextMove()

    @activity.defn(name=Activity.END_TURN.value)
    async def end_turn(self, ending: TurnEnding) -> None:
        session = await self.store.read(sessions.standing, ending.session)
        turn = await self.store.read(turns.open_turn, ending.session)
        if not (session and self.hosts.has(session.workspace)):
            return
        if ending.broken_turn is None:
            await self._stop(session)
        elif turn and turn.number == ending.broken_turn:
            await self._abandon(session, turn, _BROKEN)

    async def _stop(self, session: Standing) -> None:
        commands = await self.store.write(stops.stop_session, session.ref, summon=False)
        await end_commands(self.store, self.environment_for, commands)
        if turn := await self.store.read(turns.open_turn, session.ref.id):
            await self._abandon(session, turn, _STOPPED_IN_TEMPORAL)

    async def _abandon(self, session: Standing, turn: Turn, outcome: Outcome) -> None:
        # In this order a crash leaves nothing running: bar new effects, end the begun ones, close.
        key = StepKey(session=turn.session, turn=turn.number, step=0)
        environment = self.environment_for(turn.session, session.workspace)
        await end_commands(self.store, self.environment_for, await self.store.write(stops.stop_turn, turn))
        await asyncio.gather(*map(environment.discard, await self.store.read(ledger.unsettled, key)))
        # Read again, since a call that was under way may have begun a checkpoint.
        latest = await self.store.read(sessions.standing, turn.session)
        await Checkpointer(self.store, self.environment_for).seal(latest or session)
        if closed := await self.store.write(endings.abandon, key, outcome):
            self.bus.publish(Finished.of(closed))
            observing.turn_ended(session.ref, closed, session.assignment)
