"""Choosing the host for a new workspace, and having a chore done on whichever host has one."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from cachetools import TTLCache

from perdure.environments.shell import command_variables
from perdure.errors import CheckpointError, PerdureError, ToolError, UnavailableError, UsageError
from perdure.home import Home
from perdure.hosts.chores import KINDS, Chore, Here, make_workspace
from perdure.schemas.base import Schema, Text
from perdure.schemas.records import Workspace
from perdure.skills.format import ELSEWHERE
from perdure.store import chores, hosts
from perdure.store.database import Store

logger = logging.getLogger(__name__)

T = TypeVar("T")

Send = Callable[[str, str], Awaitable[Callable[[], Awaitable[None]]]]
"""Hands a host a chore's id. It returns a way to wait for the answer."""

_LOOK_SECONDS = 2
_STALE_SECONDS = 120
_ERRORS = {kind.__name__: kind for kind in (UsageError, CheckpointError, ToolError, PerdureError)}


class HostAwayError(PerdureError):
    """Not an outage to be waited out in silence: whoever asked is told."""

    def __init__(self, host: str) -> None:
        super().__init__(f"The workspace is on the host {host}, which does not answer.")


class _Answer(Schema):
    value: Text | None = None
    error: str | None = None
    """The name of its type. The value is then its text."""


class Hosts(Here):
    def __init__(self, home: Home, store: Store, send: Send) -> None:
        super().__init__(home, store)
        self._send = send
        self._of_user: TTLCache[str, hosts.Host] = TTLCache(10_000, _LOOK_SECONDS)

    def has(self, workspace: Workspace) -> bool:
        return workspace.host == self.home.host

    def folder_of(self, workspace: Workspace) -> Path | None:
        """None if it is another host's."""
        return Path(workspace.path) if self.has(workspace) else None

    def search_path(self, workspace: Workspace) -> str | None:
        """On which to look for the programs that skills need."""
        return workspace.variables.get("PATH") if self.has(workspace) else ELSEWHERE

    async def workspace_for(
        self, user: str, folder: Path | None, shell: Mapping[str, str], umask: int
    ) -> Workspace:
        """`folder` is one of this machine's, and is passed over if this home has no worker."""
        own = Workspace(
            path=str(folder), host=self.home.host, variables=command_variables(shell), umask=umask
        )
        if folder and await self._has_workers():
            return own
        host = await self._host_of(user)
        like = own if host.name == self.home.host else host.workspaces
        workspace = like.model_copy(update={"path": f"{host.workspaces.path}/{user}"})
        if self.has(workspace):
            make_workspace(self.home, workspace)
        return workspace

    async def home_of(self, workspace: Workspace) -> Home:
        """For naming its files to the model."""
        host = None if self.has(workspace) else await self.store.read(hosts.find, workspace.host)
        return Home(Path(host.workspaces.path).parent) if host else self.home

    async def _has_workers(self) -> bool:
        return not self.store.is_shared or await self.store.read(hosts.find, self.home.host) is not None

    async def _host_of(self, user: str) -> hosts.Host:
        if not (host := self._of_user.get(user)):
            host = await self.store.read(hosts.of_user, user) or await self.store.write(hosts.assign, user)
            # A new session need not wait for the user's own, which stays theirs.
            if host.is_away and not (other := await self.store.read(hosts.least_used)).is_away:
                host = other
            self._of_user[user] = host
        return host

    async def have_done(self, chore: Chore[T]) -> T:
        """Raises HostAwayError, unless the chore can wait."""
        if self.has(chore.workspace):
            return await self._do(chore)
        host = chore.workspace.host
        chore_id = await self.store.write(
            chores.add, host, type(chore).__name__, chore.model_dump_json().encode()
        )
        is_left = chore.can_wait  # The reconciler sees to one that is left.
        try:
            if await self._see_done(host, chore_id):
                is_left = False
        except UnavailableError:
            if not is_left:
                raise
        finally:
            stored = None if is_left else await self.store.write(chores.take, chore_id)
        if stored is None and not is_left:
            raise HostAwayError(host)
        answer = _Answer.model_validate_json(stored or b"{}")
        if answer.error:
            raise _ERRORS[answer.error](answer.value)
        return cast(T, answer.value)

    async def _see_done(self, host: str, chore_id: str) -> bool:
        until_done = await self._send(host, chore_id)
        done = asyncio.ensure_future(until_done())
        try:
            while (found := await self.store.read(hosts.find, host)) and not found.is_away:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(done), _LOOK_SECONDS)
                    return True
            return False
        finally:
            done.cancel()

    async def serve(self, chore_id: str) -> None:
        """One that another host has asked for."""
        if not (found := await self.store.read(chores.unanswered, chore_id)):
            return
        chore = KINDS[found.kind].model_validate_json(found.request)
        try:
            if not chore.can_wait and time.time() - found.asked_at > _STALE_SECONDS:
                raise HostAwayError(self.home.host)  # Whoever asked has died. Nobody expects it now.
            answer = _Answer(value=await self._do(chore))
        except UnavailableError:
            raise
        except (PerdureError, ToolError) as error:
            kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
            answer = _Answer(value=str(error), error=kind)
        except Exception:  # Or it would be tried for ever.
            logger.exception("The chore %s failed", found.kind)
            answer = _Answer(
                value="It failed on the workspace's host; see that worker's log.", error="PerdureError"
            )
        await self.store.write(chores.answer, chore_id, answer.model_dump_json().encode())

    async def _do(self, chore: Chore[T]) -> T:
        try:
            return await chore.do(self)
        except OSError as error:
            raise PerdureError(f"{error.strerror}{f': {error.filename}' * bool(error.filename)}.") from None
