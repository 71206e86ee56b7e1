"""What holds for every activity: it heartbeats, and no error text reaches Temporal."""

import asyncio
import logging
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from perdure.errors import UnavailableError
from perdure.schemas.control import UNAVAILABLE

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1


class ActivityBoundary(Interceptor):
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Boundary(next)


class _Boundary(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        heartbeats = None if activity.info().is_local else asyncio.create_task(_heartbeat())
        try:
            return await super().execute_activity(input)
        except UnavailableError as error:
            logger.warning("%s", error)
            raise ApplicationError("The store is unavailable", type=UNAVAILABLE, non_retryable=True) from None
        except Exception as error:
            # Any message may quote a conversation, so only the type's name goes into the history.
            logger.exception("Activity %s failed", activity.info().activity_type)
            raise ApplicationError(
                "See the worker's log", type=type(error).__name__, non_retryable=True
            ) from None
        finally:
            if heartbeats:
                heartbeats.cancel()


async def _heartbeat() -> None:
    """From a timer, since a model or a command may be silent for minutes."""
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        activity.heartbeat()
