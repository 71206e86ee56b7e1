"""The Temporal server that a home runs for itself, as set out in temporal-dev.yaml."""

import asyncio
import json
import logging
import os
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil
import yaml
from pydantic import BaseModel

from perdure import ports
from perdure.errors import PerdureError
from perdure.home import Home
from perdure.programs import conda_programs

logger = logging.getLogger(__name__)

_START_SECONDS = 60


class ServerConfig(BaseModel):
    conda_package: str
    server_version: str
    ip: str
    port: int
    ui_port: int
    namespace: str
    retention_days: int
    sqlite_pragmas: dict[str, str]
    dynamic_config: dict[str, Any]

    def tuning_arguments(self) -> list[str]:
        return [
            *(f"--sqlite-pragma={name}={value}" for name, value in self.sqlite_pragmas.items()),
            *(
                f"--dynamic-config-value={key}={json.dumps(value)}"
                for key, value in self.dynamic_config.items()
            ),
        ]


@cache
def server_config() -> ServerConfig:
    return ServerConfig(**yaml.safe_load((files(__package__) / "temporal-dev.yaml").read_bytes()))


async def temporal_program() -> Path:
    """A `temporal` on PATH with the pinned server version, or else our own copy."""
    config = server_config()
    if on_path := shutil.which("temporal"):
        with suppress(OSError, subprocess.SubprocessError):
            # The CLI's own version says nothing: conda-forge's build calls itself 0.0.0-DEV.
            version = subprocess.run([on_path, "--version"], capture_output=True, timeout=30).stdout
            if f"Server {config.server_version}.".encode() in version:
                return Path(on_path).absolute()
    return await conda_programs(config.conda_package) / "temporal"


class EmbeddedServer:
    """It runs apart from the service, so that it survives a crash and the next service adopts it."""

    def __init__(self, home: Home) -> None:
        self.config = server_config()
        self._home = home
        self._database_argument = f"--db-filename={home.temporal / 'temporal.db'}"
        self._log = home.logs / "temporal.log"
        self._process: psutil.Process | None = None
        self._ports = (self.config.port, self.config.ui_port)

    @property
    def address(self) -> str:
        return f"{self.config.ip}:{self._ports[0]}"

    @property
    def ui(self) -> str:
        return f"http://{self.config.ip}:{self._ports[1]}"

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> None:
        self._program = await temporal_program()
        if await self._adopt():
            return
        await self.stop()
        wanted = (self.config.port, self.config.ui_port)
        for _ in range(3):
            self._ports = (
                ports.usual_or_free(self.config.ip, wanted[0]),
                ports.usual_or_free(self.config.ip, wanted[1]),
            )
            if await self._launch():
                return
            wanted = (0, 0)  # Another home may have taken a port between our look and the launch.
        raise self._failure()

    async def keep_running(self, on_restart: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(0.2)
            if not _is_alive(self._process):
                logger.warning("The Temporal server ended; starting it again")
                # On the same ports, where the worker is already trying to reconnect.
                if not await self._launch():
                    raise self._failure()
                await on_restart()

    async def stop(self) -> None:
        """End this home's server, whoever started it."""
        for process in self._find():
            # Its orderly shutdown can take many seconds, and protects nothing that a crash would lose.
            with suppress(psutil.NoSuchProcess):
                process.kill()
            while _is_alive(process):
                await asyncio.sleep(0.01)

    def _arguments(self) -> list[str]:
        return [
            *("server", "start-dev", self._database_argument, f"--ip={self.config.ip}"),
            *(
                f"--port={self._ports[0]}",
                f"--ui-port={self._ports[1]}",
                f"--namespace={self.config.namespace}",
            ),
            *("--disable-config-file", "--log-level=error", *self.config.tuning_arguments()),
        ]

    def _find(self) -> list[psutil.Process]:
        """By the database that they were given. A file of process ids could be stale, or never written."""
        return [
            process
            for process in psutil.process_iter(["cmdline", "uids"])
            if (process.info["cmdline"] or [])[1:4] == ["server", "start-dev", self._database_argument]
            and process.info["uids"].real == os.getuid()
        ]

    async def _adopt(self) -> bool:
        orphans = self._find()
        if len(orphans) != 1 or not (self._home.temporal / "temporal.db").exists():
            return False
        self._process, arguments = orphans[0], orphans[0].info["cmdline"][1:]
        options = dict(argument.partition("=")[::2] for argument in arguments)
        self._ports = int(options.get("--port", 0)), int(options.get("--ui-port", 0))
        with suppress(psutil.Error):
            usable = arguments == self._arguments() and self._process.status() != psutil.STATUS_STOPPED
            return usable and await self._until_listening(5)
        return False

    async def _launch(self) -> bool:
        self._home.create()
        with self._log.open("wb") as log:
            self._process = psutil.Popen(
                [self._program, *self._arguments()],
                cwd=self._home.temporal,
                env={"HOME": str(self._home.temporal)},  # It has no use for our keys.
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if await self._until_listening(_START_SECONDS):
            return True
        await self.stop()
        return False

    async def _until_listening(self, seconds: float) -> bool:
        """That the port answers is not enough: it must be our process that holds it."""
        assert self._process is not None
        deadline = time.monotonic() + seconds
        while _is_alive(self._process) and time.monotonic() < deadline:
            with suppress(psutil.Error):
                held = {
                    c.laddr[1] for c in self._process.net_connections("tcp") if c.status == psutil.CONN_LISTEN
                }
                if held >= set(self._ports):
                    return True
            await asyncio.sleep(0.02)
        return False

    def _failure(self) -> PerdureError:
        errors = [line for line in self._log.read_text(errors="replace").splitlines() if "rror" in line]
        cause = errors[-1][:300] if errors else "it gave no reason"
        remedy = f"if its database is at fault, deleting {self._home.temporal} loses no work"
        return PerdureError(f"The Temporal server did not start ({cause}): see {self._log}; {remedy}.")


def _is_alive(process: psutil.Process | None) -> bool:
    if isinstance(process, psutil.Popen):
        return process.poll() is None
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
