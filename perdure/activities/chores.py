"""A chore that another process has asked of this host."""

from dataclasses import dataclass

from temporalio import activity

from perdure.hosts.directory import Hosts
from perdure.schemas.control import Activity


@dataclass
class ChoreActivities:
    hosts: Hosts

    @activity.defn(name=Activity.DO_CHORE.value)
    async def do_chore(self, chore_id: str) -> None:
        await self.hosts.serve(chore_id)
