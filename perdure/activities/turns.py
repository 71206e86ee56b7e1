"""Opening turns, and ending those that will get no answer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from perdure.bus import Bus
from perdure.environments.base import Environment
from perdure.errors import SettingsError, UnavailableError
from perdure.schemas.control import Activity, OpenTurn, StepKey, TurnEnding
from perdure.schemas.events import Finished
from perdure.schemas.records import Outcome, Turn, Workspace
from perdure.settings.live import LiveSettings
from perdure.store import ledger, sessions, turns
from perdure.store.database import Store

_STOPPED = Outcome(status="stopped", text="The turn was stopped.")
_STOPPED_IN_TEMPORAL = Outcome(status="stopped", text="The turn was stopped from Temporal.")
_BROKEN = Outcome(status="failed", text="A step failed inside Perdure; the cause is in the service's log.")


@dataclass
class TurnActivities:
    store: Store
    settings: LiveSettings
    bus: Bus
    environment_for: Callable[[str, Workspace], Environment]

    @activity.defn(name=Activity.NEXT_TURN.value)
    async def next_turn(self, session_id: str) -> OpenTurn | None:
        """The turn to work on and the step to go on from, whoever was working on it before."""
        run_id = activity.info().workflow_run_id or ""
        while turn := await self.store.write(turns.open_or_next, session_id, run_id):
            if turn.stop_requested:
                await self._abandon(turn, _STOPPED)
            elif turn.run_id != run_id and await _was_ended_by_a_person(turn.run_id):
                await self._abandon(turn, _STOPPED_IN_TEMPORAL)
            else:
                if turn.run_id != run_id:
                    await self.store.write(turns.hand_to, turn, run_id)
                # The last stored step comes again, since some of its tool calls may be unanswered.
                key = StepKey(session=session_id, turn=turn.number, step=max(turn.step, 1))
                return OpenTurn(resume_at=key, model=await self._model_label(turn))
        return None

    @activity.defn(name=Activity.END_TURN.value)
    async def end_turn(self, ending: TurnEnding) -> None:
        turn = await self.store.read(turns.find, ending.key.session, ending.key.turn)
        if turn and turn.outcome is None:
            await self._abandon(turn, _STOPPED_IN_TEMPORAL if ending.reason == "cancelled" else _BROKEN)

    async def _abandon(self, turn: Turn, outcome: Outcome) -> None:
        # In this order a crash leaves nothing running: bar new effects, end the begun ones, close.
        key = StepKey(session=turn.session, turn=turn.number, step=0)
        await self.store.write(turns.request_stop, turn)
        if workspace := await self.store.read(sessions.workspace, turn.session):
            environment = self.environment_for(turn.session, workspace)
            await asyncio.gather(*map(environment.discard, await self.store.read(ledger.unsettled, key)))
        if closed := await self.store.write(turns.abandon, key, outcome):
            self.bus.publish(Finished.of(closed))

    async def _model_label(self, turn: Turn) -> str:
        session = await self.store.read(sessions.standing, turn.session)
        try:
            return (session and session.model) or self.settings.for_turn(turn).model or "model"
        except SettingsError:
            return "model"


async def _was_ended_by_a_person(run_id: str) -> bool:
    """Recovery must not undo a Terminate. A run that Temporal has lost is another matter."""
    handle = activity.client().get_workflow_handle(activity.info().workflow_id or "", run_id=run_id)
    try:
        status = (await handle.describe()).status
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return False
        raise UnavailableError(f"Temporal is not available: {error.message}") from error
    return status in (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.CANCELED)
