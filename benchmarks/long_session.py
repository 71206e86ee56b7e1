"""One session of 500 turns on a 16k window: `python -m benchmarks.long_session`."""

import tempfile
import time
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from statistics import median

from perdure.testing import Reply, call
from tests.harness import Install

TURNS = 500
WINDOW = 16_000
PROSE = "Some ordinary words about the work at hand. "


def script(request):
    """Each turn reads a 1.7 kB file and answers in 350 characters."""
    if request.purpose == "summary":
        return Reply(PROSE * 50)
    return call("read_file", path="notes") if request.messages[-1]["role"] == "user" else Reply(PROSE * 8)


def _first_and_last(seconds):
    return f"{median(seconds[:100]) * 1000:.1f} and {median(seconds[-100:]) * 1000:.1f} ms"


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Install(Path(folder), PERDURE_CONTEXT_WINDOW=str(WINDOW)) as install,
    ):
        (install.workspace / "notes").write_text("A line of notes.\n" * 100)
        install.model.script, install.model.window = script, WINDOW
        install.serve()
        client, turn_times = install.openai, []
        for number in range(TURNS):
            message, start = {"role": "user", "content": f"Turn {number}. {PROSE * 3}"}, time.perf_counter()
            client.chat.completions.create(
                model="perdure", messages=[message], extra_headers={"X-Session-Id": "long"}
            )
            turn_times.append(time.perf_counter() - start)
        history = sum(event.ByteSize() for run in install.histories("long") for event in run.events)

    requests = [request for request in install.model.requests if request.purpose == "turn"]
    steps = [
        second.received_at - first.received_at
        for first, second in zip(requests[::2], requests[1::2], strict=True)
    ]
    repeated = sum(len(commonprefix([a.raw, b.raw])) for a, b in pairwise(requests))  # noqa: RUF071
    rows = {
        "Requests refused as oversized": install.model.overflows,
        "Largest request": f"{max(request.size for request in requests) // 4:,} tokens",
        "Summaries": len(install.model.requests) - len(requests),
        "Bytes that repeat the last request's prefix": f"{repeated / sum(r.size for r in requests):.1%}",
        "Step, in the first and last 100 turns": _first_and_last(steps),
        "Turn, likewise": _first_and_last(turn_times),
        "Temporal history per step": f"{history / len(requests):,.0f} bytes",
    }
    print("| | |\n| --- | --- |", *(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
