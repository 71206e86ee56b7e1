"""What holds for every activity: it heartbeats, and no error text reaches Temporal."""

import asyncio
import errno
import logging
from collections.abc import Container
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from perdure.errors import UnavailableError
from perdure.schemas.control import UNAVAILABLE

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1


class ActivityBoundary(Interceptor):
    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], str] = {}

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Boundary(next, self._running)

    def interrupt(self, names: Container[str] | None = None) -> None:
        """Those that are running, or those by these names. Temporal hands them to the next worker."""
        for task, name in self._running.items():
            if names is None or name in names:
                task.cancel()


class _Boundary(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, running: dict[asyncio.Task[Any], str]) -> None:
        super().__init__(next)
        self._running = running

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info, task = activity.info(), asyncio.current_task()
        assert task is not None
        heartbeats = None if info.is_local else asyncio.create_task(_heartbeat())
        self._running[task] = info.activity_type
        try:
            return await super().execute_activity(input)
        except UnavailableError as error:
            logger.warning("%s", error)
            raise ApplicationError("The store is unavailable", type=UNAVAILABLE, non_retryable=True) from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                logger.warning("A step waits for room on the disk: %s", error)
                raise ApplicationError("The disk is full", type=UNAVAILABLE, non_retryable=True) from None
            # Any message may quote a conversation, so only the type's name goes into the history.
            logger.exception("Activity %s failed", info.activity_type)
            raise ApplicationError(
                "See the worker's log", type=type(error).__name__, non_retryable=True
            ) from None
        finally:
            del self._running[task]
            if heartbeats:
                heartbeats.cancel()


async def _heartbeat() -> None:
    """From a timer, since a model or a command may be silent for minutes."""
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        activity.heartbeat()
