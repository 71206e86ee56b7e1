"""Results go to standard output, progress to standard error."""

import json
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

# Text from a model, a tool or a provider must not drive the user's terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONG_LISTING = 1000


def write_result(text: str) -> None:
    sys.stdout.write(_CONTROLS.sub("", text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def say(text: str) -> None:
    print(_CONTROLS.sub("", text), file=sys.stderr, flush=True)


def write_json(value: Any) -> None:
    if isinstance(value, list) and len(value) > _LONG_LISTING:  # Indenting is several times slower.
        print("[\n" + ",\n".join(map(json.dumps, value)) + "\n]")
    else:
        print(json.dumps(value, indent=2))


def write_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    write_result("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))


def dollars(amount: float) -> str:
    return f"${amount:,.{2 if amount >= 1 else 4}f}"


def local_time(iso: str) -> str:
    return f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d %H:%M}"


def clock_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"
