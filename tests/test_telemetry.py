"""Metrics and traces, as Prometheus and an OTLP collector get them."""

import gzip
import re
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client.parser import text_string_to_metric_families

from perdure import ports
from perdure.testing import Reply, call
from tests.harness import API_KEY, Install, wait_for
from tests.job import Held, is_child


@pytest.fixture
def collector():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.raw += (
                body := gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            )
            is_otlp = (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans if is_otlp else ():
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200 if is_otlp else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans, server.raw = [], b""
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_a_turn_is_one_trace_across_a_crash_and_neither_that_nor_a_metric_holds_content(
    tmp_path, temporal_address, collector
):
    port, held = ports.usual_or_free("127.0.0.1", 0), Held(call("delegate_task", goal="Private goal."))
    variables = {
        "TEMPORAL_ADDRESS": temporal_address,
        "PERDURE_METRICS_PORT": str(port),
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    answer = Reply("Private answer.", usage={"prompt_tokens": 900, "completion_tokens": 7})

    async def script(request):
        if is_child(request) or request.step == 4:
            return answer
        steps = [call("read_file", path="private-file"), None, call("private_invention")]
        return steps[request.step - 1] or await held(request)

    with Install(tmp_path, **variables) as install:
        install.model.script = script
        install.serve()
        install.ok("run", "--detach", "-s", "private-name", "Private question.")
        held.wait_until_asked()
        wait_for(lambda: len(collector.spans) == 2)
        install.kill(worker=True)
        held.release()
        install.serve()
        assert install.ok("attach", "private-name") == "Private answer.\n"
        wait_for(lambda: sum(span.name == "invoke_agent perdure" for span in collector.spans) == 2)

        member = install.request(API_KEY, "POST", "/api/users", {"name": "ann"})[1]["api_key"]
        assert [install.request(key, "GET", "/metrics")[0] for key in ("wrong", member)] == [401, 403]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            text = response.read().decode()
        model = install.model.name

    child, turn = (span for span in collector.spans if not span.parent_span_id)
    steps = [span for span in collector.spans if span.parent_span_id == turn.span_id]
    assert {span.trace_id for span in steps} == {turn.trace_id} != {child.trace_id}
    assert [(link.trace_id, link.span_id) for link in child.links] == [(turn.trace_id, turn.span_id)]
    tools = [span.name.removeprefix("execute_tool ") for span in steps if span.name != f"chat {model}"]
    assert list(dict.fromkeys(tools)) == ["read_file", "delegate_task", "unknown"]
    assert len(steps) - len(tools) == 4 and turn.start_time_unix_nano < steps[0].start_time_unix_nano
    assert steps[1].status.code == Status.STATUS_CODE_ERROR and attributes(steps[1])["error.type"]
    assert steps[-1].kind == Span.SPAN_KIND_CLIENT
    assert attributes(steps[-1])["gen_ai.usage.input_tokens"] == 900
    used = {name for span in collector.spans for name in attributes(span) if name.startswith("gen_ai.")}
    assert "gen_ai.provider.name" in used and used <= {
        v for v in vars(gen_ai_attributes).values() if isinstance(v, str)
    }

    counted = samples(text)
    assert counted["perdure_turn_seconds_count", "answered", "cli"] == 1
    assert counted["perdure_model_call_seconds_count", *sorted([model, "turn", "ok"])] == 4
    assert counted["perdure_tokens_total", *sorted([model, "input"])] > 1800
    assert counted["perdure_tool_call_seconds_count", "tool_error", "unknown"] == 1
    assert counted["perdure_http_requests_total", "/metrics", "403"] == 1
    assert counted["perdure_backlog", "turns_working"] == 0
    assert b"private" not in collector.raw.lower() and "private" not in text.lower()
    page = (Path(__file__).parent.parent / "docs/monitoring.md").read_text()
    assert set(re.findall(r"# TYPE (perdure_\w+)", text)) == set(re.findall(r"\| `(perdure_\w+)`", page))
