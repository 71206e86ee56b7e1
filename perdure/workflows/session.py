"""A session or a subagent: work through the inbox a turn at a time, and complete when nothing is due."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.schemas.control import (
    UNAVAILABLE,
    Activity,
    NextMove,
    OpenTurn,
    SessionInput,
    TurnEnding,
    Workflow,
)
from perdure.workflows.doorbell import Doorbell
from perdure.workflows.state import set_state
from perdure.workflows.turn import run_turn

_BOOKKEEPING_TIMEOUT = timedelta(seconds=60)
_BOOKKEEPING_RETRIES = RetryPolicy(maximum_attempts=3)


@workflow.defn(name=Workflow.SESSION.value)
class SessionWorkflow:
    """Holds no state that the store lacks, so a new run needs only the session's id."""

    @workflow.init
    def __init__(self, session: SessionInput) -> None:
        self._session = session
        self._doorbell = Doorbell()
        self._interrupted_turns: set[int] = set()
        self._outages_in_a_row = 0

    @workflow.signal
    def wake(self) -> None:
        """Look at the inbox."""
        self._doorbell.ring()

    @workflow.signal
    def interrupt(self, turn: int) -> None:
        """Look at the turn again: the store may say that it is to stop."""
        self._interrupted_turns.add(turn)
        self._doorbell.ring()

    @workflow.run
    async def run(self, session: SessionInput) -> None:
        while True:
            try:
                rings = self._doorbell.rings
                move = await self._next_move()
                may_rest = move.turn is None or (await self._work_on(move.turn) and move.turn.is_last)
                if may_rest and not await self._rest(rings, move.stay_seconds):
                    return
                self._outages_in_a_row = 0
            except asyncio.CancelledError:  # Cancel, in Temporal's UI.
                await _end(TurnEnding(session=session.session))
                set_state("idle")
                raise
            except (ActivityError, ApplicationError) as error:
                if not _is_outage(error):
                    raise
                await self._wait_out_outage()
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(session)

    async def _next_move(self) -> NextMove:
        self._interrupted_turns.clear()
        move: NextMove = await workflow.execute_local_activity(
            Activity.NEXT_TURN.value,
            self._session.session,
            result_type=NextMove,
            summary="look at the inbox",
            start_to_close_timeout=_BOOKKEEPING_TIMEOUT,
            retry_policy=_BOOKKEEPING_RETRIES,
        )
        return move

    async def _work_on(self, turn: OpenTurn) -> bool:
        """Whether it has left nothing to see to."""
        set_state("working")
        steps = asyncio.create_task(run_turn(turn, self._doorbell))
        try:
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: steps.done() or turn.resume_at.turn in self._interrupted_turns,
                    timeout=turn.seconds_left,
                    timeout_summary="time limit",
                )
            return steps.done() and steps.result()
        except (ActivityError, ApplicationError) as error:
            if _is_outage(error):
                raise
            await _end(TurnEnding(session=self._session.session, broken_turn=turn.resume_at.turn))
            return False
        finally:
            await _cancel(steps)

    async def _rest(self, rings: int, stay_seconds: float | None) -> bool:
        """False if there is no reason to stay."""
        if self._doorbell.rings == rings:
            set_state("waiting" if stay_seconds else "idle")
            workflow.set_current_details(f"Waiting for {'background work' if stay_seconds else 'a message'}")
        seconds = stay_seconds or self._session.idle_seconds
        return await self._doorbell.wait(rings, seconds, "wait" if stay_seconds else "idle") or bool(
            stay_seconds
        )

    async def _wait_out_outage(self) -> None:
        """An outage is nobody's failure and uses up no retries, however long it lasts."""
        set_state("waiting")
        workflow.set_current_details("Waiting for the database")
        await workflow.sleep(2 ** min(self._outages_in_a_row, 3), summary="wait for the database")
        self._outages_in_a_row += 1


async def _end(ending: TurnEnding) -> None:
    await workflow.execute_local_activity(
        Activity.END_TURN.value,
        ending,
        summary=f"end turn {ending.broken_turn}: error" if ending.broken_turn else "stop: cancelled",
        start_to_close_timeout=_BOOKKEEPING_TIMEOUT,
        retry_policy=_BOOKKEEPING_RETRIES,
    )


async def _cancel(steps: asyncio.Task[bool]) -> None:
    if steps.cancel():
        await asyncio.gather(steps, return_exceptions=True)


def _is_outage(error: ActivityError | ApplicationError) -> bool:
    cause = error.cause if isinstance(error, ActivityError) else error  # A local activity's is not wrapped.
    return isinstance(cause, ApplicationError) and cause.type == UNAVAILABLE
