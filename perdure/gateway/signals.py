"""Tells a session's workflow to look at the store, starting it if need be."""

import asyncio
import logging
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any

from temporalio.common import (
    SearchAttributeKey,
    SearchAttributePair,
    TypedSearchAttributes,
    WorkflowIDConflictPolicy,
)
from temporalio.service import RPCError

from perdure.schemas.control import Attribute, SessionInput
from perdure.schemas.records import SessionRef
from perdure.settings.live import LiveSettings
from perdure.temporal.connection import TemporalConnection
from perdure.workflows.session import SessionWorkflow

logger = logging.getLogger(__name__)

_RPC_TIMEOUT = timedelta(seconds=5)
# How long a session is held up by a worker that dies during a workflow task or a local activity.
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=4)


def workflow_id(session: SessionRef) -> str:
    """The id's tail keeps a deleted session apart from a new one of the same name."""
    return f"{session.owner}/{session.name}/{session.id[:8]}"


class Signals:
    """Every call here may fail or be lost: its cause is in the store, and the reconciler repeats it."""

    def __init__(self, temporal: TemporalConnection, settings: LiveSettings) -> None:
        self._temporal = temporal
        self._settings = settings
        self.are_failing = False
        self._in_flight: set[asyncio.Task[None]] = set()

    async def wake(self, session: SessionRef) -> None:
        await self._start(session, "wake")

    async def interrupt(self, session: SessionRef, turn: int) -> None:
        await self._start(session, "interrupt", turn)

    async def ensure_running(self, session: SessionRef) -> None:
        """Adds nothing to the history of a workflow that is running."""
        await self._start(session, None)

    def send_soon(self, signal: Coroutine[Any, Any, None]) -> None:
        """Without making the caller wait on a Temporal that may be down."""
        task = asyncio.create_task(signal)
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)

    async def _start(self, session: SessionRef, signal: str | None, *arguments: int) -> None:
        attributes = {
            Attribute.CHANNEL: session.channel,
            Attribute.USER: session.owner,
            Attribute.STATE: "working",
        }
        pairs = [
            SearchAttributePair(SearchAttributeKey.for_keyword(k.value), v) for k, v in attributes.items()
        ]
        try:
            await self._temporal.client.start_workflow(
                SessionWorkflow.run,
                SessionInput(session=session.id, idle_seconds=self._settings.last_valid.session_idle_seconds),
                id=workflow_id(session),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                task_queue=self._temporal.task_queue,
                task_timeout=_WORKFLOW_TASK_TIMEOUT,
                start_signal=signal,
                start_signal_args=arguments,
                search_attributes=TypedSearchAttributes(
                    pairs if self._temporal.has_search_attributes else []
                ),
                static_summary=f"A {session.channel} session of {session.owner}",
                rpc_timeout=_RPC_TIMEOUT,
            )
            self.are_failing = False
        except RPCError as error:
            self.are_failing = True
            logger.warning("Could not reach the workflow %s: %s", workflow_id(session), error.message)
