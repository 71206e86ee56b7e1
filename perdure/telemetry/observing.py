"""The three things that are observed: turns, model calls and tool calls."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from prometheus_client import Histogram

from perdure.schemas.control import StepKey
from perdure.schemas.messages import Usage
from perdure.schemas.records import SessionRef, Turn
from perdure.schemas.tasks import Assignment
from perdure.telemetry import metrics

logger = logging.getLogger(__name__)

TurnId = tuple[str, int]
"""A session's id and a turn's number. A trace's id is made of these, so no process has to pass it on."""

_CONVENTIONAL_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai"}


@dataclass
class Span:
    name: str
    attributes: dict[str, str | int | float]
    role: Literal["turn", "model", "tool"]
    turn: TurnId | None = field(default_factory=lambda: _turn.get())
    began: float = field(default_factory=time.time)
    error: str | None = None
    """Its class, since a text could quote the conversation."""
    caused_by: TurnId | None = None


_turn: ContextVar[TurnId | None] = ContextVar("turn", default=None)
_exporters: list[Callable[[Span], None]] = []


@contextmanager
def tracing() -> Iterator[None]:
    """On if OpenTelemetry's own variables name a collector."""
    if not any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT")):
        yield
        return
    try:
        from perdure.telemetry.traces import Traces
    except ImportError:  # No error, since the variable may be meant for other programs.
        logger.warning("No traces are sent, since the extra `otel` is not installed")
        yield
        return
    _exporters.append((traces := Traces()).export)
    try:
        yield
    finally:
        _exporters.clear()
        traces.close()


def enter_turn(key: StepKey) -> None:
    """For the rest of the running task."""
    _turn.set((key.session, key.turn))


def turn_ended(session: SessionRef, turn: Turn, assignment: Assignment | None) -> None:
    assert turn.outcome is not None
    status, used = turn.outcome.status, turn.outcome.usage
    metrics.TURN_SECONDS.labels(session.channel, status).observe(max(time.time() - turn.started_at, 0))
    facts = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "perdure", **_tokens(used)}
    facts |= {"perdure.channel": session.channel, "perdure.turn": turn.number, "perdure.status": status}
    error = status if status in ("failed", "timed out") else None
    parent = (assignment.call.session, assignment.call.turn) if assignment else None
    _export(
        Span("invoke_agent perdure", facts, "turn", (session.id, turn.number), turn.started_at, error, parent)
    )


@contextmanager
def model_call(provider: str, model: str, purpose: str) -> Iterator[Span]:
    facts: dict[str, str | int | float] = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    facts |= {
        "gen_ai.provider.name": _CONVENTIONAL_PROVIDERS.get(provider, provider),
        "perdure.purpose": purpose,
    }
    with _timed(Span(f"chat {model}", facts, "model"), metrics.MODEL_SECONDS, model, purpose) as span:
        yield span


def count_usage(span: Span, model: str, used: Usage) -> None:
    span.attributes |= _tokens(used)
    for kind, count in (
        ("input", used.prompt_tokens),
        ("cached", used.cached_tokens),
        ("output", used.completion_tokens),
    ):
        metrics.TOKENS.labels(model, kind).inc(max(count, 0))
    if used.cost and used.cost > 0:
        metrics.DOLLARS.labels(model).inc(used.cost)


@contextmanager
def tool_call(name: str, key: StepKey) -> Iterator[Span]:
    enter_turn(key)
    facts: dict[str, str | int | float] = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    facts |= {"gen_ai.tool.type": "function", "gen_ai.tool.call.id": key.label}
    with _timed(Span(f"execute_tool {name}", facts, "tool"), metrics.TOOL_SECONDS, name) as span:
        yield span


@contextmanager
def _timed(span: Span, histogram: Histogram, *labels: str) -> Iterator[Span]:
    try:
        yield span
    except (Exception, asyncio.CancelledError) as error:
        span.error = span.error or type(error).__name__
        raise
    finally:
        histogram.labels(*labels, span.error or "ok").observe(max(time.time() - span.began, 0))
        _export(span)


def _tokens(used: Usage) -> dict[str, str | int | float]:
    return {
        "gen_ai.usage.input_tokens": used.prompt_tokens,
        "gen_ai.usage.output_tokens": used.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": used.cached_tokens,
    }


def _export(span: Span) -> None:
    for export in _exporters:
        export(span)
