"""Workers and gateways in their homes, Temporal and Postgres: real processes, started again when they end."""

import asyncio
import random
import signal
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from perdure import ports
from perdure.temporal.embedded import server_config, temporal_program
from tests import postgres
from tests.chaos.disks import Disks
from tests.harness import API_KEY, PATIENCE, PERDURE, clean_environment


class HomePlan(NamedTuple):
    workers: int = 0
    gateways: int = 0


USUAL_LAYOUT = (HomePlan(workers=2), HomePlan(workers=1), HomePlan(gateways=1), HomePlan(gateways=1))

_SAYS_WHEN_READY = {
    "worker": b"Perdure is working",
    "gateway": b"Perdure's gateway is at",
    "temporal": b"Metrics:",
    "postgres": b"ready to accept connections",
}


async def until(condition, every=0.1):
    while not (value := condition()):
        await asyncio.sleep(every)
    return value


class Process:
    def __init__(self, role, name, command, environment, logs):
        self.role, self.name = role, name
        self.is_ready = False
        self.own_exits = 0
        """How often it ended, once ready, without being killed."""
        self._command, self._environment, self._log = command, environment, logs / f"{name}.log"
        self._child, self._paused = None, []

    async def keep_running(self):
        try:
            while True:
                await self._run_once()
        finally:
            self.kill()
            self._child.wait()

    def kill(self):
        self._note("kill -9")
        self.is_ready = False
        self._send(signal.SIGKILL, self._freeze())

    def pause(self):
        self._note("pause")
        self._paused = self._freeze()

    def resume(self):
        self._note("resume")
        self._send(signal.SIGCONT, self._paused)

    def is_connected_to(self, port):
        with suppress(psutil.NoSuchProcess):
            return any(each.raddr and each.raddr.port == port for each in self._child.net_connections())
        return False

    async def _run_once(self):
        self._note("start")
        with self._log.open("ab") as log, self._log.open("rb") as news:
            news.seek(log.tell())
            self._child = psutil.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            said = b""
            while self._child.poll() is None and _SAYS_WHEN_READY[self.role] not in said:
                await asyncio.sleep(0.05)
                said += news.read()
        self.is_ready = has_started = self._child.poll() is None
        await until(lambda: self._child.poll() is not None)
        self.own_exits += self.is_ready
        self.is_ready = False
        self._note(f"ended with {self._child.returncode}")
        if not has_started:  # As a rule because what it needs is down.
            await asyncio.sleep(1)

    def _freeze(self):
        """Postgres is a family of processes. A worker's children are commands, which are to outlive it."""
        family = [self._child]
        self._send(signal.SIGSTOP, family)  # First, or it could fork after the listing.
        if self.role == "postgres":
            with suppress(psutil.NoSuchProcess):
                family += self._child.children()
            self._send(signal.SIGSTOP, family)
        return family

    def _send(self, number, processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _note(self, what):
        with self._log.open("a") as log:
            print(f"{time.strftime('%F %T')} === {what}", file=log)


class Cluster:
    """Each home is a disk of its own, and so is Postgres's data. The logs are on none of them."""

    def __init__(self, layout, logs, config, variables):
        self.processes, self.homes, self.gateway_urls = [], [], []
        self._layout, self._logs, self._config, self._variables = layout, logs, config, variables
        self._free_ports = _free_ports()

    async def __aenter__(self):
        async with AsyncExitStack() as self._stack, asyncio.timeout(PATIENCE * 3):
            self._folder = Path(
                self._stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-chaos-"))
            )
            self._folder.chmod(0o755)  # Postgres may be another user.
            self.disks = self._stack.enter_context(Disks())
            servers = await self._start_temporal() | await self._start_postgres()
            await until(self.is_whole)
            for number, plan in enumerate(self._layout):
                self._start_home(self._folder / f"home-{number}", plan, servers)
            await until(self.is_whole)
            self._started = self._stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._started.aclose()

    def is_whole(self):
        return all(process.is_ready for process in self.processes)

    def of_role(self, role):
        return [process for process in self.processes if process.role == role]

    def files(self, pattern):
        """The text of those that match in any workspace, by home, workspace and name."""
        return {
            (home.name, path.parent.name, path.name): path.read_text()
            for home in self.homes
            for path in self.disks.from_outside(home).glob(f"workspaces/*/{pattern}")
        }

    async def _start_temporal(self):
        port, database = next(self._free_ports), self._folder / "temporal.db"
        options = ["--headless", "--ip=127.0.0.1", f"--port={port}", f"--db-filename={database}"]
        options += ["--disable-config-file", "--log-level=error", *server_config().tuning_arguments()]
        command = [await temporal_program(), "server", "start-dev", *options]
        self._start("temporal", command, {"HOME": str(self._folder)})
        return {"TEMPORAL_ADDRESS": f"127.0.0.1:{port}"}

    async def _start_postgres(self):
        self.postgres_disk = self._folder / "postgres"
        self.disks.add(self.postgres_disk)
        programs, port, data = await postgres.programs(), next(self._free_ports), self.postgres_disk / "data"
        enter = self.disks.enter(postgres.USER)
        subprocess.run(
            [*enter, programs / "initdb", "-D", data, *postgres.INITDB_OPTIONS],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        options = ["-D", data, "-p", str(port), "-h", "127.0.0.1", "-k", "", "-c", "max_wal_size=128MB"]
        # A killed server leaves its shared memory behind, unless that is files on its own disk.
        options += ["-c", "dynamic_shared_memory_type=mmap"]
        self._start("postgres", [*enter, programs / "postgres", *options], clean_environment())
        return {"PERDURE_DATABASE_URL": f"postgresql://perdure@127.0.0.1:{port}/postgres"}

    def _start_home(self, home, plan, servers):
        self.homes.append(home)
        self.disks.add(home)
        self.disks.from_outside(home / "config.yaml").write_text(yaml.safe_dump(self._config))
        shared = clean_environment() | self._variables | servers
        shared |= {"PERDURE_HOME": str(home), "PERDURE_API_KEY": API_KEY}
        for role in ["worker"] * plan.workers + ["gateway"] * plan.gateways:
            own = {"OPENAI_API_KEY": self._next_name(role)}  # So the model knows who is calling.
            if role == "gateway":
                own["PERDURE_PORT"] = str(next(self._free_ports))
                self.gateway_urls.append(f"http://127.0.0.1:{own['PERDURE_PORT']}")
            self._start(role, [*self.disks.enter(), PERDURE, role], shared | own)

    def _next_name(self, role):
        return f"{role}-{len(self.of_role(role))}"

    def _start(self, role, command, environment):
        self.processes.append(
            process := Process(role, self._next_name(role), command, environment, self._logs)
        )
        self._stack.push_async_callback(cancel, asyncio.create_task(process.keep_running()))


async def cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def _free_ports():
    """Below those that the kernel hands out, so that nobody is given one while its process is down."""
    for port in random.sample(range(20_000, 32_000), 1000):
        if ports.usual_or_free("127.0.0.1", port) == port:
            yield port
