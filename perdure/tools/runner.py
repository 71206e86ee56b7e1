"""Runs one tool call under its key: at most one effect, exactly one stored result."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from perdure.bus import Bus
from perdure.checkpoints import Checkpointer
from perdure.environments.ending import end_commands
from perdure.errors import CheckpointError, SettingsError, ToolError, UnavailableError
from perdure.hosts.directory import Hosts
from perdure.library.shelf import Library
from perdure.models.targets import ASSUMED_WINDOW, resolve
from perdure.safety.masking import placeholder_in
from perdure.schemas.control import LONGEST_SLEEP, StepKey, ToolStep
from perdure.schemas.events import Joined, Notice, ToolProgress
from perdure.schemas.messages import OUTCOME_UNKNOWN, ToolResult
from perdure.schemas.records import Intent, Waiting
from perdure.schemas.tasks import Policy
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings
from perdure.side_work import SideWork
from perdure.store import ledger, subagents
from perdure.store.database import ConflictError
from perdure.store.ledger import CallState
from perdure.tools import policy, results, stored
from perdure.tools.confining import Confiner
from perdure.tools.context import ToolContext
from perdure.tools.gate import NOT_AFTER_A_REFUSAL, Gate
from perdure.tools.registry import Asking, Effect, Registry, Tool
from perdure.tools.results import Output

logger = logging.getLogger(__name__)

_OUTPUT_LIMIT = 30_000
_SHORT_CALL = 300


@dataclass
class ToolRunner:
    hosts: Hosts
    registry: Registry
    settings: LiveSettings
    bus: Bus
    confiner: Confiner
    gate: Gate
    library: Library
    side_work: SideWork

    def __post_init__(self) -> None:
        self.store, self.environment_for = self.hosts.store, self.hosts.environment_for
        self._checkpointer = Checkpointer(self.store, self.environment_for)

    async def run(self, key: StepKey) -> ToolStep:
        state = await self.store.glance(ledger.call_state, key)
        if not (state and (state.result or state.turn.may_go_on) and self.hosts.has(state.session.workspace)):
            return ToolStep(status="skipped")
        settings = self.settings.best_for(state.turn)
        environment = self.environment_for(key.session, state.session.workspace)
        about = (
            state.session,
            state.turn.task,
            settings,
            self.library,
            self.side_work,
            self.settings,
            self.hosts,
        )
        context = ToolContext(
            key, environment, _output_limit(settings, state), self.store, state.intent, *about
        )
        outcome = state.result or await self._attempt(context, state, settings)
        if outcome is None:
            return ToolStep(status="skipped")
        if context.intent:
            await environment.release(context.intent)
        delegates = state.reply.calls[key.call - 1].name in policy.DELEGATION
        children = await self.store.read(subagents.unstarted, key.session) if delegates else ()
        if isinstance(outcome, ToolResult):
            status: Literal["failed", "done"] = "failed" if outcome.failed else "done"
            return ToolStep(status=status, characters=len(outcome.content), children=children)
        seconds = min(LONGEST_SLEEP, outcome.until - time.time()) if outcome.until else LONGEST_SLEEP
        return ToolStep(
            status="waiting", waiting_for=outcome.reason, wait_seconds=max(seconds, 0.001), children=children
        )

    async def _attempt(
        self, context: ToolContext, state: CallState, settings: Settings
    ) -> ToolResult | Waiting | None:
        key, message_id = context.key, state.turn.message_id
        call = state.reply.calls[key.call - 1]
        rights = policy.in_force(settings, state.session, state.turn.task)

        def report(progress: Literal["started", "resumed", "done", "failed"], detail: str) -> None:
            self.bus.publish(
                ToolProgress(
                    message_id=message_id, step=key.step, name=call.name, state=progress, detail=detail[:200]
                )
            )

        try:
            if state.reply.cut_off and key.call == len(state.reply.calls):
                raise ToolError(
                    "Your reply hit the output limit inside this call, so it was not run: do less at once."
                )
            # A call that has begun was allowed then, and is seen through.
            tool, arguments = self.registry.resolve(call, () if state.intent else rights.blocked_tools)
            effect = tool.effect(arguments)
            if not (state.intent and effect is Effect.STORED):
                first = next(iter(arguments.values()), "")
                report("resumed" if state.intent else "started", first if isinstance(first, str) else "")
            if tool.waits:
                await self._checkpointer.seal(state.session)
            if effect is Effect.STORED:
                outcome = await self._attempt_stored(
                    context, state, partial(tool.run, **arguments), settings, rights
                )
                if isinstance(outcome, ToolResult):
                    report("done", "")
                return outcome
            held = await self._clear(context, state, settings, tool, arguments)
            if isinstance(held, Waiting):
                await self._checkpointer.seal(state.session)
                self.bus.publish(Notice.of(message_id, held))
                return held
            if not held and effect is not Effect.READ and tool.changes_files and settings.checkpoints.enabled:
                await self._begin_checkpoint(context, state)
            output = held or Output(await _invoke(tool, context, arguments))
        except ToolError as error:
            output = Output(f"Error: {error}", failed=True)
        mask = context.masker.mask
        is_long = len(output.text) > _OUTPUT_LIMIT
        output = output._replace(
            text=await asyncio.to_thread(mask, output.text) if is_long else mask(output.text)
        )
        result = await self._record(context, state, output)
        report("failed" if output.failed else "done", output.text.removeprefix("Error: ") * output.failed)
        return result

    async def _clear(
        self,
        context: ToolContext,
        state: CallState,
        settings: Settings,
        tool: Tool,
        arguments: dict[str, Any],
    ) -> Output | Waiting | None:
        """Confines the call. Returns None if it may then run, and otherwise its result or its wait."""
        if tool.effect(arguments) is Effect.READ:
            context.confine(await self.confiner.for_files(state.session, settings))
            return None
        if placeholder := placeholder_in(state.reply.calls[context.key.call - 1].arguments):
            raise ToolError(
                f"{placeholder} only stands for a secret that you cannot see, so nothing was done. "
                "Leave the secret where it is, and patch the text around it."
            )
        usual, record = await self.confiner.for_commands(state.session, state.turn, context.key, settings)
        need, allowed = None, usual
        if tool.needs:  # Parsing a long and hostile command can take a good part of a second.
            ask = partial(
                tool.needs, Asking(usual, record.refusals > 0, state.turn.task, settings), arguments
            )
            is_short = len(state.reply.calls[context.key.call - 1].arguments) < _SHORT_CALL
            need, allowed = ask() if is_short else await asyncio.to_thread(ask)
        context.confine(allowed)
        if state.intent:
            return None
        held_at = record.first_unapproved_call
        if held_at and held_at < context.key.call:
            raise ToolError(NOT_AFTER_A_REFUSAL)
        # Once asked for, a call has its answer from that request, whatever has been granted since.
        is_gated = need and (need.reasons or held_at)
        return (
            await self.gate.check(state, context.key, settings, need, record) if need and is_gated else None
        )

    async def _begin_checkpoint(self, context: ToolContext, state: CallState) -> None:
        try:
            await self._checkpointer.begin(state.session, context.key)
            context.is_checkpointed = True
        except CheckpointError as error:
            self.bus.publish(
                Notice(message_id=state.turn.message_id, text=f"{error} This turn cannot be undone.")
            )

    async def _attempt_stored(
        self, context: ToolContext, state: CallState, run: stored.Run, settings: Settings, rights: Policy
    ) -> ToolResult | Waiting | None:
        turn_id, limit = state.turn.message_id, context.output_limit
        with _told_to_the_model(state.reply.calls[context.key.call - 1].name):
            outcome, after = await self.store.write(stored.attempt, context.key, run, settings, rights, limit)
        await end_commands(self.store, self.environment_for, after.commands_to_end)
        for message_id in after.messages_joined:
            self.bus.publish(Joined(message_id=message_id, turn_message_id=turn_id))
        if isinstance(outcome, Waiting):
            self.bus.publish(Notice.of(turn_id, outcome))
        return outcome

    async def _record(self, context: ToolContext, state: CallState, output: Output) -> ToolResult:
        key, limit, intent = context.key, context.output_limit, context.intent
        facts = key, state.reply.calls[key.call - 1], output, limit
        is_long = len(output.text) > limit
        result, blob = await asyncio.to_thread(results.shape, *facts) if is_long else results.shape(*facts)
        runs_on = intent.handle if intent and intent.kind == "process" and not output.failed else None
        with suppress(ConflictError):
            await self.store.write(ledger.record_result, key, result, blob, runs_on)
        return result


def _output_limit(settings: Settings, state: CallState) -> int:
    """A result takes at most about a third of the window, even at one token a character."""
    try:
        window = resolve(settings, state.reply.model or "").window
    except SettingsError:
        window = settings.context_window or ASSUMED_WINDOW
    return min(_OUTPUT_LIMIT, window // 3)


async def _invoke(tool: Tool, context: ToolContext, arguments: dict[str, Any]) -> str:
    if tool.effect(arguments) is Effect.ONCE:
        await _claim_sole_attempt(context)
    with _told_to_the_model(tool.name):
        async with asyncio.timeout(tool.timeout):
            text: str = await tool.run(context, **arguments)
            return text


@contextmanager
def _told_to_the_model(name: str) -> Iterator[None]:
    """A tool's failure is its result, and does not end the turn."""
    try:
        yield
    except TimeoutError:
        raise ToolError(f"{name} did not finish in time.") from None
    except OSError as error:
        raise ToolError(
            f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
        ) from None
    except (ToolError, UnavailableError):
        raise
    except Exception as error:
        logger.exception("Tool %s failed", name)
        raise ToolError(f"{name} failed unexpectedly ({type(error).__name__}: {error}).") from None


async def _claim_sole_attempt(context: ToolContext) -> None:
    mine = Intent(kind="opaque", handle=secrets.token_hex(8))

    async def prepare() -> Intent:
        return mine

    if await context.intend(prepare) != mine:
        raise ToolError(OUTCOME_UNKNOWN)
