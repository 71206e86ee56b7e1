"""One run: work amid faults, then calm, then a last word with every session."""

import asyncio
import random
import time
from urllib.parse import urlsplit

import aiohttp

from perdure.testing import ScriptedModel
from tests.chaos import faults
from tests.chaos.clients import Api, Chats
from tests.chaos.cluster import USUAL_LAYOUT, Cluster, cancel, until
from tests.chaos.evidence import Evidence
from tests.chaos.model import Model
from tests.chaos.workload import JOB_SECONDS, Workload
from tests.harness import PATIENCE
from tests.platforms.slack import FakeSlack


def run(logs, *, seed, turns, kills, at_once, layout=USUAL_LAYOUT, on_progress=lambda _: None):
    """Returns the evidence. The seed fixes the work and the faults, but not how they interleave."""
    evidence = Evidence()
    model = Model(evidence, random.Random(f"{seed} model"))

    async def main():
        # The one setting that is not a default, since a short run would see no second slot.
        config = {
            "channels": {"slack": slack.settings() | {"allow": "*"}},
            "cron": {"min_seconds": JOB_SECONDS},
        }
        async with (
            Cluster(layout, logs, config, server.environment) as cluster,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        ):
            api, chats = Api(http, cluster.gateway_urls), Chats(slack)
            workload = Workload(api, chats, cluster, model, evidence, seed)
            story = asyncio.create_task(work_amid_faults(cluster, workload))
            try:
                await _while_it_moves(story, workload, evidence, on_progress)
            finally:
                await cancel(story)
            evidence.chats, evidence.files = chats.as_they_stand(), cluster.files("*.marks")
            evidence.violations = [*server.violations, *slack.violations]
            for cause, count in api.retries.items():
                evidence.counts[f"HTTP retries after {cause}"] = count
            for process in filter(lambda each: each.own_exits, cluster.processes):
                evidence.counts[f"Exits of {process.name} by itself"] = process.own_exits

    async def work_amid_faults(cluster, workload):
        rng = random.Random(f"{seed} faults")
        saboteur = faults.Saboteur(cluster, workload, evidence, rng, urlsplit(slack.url).port)
        await workload.prepare(at_once)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(workload.keep_busy())
            await saboteur.carry_out(faults.plan(rng, kills), turns)
            model.is_faulty = False
            await workload.end(turns)
        await until(cluster.is_whole)
        await workload.probe()

    with ScriptedModel(model, key=None, record=False) as server, FakeSlack() as slack:
        asyncio.run(main())
    return evidence


async def _while_it_moves(story, workload, evidence, on_progress):
    """Gives up when it has stood still for long. The checker then says what is stuck."""
    progress, since = 0, time.monotonic()
    while not story.done():
        await asyncio.wait([story], timeout=1)
        on_progress(evidence)
        if (now := workload.progress + len(evidence.faults)) > progress:
            progress, since = now, time.monotonic()
        elif time.monotonic() - since > PATIENCE:
            evidence.gave_up = True
            return
