"""Runs one tool call under its key: at most one effect, exactly one stored result."""

import asyncio
import gzip
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from perdure.bus import Bus
from perdure.context.view import SAVED_OUTPUT_PREFIX
from perdure.environments.base import Environment
from perdure.errors import SettingsError, ToolError, UnavailableError
from perdure.models.targets import ASSUMED_WINDOW, resolve
from perdure.schemas.base import well_formed
from perdure.schemas.control import StepKey, ToolStep
from perdure.schemas.events import ToolProgress
from perdure.schemas.messages import ToolCall, ToolResult
from perdure.schemas.records import Intent, Workspace
from perdure.settings.live import LiveSettings
from perdure.store import ledger
from perdure.store.database import ConflictError, Store
from perdure.tools.context import ToolContext
from perdure.tools.registry import Effect, Registry, Tool

logger = logging.getLogger(__name__)

_OUTPUT_LIMIT = 30_000

OUTCOME_UNKNOWN = (
    "This call was interrupted and its outcome is unknown: it may have had all, some or none of its "
    "effect. It was not run again. Check before you repeat it."
)


@dataclass
class ToolRunner:
    store: Store
    registry: Registry
    settings: LiveSettings
    bus: Bus
    environment_for: Callable[[str, Workspace], Environment]

    async def run(self, key: StepKey) -> ToolStep:
        state = await self.store.read(ledger.call_state, key)
        if state is None or not (state.result or state.turn.may_go_on):
            return ToolStep(status="skipped")
        environment = self.environment_for(key.session, state.workspace)
        context = ToolContext(key, environment, self._output_limit(state), self.store, state.intent)
        result = state.result or await self._produce_result(context, state)
        if context.intent:
            await environment.release(context.intent)
        return ToolStep(status="failed" if result.failed else "done", characters=len(result.content))

    async def _produce_result(self, context: ToolContext, state: ledger.CallState) -> ToolResult:
        key = context.key
        call = state.reply.calls[key.call - 1]

        def report(progress: Literal["started", "resumed", "done", "failed"], detail: str) -> None:
            message_id = state.turn.message_id
            event = ToolProgress(
                message_id=message_id, step=key.step, name=call.name, state=progress, detail=detail
            )
            self.bus.publish(event)

        try:
            if state.reply.cut_off and key.call == len(state.reply.calls):
                raise ToolError(
                    "Your reply hit the output limit inside this call, so it was not run: do less at once."
                )
            tool, arguments = self.registry.resolve(call)
            report("resumed" if state.intent else "started", str(next(iter(arguments.values()), ""))[:200])
            text, failed = await _invoke(tool, context, arguments), False
        except ToolError as error:
            text, failed = f"Error: {error}", True
        result = await self._record(context, call, text, failed)
        report("failed" if failed else "done", text.removeprefix("Error: ")[:200] if failed else "")
        return result

    async def _record(self, context: ToolContext, call: ToolCall, text: str, failed: bool) -> ToolResult:
        blob = None
        if len(text) > context.output_limit:
            name = SAVED_OUTPUT_PREFIX + context.key.label
            text, gzipped = await asyncio.to_thread(_cut, text, context.output_limit, name)
            blob = name, gzipped
        # Some providers refuse a NUL anywhere in a request, which would break the session for good.
        content = text.replace("\0", "\\x00")
        result = ToolResult(call_id=call.id, name=call.name, content=content, failed=failed)
        with suppress(ConflictError):
            await self.store.write(ledger.record_result, context.key, result, blob)
        return result

    def _output_limit(self, state: ledger.CallState) -> int:
        """A result takes at most about a third of the window, even at one token a character."""
        try:
            window = resolve(self.settings.for_turn(state.turn), state.reply.model or "").window
        except SettingsError:
            window = self.settings.last_valid.context_window or ASSUMED_WINDOW
        return min(_OUTPUT_LIMIT, window // 3)


async def _invoke(tool: Tool, context: ToolContext, arguments: dict[str, Any]) -> str:
    if tool.effect(arguments) is Effect.ONCE:
        await _claim_sole_attempt(context)
    try:
        async with asyncio.timeout(tool.timeout):
            return await tool.run(context, **arguments)
    except TimeoutError:
        raise ToolError(f"{tool.name} did not finish in time.") from None
    except OSError as error:
        raise ToolError(
            f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
        ) from None
    except (ToolError, UnavailableError):
        raise
    except Exception as error:
        logger.exception("Tool %s failed", tool.name)
        raise ToolError(f"{tool.name} failed unexpectedly ({type(error).__name__}: {error}).") from None


async def _claim_sole_attempt(context: ToolContext) -> None:
    mine = Intent(kind="opaque", handle=secrets.token_hex(8))

    async def prepare() -> Intent:
        return mine

    if await context.intend(prepare) != mine:
        raise ToolError(OUTCOME_UNKNOWN)


def _cut(text: str, limit: int, name: str) -> tuple[str, bytes]:
    """The start and end of a long result, and the whole of it for the store."""
    head, tail = text[: limit // 3], text[-(limit // 2) :]
    line = head.count("\n") + head.count("\r") - head.count("\r\n") + 1
    note = (
        f"\n[{len(text) - len(head) - len(tail):,} characters cut. "
        f'For the rest: read_file(path="{name}", offset={line}), or search_files with that path.]\n'
    )
    return head + note + tail, gzip.compress(well_formed(text).encode(), compresslevel=1)
