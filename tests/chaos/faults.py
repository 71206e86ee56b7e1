"""Kills, pauses and full disks, spread evenly over the work. They overlap, except on one target."""

import asyncio
import time
from typing import NamedTuple

from tests.chaos.cluster import until
from tests.chaos.dealing import deal
from tests.chaos.evidence import Fault


class Blow(NamedTuple):
    verb: str
    role: str
    seconds: float = 0

    def __str__(self):
        return f"{self.verb} {self.role}" + f" for {self.seconds} s" * bool(self.seconds)


KILLS = {
    Blow("kill", "worker"): 60,
    Blow("kill", "gateway"): 28,
    Blow("kill", "temporal"): 6,
    Blow("kill", "postgres"): 6,
}
# A heartbeat times out after 4 s, and a channel's lease and an idle transaction after 10 s.
HOLDUPS = {
    Blow("pause", "worker", 12): 6,
    Blow("pause", "gateway", 12): 3,
    Blow("pause", "temporal", 5): 1,
    Blow("pause", "postgres", 5): 1,
    Blow("fill", "home", 4): 3,
    Blow("fill", "postgres", 4): 2,
}
BRIEF_PAUSES = {Blow("pause", "worker", 2): 4, Blow("pause", "gateway", 2): 2}
_KILLS_FOR_A_HOLDUP = 6
_LEASE_SECONDS = 10
_LAST_FEW = 10


def plan(rng, kills):
    """Given four kills, it has all of KILLS and HOLDUPS."""
    of_kills, of_holdups = deal(rng, KILLS), deal(rng, HOLDUPS)
    blows = [next(of_kills) for _ in range(kills)] + [next(of_holdups) for _ in HOLDUPS]
    more = HOLDUPS | BRIEF_PAUSES
    blows += rng.choices(list(more), list(more.values()), k=kills // _KILLS_FOR_A_HOLDUP)
    rng.shuffle(blows)
    # A long pause at the very end would overlap nothing, and a short run would be spent waiting for it.
    blows[-_LAST_FEW:] = sorted(blows[-_LAST_FEW:], key=lambda blow: blow.seconds < _LEASE_SECONDS)
    return blows


class Saboteur:
    def __init__(self, cluster, workload, evidence, rng, slack_port):
        self._cluster, self._workload, self._evidence, self._rng = cluster, workload, evidence, rng
        self._slack_port, self._afflicted = slack_port, set()

    async def carry_out(self, blows, turns):
        """Returns when the last has passed."""
        workload, share = self._workload, turns / len(blows)
        async with asyncio.TaskGroup() as ongoing:
            for number, blow in enumerate(blows):
                workload.allowance = min(turns, share * (number + 2))
                await until(lambda due=share * (number + 0.5): workload.sent >= due)
                await self._until_work_moves()
                target = self._choose(self._targets(blow))
                await until(lambda blow=blow, target=target: self._can_strike(blow, target), every=0.02)
                self._afflicted.add(target)
                fault = Fault(str(blow), target.name, time.time(), float("inf"), workload.in_flight)
                self._evidence.faults.append(fault)
                ongoing.create_task(self._strike(blow, target, fault))

    async def _until_work_moves(self):
        """A blow amid a total outage would interrupt nothing."""
        so_far = len(calls := self._evidence.calls)
        await until(lambda: len(calls) > so_far, every=0.02)
        await asyncio.sleep(self._rng.uniform(0, 0.4))

    def _targets(self, blow):
        if blow.verb == "fill":
            return self._cluster.homes if blow.role == "home" else [self._cluster.postgres_disk]
        processes = self._cluster.of_role(blow.role)
        if (blow.verb, blow.role) == ("pause", "gateway"):  # Only the one on Slack has a lease to lose.
            return [each for each in processes if each.is_connected_to(self._slack_port)] or processes
        return processes

    def _choose(self, targets):
        """One that is frozen would hold up all the faults that follow."""
        return self._rng.choice([each for each in targets if each not in self._afflicted] or targets)

    def _can_strike(self, blow, target):
        is_up = blow.verb == "fill" or target.is_ready
        return is_up and target not in self._afflicted and self._workload.in_flight

    async def _strike(self, blow, target, fault):
        if blow.verb == "kill":
            target.kill()
        elif blow.verb == "pause":
            target.pause()
            await asyncio.sleep(blow.seconds)
        else:
            await self._keep_full(target, blow.seconds)
        fault.ended = time.time()  # Before whatever a process does as it wakes.
        if blow.verb == "pause":
            target.resume()
        self._afflicted.remove(target)

    async def _keep_full(self, disk, seconds):
        disks, deadline = self._cluster.disks, time.monotonic() + seconds
        disks.shrink(disk)
        while time.monotonic() < deadline:  # What is deleted meanwhile makes room for a moment only.
            disks.fill(disk)
            if time.monotonic() > deadline - seconds / 2:  # Not at once, or no new file would be cut short.
                disks.use_up_inodes(disk)
            await asyncio.sleep(0.1)
        disks.clear(disk)
