"""What is done to a workspace from outside a turn. Any of it may be done twice, after a crash."""

import asyncio
import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from pydantic import ConfigDict

from perdure.environments import local_files
from perdure.environments.base import EnvironmentFor, Span
from perdure.environments.ending import end_commands
from perdure.environments.local import LocalEnvironment
from perdure.environments.local_history import LocalHistory
from perdure.errors import UsageError
from perdure.home import Home
from perdure.safety import context_files
from perdure.schemas.base import Schema
from perdure.schemas.records import Workspace
from perdure.store import checkpoints, turns
from perdure.store.database import Store
from perdure.store.stops import Commands

T = TypeVar("T")


@dataclass
class Here:
    home: Home
    store: Store

    @cached_property
    def environment_for(self) -> EnvironmentFor:
        return partial(LocalEnvironment, self.home)


class Chore(Schema, Generic[T]):
    """Its result is text or nothing, and it fails with a PerdureError."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")
    can_wait: ClassVar[bool] = False
    """If its host is away, it is left to be done when that is back."""
    workspace: Workspace

    async def do(self, here: Here) -> T:
        raise NotImplementedError


class EndCommands(Chore[None]):
    can_wait = True
    commands: Commands
    latest_turn: int
    """Of the session that was stopped. If this is done late, what that has begun since is spared."""

    async def do(self, here: Here) -> None:
        (session_id, turn), *others = self.commands
        now = await here.store.read(turns.latest, session_id)
        is_late = turn is None and now and now.number > self.latest_turn and not now.stop_requested
        earlier: Commands = [(session_id, number) for number in range(1, self.latest_turn + 1)]
        await end_commands(
            here.store, here.environment_for, [*earlier, *others] if is_late else self.commands
        )


class Erase(Chore[None]):
    """What deleted sessions have left in the home. The workspace stays."""

    can_wait = True
    root: str
    family: list[str]

    async def do(self, here: Here) -> None:
        await asyncio.gather(*(here.environment_for(each, self.workspace).erase() for each in self.family))
        host, path = self.workspace.host, self.workspace.path
        others = await here.store.read(checkpoints.in_workspace, host, path, but=self.root)
        await LocalHistory.of(here.home, path).prune(others)


class _WithHistory(Chore[str]):
    spans: list[tuple[int, int | None]]
    """An open one is taken up to now."""

    async def _closed(self, history: LocalHistory) -> list[Span]:
        now = await history.snapshot() if any(after is None for _, after in self.spans) else 0
        return [(before, now if after is None else after) for before, after in self.spans]


class Diff(_WithHistory):
    async def do(self, here: Here) -> str:
        history = LocalHistory.of(here.home, self.workspace.path)
        return await history.diff(await self._closed(history))


class Restore(_WithHistory):
    forwards: bool
    force: bool

    async def do(self, here: Here) -> str:
        history = LocalHistory.of(here.home, self.workspace.path)
        return await history.restore(await self._closed(history), forwards=self.forwards, force=self.force)


class SaveFile(Chore[str]):
    """Returns its real path. No link below the workspace is followed, since a command may have left one."""

    name: str
    data: bytes

    async def do(self, here: Here) -> str:
        path = Path(os.path.realpath(self.workspace.path), self.name)

        def save() -> None:
            make_workspace(here.home, self.workspace)
            local_files.commit(local_files.stage(f"chat-{os.getpid()}", path, self.data, 0o022))

        await asyncio.to_thread(save)
        return str(path)


class ReadNotes(Chore[str]):
    """A file at the top of the workspace that is meant for the model, under any letter case."""

    name: str

    async def do(self, here: Here) -> str:
        make_workspace(here.home, self.workspace)
        return await asyncio.to_thread(self._read, Path(self.workspace.path))

    def _read(self, folder: Path) -> str:
        texts = []
        for name in sorted(name for name in os.listdir(folder) if name.lower() == self.name.lower()):
            problems: list[str] = []
            texts.append(context_files.load_one(folder / name, folder, problems))
            if problems and not texts[-1]:
                raise UsageError(problems[0])
        return "\n".join(texts)


def make_workspace(home: Home, workspace: Workspace) -> None:
    """Only one of the home's own. A folder that the owner chose and has removed stays removed."""
    if (folder := Path(workspace.path)).parent == home.workspaces:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)


KINDS = {kind.__name__: kind for kind in (EndCommands, Erase, Diff, Restore, SaveFile, ReadNotes)}
