"""Mixed work on several workers and gateways, amid kills, pauses, full disks and a failing model.

python -m benchmarks.chaos [--seed 1] [--turns 10000] [--kills 500]
"""

import argparse
import compileall
import pickle
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import perdure
from tests.chaos.checker import Checker
from tests.chaos.run import run

PROGRESS_SECONDS = 15
FINDINGS_SHOWN = 20


class Progress:
    def __init__(self):
        self._began = self._last = time.monotonic()

    @property
    def seconds(self):
        return round(time.monotonic() - self._began)

    def __call__(self, evidence):
        if time.monotonic() - self._last >= PROGRESS_SECONDS:
            self._last = time.monotonic()
            answered = sum(bool(message.responses) for message in evidence.messages)
            kills = sum(fault.kind.startswith("kill") for fault in evidence.faults)
            state = f"{answered} of {len(evidence.messages)} messages answered, {kills} kills"
            print(f"{self.seconds:5} s: {state}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--turns", type=int, default=10_000, help="messages from people, at least")
    parser.add_argument("--kills", type=int, default=500, help="at least 4, to reach each kind of process")
    parser.add_argument("--at-once", type=int, default=50, help="conversations")
    options = parser.parse_args()
    compileall.compile_dir(perdure.__path__[0], quiet=1)  # In case Python is told to write no bytecode.
    folder, progress = Path(tempfile.mkdtemp(prefix="perdure-chaos-logs-")), Progress()
    print(f"The logs are in {folder}", file=sys.stderr)
    evidence = run(folder, on_progress=progress, **vars(options))
    (folder / "evidence.pickle").write_bytes(pickle.dumps(evidence))
    checker = Checker(evidence)

    broken = Counter(f"**Broken: {finding.kind}**" for finding in checker.findings) or {"Broken promises": 0}
    print("| | Count |\n| --- | --- |")
    for name, count in [*sorted(checker.counts.items()), ("Seconds", progress.seconds), *broken.items()]:
        print(f"| {name} | {count:,} |")
    if findings := [f"{kind}: {detail}" for kind, detail in checker.findings]:
        (folder / "findings.txt").write_text("\n".join(findings) + "\n")
        sys.exit("\n".join([*findings[:FINDINGS_SHOWN], f"Findings, evidence and logs are kept in {folder}"]))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
