"""Tells a workflow to look at the store, starting it if need be."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cachetools import LRUCache
from temporalio.client import WorkflowFailureError
from temporalio.common import Priority, TypedSearchAttributes, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from perdure.errors import PerdureError, UnavailableError
from perdure.schemas.control import (
    AWAITED,
    IN_BULK,
    UNAVAILABLE,
    WORKFLOW_TASK_TIMEOUT,
    DeliveryInput,
    SessionInput,
    Workflow,
)
from perdure.schemas.records import SessionRef
from perdure.settings.live import LiveSettings
from perdure.store.summons import Begin, Deliver, Interrupt, Summons, Wake
from perdure.temporal.attributes import initial
from perdure.temporal.connection import RPC_TIMEOUT, TemporalConnection

logger = logging.getLogger(__name__)

_AT_ONCE = 12
"""A rush waits here. In the server it would hold up heartbeats, and live steps would be begun again."""


class Signals:
    """Every call here may fail or be lost: its cause is in the store, and the reconciler repeats it."""

    def __init__(self, temporal: TemporalConnection, settings: LiveSettings) -> None:
        self._temporal = temporal
        self._settings = settings
        self.are_failing = False
        self.may_have_lost_some = True
        """Only the reconciler clears this."""
        self.sent_at: LRUCache[str, float] = LRUCache(100_000)
        """By session, and by `time.monotonic`."""
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._in_flight: set[asyncio.Task[None]] = set()

    def send_soon(self, summons: Summons) -> None:
        """Without making the caller wait on a Temporal that may be down."""
        task = asyncio.create_task(self.send(summons))
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)

    async def send(self, summons: Summons) -> None:
        if isinstance(summons, Deliver):
            delivery = DeliveryInput(lane=summons.lane, task_queue=self._temporal.queue_of(summons.channel))
            signal = "wake" if summons.is_news else None
            await self._start(
                Workflow.DELIVERY,
                delivery,
                f"delivery/{self._temporal.store_id}/{summons.lane}",
                task_queue=self._temporal.task_queue,
                start_signal=signal,
            )
            return
        session = summons.session
        is_bulk = session.channel in ("subagent", "cron")
        idle_seconds = 0 if is_bulk else self._settings.last_valid.session_idle_seconds
        has_attributes = self._temporal.has_search_attributes
        self.sent_at[session.id] = time.monotonic()
        await self._start(
            Workflow.SESSION,
            SessionInput(session=session.id, idle_seconds=idle_seconds),
            session.workflow_id,
            task_queue=self._temporal.queue_of_host(session.host),
            priority=Priority(IN_BULK if is_bulk else AWAITED, fairness_key=session.owner),
            start_signal={Wake: "wake", Interrupt: "interrupt"}.get(type(summons)),
            start_signal_args=summons[1:],
            request_eager_start=isinstance(summons, Begin),
            search_attributes=initial(session.channel, session.owner)
            if has_attributes
            else TypedSearchAttributes.empty,
            static_summary=f"A {session.channel} session of {session.owner}",
        )

    async def send_chore(self, host: str, chore_id: str) -> Callable[[], Awaitable[None]]:
        """Unlike a summons, this raises UnavailableError if it is lost. So does what it returns."""
        with _as_an_outage():
            handle = await self._temporal.client.start_workflow(
                Workflow.CHORE.value,
                chore_id,
                id=f"chore/{chore_id}",
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                task_queue=self._temporal.queue_of_host(host),
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                rpc_timeout=RPC_TIMEOUT,
            )

        async def done() -> None:
            with _as_an_outage():
                await handle.result()

        return done

    async def end_left_behind(self, session: SessionRef) -> None:
        """Only for tidiness: should its host come back, it finds that the session has moved, and ends."""
        with suppress(RPCError):
            handle = self._temporal.client.get_workflow_handle(session.workflow_id)
            await handle.terminate(reason="Moved to another host", rpc_timeout=RPC_TIMEOUT)

    async def _start(self, workflow: Workflow, argument: object, workflow_id: str, **options: Any) -> None:
        try:
            async with self._room:
                await self._temporal.client.start_workflow(
                    workflow.value,
                    argument,
                    id=workflow_id,
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                    task_timeout=WORKFLOW_TASK_TIMEOUT,
                    rpc_timeout=RPC_TIMEOUT,
                    **options,
                )
            self.are_failing = False
        except RPCError as error:
            self.are_failing = self.may_have_lost_some = True
            logger.warning("Could not reach the workflow %s: %s", workflow_id, error.message)


@contextmanager
def _as_an_outage() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise UnavailableError(f"Temporal is not available: {error.message}") from None
    except WorkflowFailureError as error:
        if isinstance(error.cause, ApplicationError) and error.cause.type == UNAVAILABLE:
            raise UnavailableError("The workspace's host cannot reach the database.") from None
        raise PerdureError("It failed on the workspace's host; see that worker's log.") from None
