"""Sends spans over OTLP. Each turn is one trace, whichever processes worked on it."""

import hashlib
import os

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from perdure import __version__
from perdure.telemetry.observing import Span, TurnId


class _Ids(RandomIdGenerator):
    """A turn's own span is made last, and must get the ids that its children have already named."""

    fixed: trace.SpanContext | None = None

    def generate_trace_id(self) -> int:
        return self.fixed.trace_id if self.fixed else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.fixed.span_id if self.fixed else super().generate_span_id()


class Traces:
    def __init__(self) -> None:
        service = {
            "service.name": os.environ.get("OTEL_SERVICE_NAME") or "perdure",
            "service.version": __version__,
        }
        self._ids = _Ids()
        self._provider = TracerProvider(resource=Resource.create(service), id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("perdure", __version__)

    def export(self, span: Span) -> None:
        turn = span.turn and self._context_of(span.turn)
        self._ids.fixed = turn if span.role == "turn" else None
        parent = trace.NonRecordingSpan(turn) if turn and span.role != "turn" else trace.INVALID_SPAN
        made = self._tracer.start_span(
            span.name,
            trace.set_span_in_context(parent, Context()),
            trace.SpanKind.CLIENT if span.role == "model" else trace.SpanKind.INTERNAL,
            span.attributes | ({"gen_ai.conversation.id": span.turn[0]} if span.turn else {}),
            [trace.Link(self._context_of(span.caused_by))] if span.caused_by else None,
            int(span.began * 1e9),
        )
        if span.error:
            made.set_attribute("error.type", span.error)
            made.set_status(trace.StatusCode.ERROR)
        made.end()

    def close(self) -> None:
        self._provider.shutdown()

    def _context_of(self, turn: TurnId) -> trace.SpanContext:
        digest = hashlib.sha256(f"{turn[0]} {turn[1]}".encode()).digest()
        trace_id, span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
        is_sampled = self._provider.sampler.should_sample(Context(), trace_id, "").decision.is_sampled()  # type: ignore[no-untyped-call]
        flags = trace.TraceFlags(trace.TraceFlags.SAMPLED * is_sampled)
        return trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=flags)
