"""What a process counts for Prometheus. No label takes a value that users or models choose freely."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_QUICK = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)
_SLOW = (0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

TURN_SECONDS = Histogram(
    "perdure_turn_seconds", "Turns that have ended, waits included", ["channel", "status"], buckets=_SLOW
)
MODEL_SECONDS = Histogram(
    "perdure_model_call_seconds", "Calls of models", ["model", "purpose", "outcome"], buckets=_SLOW
)
TOKENS = Counter("perdure_tokens", "Of model calls. Input includes cached", ["model", "kind"])
DOLLARS = Counter("perdure_cost_dollars", "Of model calls with a known price", ["model"])
TOOL_SECONDS = Histogram("perdure_tool_call_seconds", "Attempts at calls", ["tool", "outcome"], buckets=_SLOW)
STORE_SECONDS = Histogram(
    "perdure_store_seconds", "Transactions, with their time in line", ["kind"], buckets=_QUICK
)
REQUESTS = Counter("perdure_http_requests", "Answered requests", ["route", "status"])
BACKLOG = Gauge("perdure_backlog", "Outstanding work in the whole store, at the scrape", ["kind"])
