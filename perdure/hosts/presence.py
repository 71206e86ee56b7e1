"""Making this home known as a host, and showing that it is still here."""

import asyncio
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from perdure.environments.shell import UMASK, command_variables
from perdure.errors import SettingsError, UnavailableError
from perdure.home import Home, is_locked
from perdure.schemas.records import Workspace
from perdure.store import hosts
from perdure.store.database import ConflictError, Store

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 3


async def settle_name(home: Home, store: Store) -> None:
    """A SQLite file has one host, so whichever home it is put in takes over its sessions."""
    if store.is_shared:
        await store.write(hosts.start_clocks)
    elif known := await store.read(hosts.everyone):
        home.rename_host(known[0].name)


async def join(home: Home, store: Store) -> None:
    variables = command_variables(os.environ)
    workspaces = Workspace(path=str(home.workspaces), host=home.host, variables=variables, umask=UMASK)
    host = hosts.Host(home.host, workspaces, time.time() if store.is_shared else None)
    with suppress(ConflictError):  # Another of this home's workers has just done the same.
        await store.write(hosts.join, host, _machine())


@contextmanager
def among_workers(home: Home) -> Iterator[bool]:
    """Whether this is the home's only one."""
    with home.workers_lock.open("ab") as lock:
        is_alone = not is_locked(home.workers_lock, probe=fcntl.LOCK_EX)
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield is_alone


async def keep_present(home: Home, store: Store) -> NoReturn:
    machine = _machine()
    while True:
        await asyncio.sleep(_BEAT_SECONDS)
        try:
            if not await store.write_at_once(lambda db: hosts.beat(db, home.host, machine)):
                raise SettingsError(
                    f"The host {home.host} was moved, or another machine or container has started a worker "
                    f"under that name. Each needs its own home: in a copied one, delete {home.host_file}."
                )
        except UnavailableError as error:
            logger.warning("%s", error)


def _machine() -> str:
    """Equal for processes that see the same process ids, as those that share commands' spools must."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return os.uname().nodename
