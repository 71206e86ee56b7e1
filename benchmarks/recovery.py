"""Seconds from kill -9 until work goes on, at each step of a turn: `python -m benchmarks.recovery`."""

import tempfile
from pathlib import Path
from statistics import median

from tests.crashes import VICTIMS, run_ordeal
from tests.harness import Install

LIMIT_SECONDS = 8


def main():
    print("| Killed | Kills | Median (s) | Worst (s) |\n| --- | --- | --- | --- |")
    for victim in VICTIMS:
        with tempfile.TemporaryDirectory() as folder, Install(Path(folder)) as install:
            ordeal = run_ordeal(install, victim)
        assert ordeal.commands_run == ordeal.last_replies[:-1], "A command was lost or repeated."
        times = ordeal.seconds_to_resume
        print(f"| {victim} | {len(times)} | {median(times):.1f} | {max(times):.1f} |", flush=True)
        assert max(times) <= LIMIT_SECONDS, f"Work must resume within {LIMIT_SECONDS} s."


if __name__ == "__main__":
    main()
