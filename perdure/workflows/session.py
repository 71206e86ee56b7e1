"""A session: work through the inbox one turn at a time, and complete when it stays empty."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Literal

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.schemas.control import UNAVAILABLE, Activity, OpenTurn, SessionInput, TurnEnding
from perdure.workflows.state import set_state
from perdure.workflows.turn import run_turn

_BOOKKEEPING_TIMEOUT = timedelta(seconds=60)
_BOOKKEEPING_RETRIES = RetryPolicy(maximum_attempts=3)


@workflow.defn(name="Session")
class SessionWorkflow:
    """Holds no state that the store lacks, so a new run needs only the session's id."""

    @workflow.init
    def __init__(self, session: SessionInput) -> None:
        self._session = session
        self._inbox_changed = False
        self._interrupted_turns: set[int] = set()
        self._outages_in_a_row = 0

    @workflow.signal
    def wake(self) -> None:
        """Look at the inbox."""
        self._inbox_changed = True

    @workflow.signal
    def interrupt(self, turn: int) -> None:
        """Look at the turn again: the store may say that it is to stop."""
        self._interrupted_turns.add(turn)
        self._inbox_changed = True

    @workflow.run
    async def run(self, session: SessionInput) -> None:
        while True:
            try:
                if turn := await self._next_turn():
                    await self._work_on(turn)
                elif not await self._wait_for_message():
                    return
                self._outages_in_a_row = 0
            except (ActivityError, ApplicationError) as error:
                if not _is_outage(error):
                    raise
                await self._wait_out_outage()
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(session)

    async def _next_turn(self) -> OpenTurn | None:
        self._inbox_changed = False
        self._interrupted_turns.clear()
        turn: OpenTurn | None = await workflow.execute_local_activity(
            Activity.NEXT_TURN.value,
            self._session.session,
            result_type=OpenTurn | None,  # type: ignore[arg-type]
            summary="look at the inbox",
            start_to_close_timeout=_BOOKKEEPING_TIMEOUT,
            retry_policy=_BOOKKEEPING_RETRIES,
        )
        return turn

    async def _work_on(self, turn: OpenTurn) -> None:
        set_state("working")
        steps = asyncio.create_task(run_turn(turn))
        try:
            await workflow.wait_condition(
                lambda: steps.done() or turn.resume_at.turn in self._interrupted_turns
            )
            if steps.done():
                steps.result()
        except asyncio.CancelledError:  # Cancel, in Temporal's UI.
            await _end_turn(turn, "cancelled")
            set_state("idle")
            raise
        except (ActivityError, ApplicationError) as error:
            if _is_outage(error):
                raise
            await _end_turn(turn, "error")
        finally:
            await _cancel(steps)

    async def _wait_for_message(self) -> bool:
        if not self._inbox_changed:
            set_state("idle")
            workflow.set_current_details("Waiting for a message")
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self._inbox_changed, timeout=self._session.idle_seconds, timeout_summary="idle"
                )
        return self._inbox_changed

    async def _wait_out_outage(self) -> None:
        """An outage is nobody's failure and uses up no retries, however long it lasts."""
        set_state("waiting")
        workflow.set_current_details("Waiting for the database")
        await workflow.sleep(2 ** min(self._outages_in_a_row, 3), summary="wait for the database")
        self._outages_in_a_row += 1


async def _end_turn(turn: OpenTurn, reason: Literal["cancelled", "error"]) -> None:
    await workflow.execute_local_activity(
        Activity.END_TURN.value,
        TurnEnding(key=turn.resume_at, reason=reason),
        summary=f"end turn {turn.resume_at.turn}: {reason}",
        start_to_close_timeout=_BOOKKEEPING_TIMEOUT,
        retry_policy=_BOOKKEEPING_RETRIES,
    )


async def _cancel(steps: asyncio.Task[None]) -> None:
    if steps.cancel():
        await asyncio.gather(steps, return_exceptions=True)


def _is_outage(error: ActivityError | ApplicationError) -> bool:
    cause = error.cause if isinstance(error, ActivityError) else error  # A local activity's is not wrapped.
    return isinstance(cause, ApplicationError) and cause.type == UNAVAILABLE
