"""Measures Perdure beside Hermes Agent and OpenClaw in one run: `python -m benchmarks.compare`."""

import argparse
import asyncio
import sys
import time
import traceback
from pathlib import Path

import aiohttp

from benchmarks.agents import Agent, Hermes, OpenClaw, Perdure
from benchmarks.installing import install_skills
from benchmarks.isolation import run_again_isolated, scratch_folder
from benchmarks.rows import FAILED, GROUPS, ROWS, Row, cell, table
from benchmarks.tasks import Tasks
from benchmarks.workloads import BURST_SECONDS, Figure, Workloads
from perdure.testing import ScriptedModel

AGENTS = {kind.name.lower(): kind for kind in (Perdure, Hermes, OpenClaw)}


async def measure_row(row: Row, work: Workloads) -> Figure:
    start = time.monotonic()
    try:
        if row.needs_service:
            await work.serve()
        figure = await row.measure(work)
    except Exception:  # One agent's failure must not cost the rest of the run.
        traceback.print_exc()
        figure = FAILED
    progress = f"{work.agent.name}: {row.title}: {cell(figure)} [took {time.monotonic() - start:.0f} s]"
    print(progress, file=sys.stderr)
    return figure


async def measure(kinds: list[type[Agent]], keys: list[str], scratch: Path, *, quick: bool):
    """A group at a time, so that the figures of a row are taken close together on a machine that drifts."""
    figures: dict[str, dict[str, Figure]] = {kind.name: {} for kind in kinds}
    tasks = Tasks()
    # A connection kept open could be stale after a restart, and its failure would be charged to the agent.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=BURST_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        with ScriptedModel(tasks.script, record=False) as model:
            for number, group in enumerate(GROUPS):
                for kind in kinds:
                    with kind(scratch / kind.name / str(number), model) as agent:
                        work = Workloads(agent, tasks, http, quick=quick)
                        for key, row in group.items():
                            if key in keys:
                                figures[kind.name][key] = await measure_row(row, work)
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    who = parser.add_mutually_exclusive_group()
    who.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    who.add_argument("--alone", action="store_true", help="measure only Perdure")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--quick", action="store_true", help="too few repeats to publish")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    kinds = [Perdure] if arguments.alone else [AGENTS[name] for name in AGENTS if name in arguments.agents]
    if (scratch := scratch_folder()) is None:
        for kind in kinds:
            kind.install()
        if "skills" in arguments.rows:
            install_skills()
        return run_again_isolated()
    figures = asyncio.run(measure(kinds, arguments.rows, scratch, quick=arguments.quick))
    print(table(figures))
    return int(any(FAILED in own.values() for own in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
