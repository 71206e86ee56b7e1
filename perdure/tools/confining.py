"""Works out what a session's calls may reach, from the store and the settings."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from sqlalchemy import Connection

from perdure.credentials import fresh_masker
from perdure.home import Home
from perdure.sandbox.boundary import Boundary, Confinement
from perdure.sandbox.launch import Sandboxes
from perdure.schemas.control import StepKey
from perdure.schemas.records import Turn
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings
from perdure.store import approvals, users
from perdure.store.database import Store
from perdure.store.sessions import OWNER, Standing
from perdure.tools.shell_access import HOST

# If the owner once ran a task in one of these, hiding it from others would hide the system.
_SYSTEM = {"/", "/usr", "/usr/bin", "/usr/lib", "/usr/local", "/etc", "/var", "/opt"}


@dataclass
class Confiner:
    home: Home
    store: Store
    live: LiveSettings

    async def for_files(self, session: Standing, settings: Settings) -> Confinement:
        if self.store.is_shared:
            await fresh_masker(self.store, self.live, session.ref.owner)
        return await self._confinement(session, settings)

    async def _confinement(self, session: Standing, settings: Settings) -> Confinement:
        user, limits = session.ref.owner, settings.sandbox
        others = [] if user == OWNER else await self.store.read(users.owners_workspaces)
        boundary = Boundary(
            self.home,
            session.workspace,
            user,
            session.root_id,
            is_account_holder=user == OWNER,
            other_workspaces=tuple(
                path
                for path in others
                if path not in _SYSTEM and not Path(path).is_relative_to(self.home.path)
            ),
            extra_paths=tuple(os.path.realpath(Path(path).expanduser()) for path in limits.writable)
            * (user == OWNER),
        )
        sandboxed = limits.enabled and not isinstance(await Sandboxes.find(), str)
        is_free = not limits.enabled and is_trusted(session, settings)
        return Confinement(
            boundary, sandboxed, is_free, memory_mb=limits.memory_mb, max_processes=limits.max_processes
        )

    async def for_commands(
        self, session: Standing, turn: Turn, key: StepKey, settings: Settings
    ) -> tuple[Confinement, approvals.Record]:
        def read(db: Connection) -> tuple[approvals.Record, dict[str, str]]:
            return approvals.record_for(db, session, turn, key), users.credentials_of(db, session.ref.owner)

        record, credentials = await self.store.glance(read)
        self.live.learn_credentials(session.ref.owner, credentials.values())
        granted = [pattern.removeprefix(HOST) for pattern in record.granted if pattern.startswith(HOST)]
        hosts = (*settings.sandbox.hosts, *turn.task.hosts, *granted)
        return replace(await self._confinement(session, settings), hosts=hosts, variables=credentials), record


def is_trusted(session: Standing, settings: Settings) -> bool:
    """Turning approvals off frees only those who could have approved anything."""
    return not settings.approvals.required and settings.roles.of(session.role).approves == "all"
