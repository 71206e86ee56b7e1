"""Shell commands that outlive the worker.

A command is a spool folder, watched over by a few lines of shell in a session of their own:

    command   the source             output   standard output and error
    boot      when the host booted   input    a pipe, for background commands only
    pid       created once, by the   exit     the exit code
              supervisor that won    killed   why Perdure ended it
    alive     locked for as long as a supervisor lives
"""

import asyncio
import fcntl
import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from perdure.environments.base import CommandStatus
from perdure.environments.text import decode
from perdure.errors import ToolError
from perdure.home import is_locked
from perdure.sandbox.boundary import Confinement
from perdure.sandbox.launch import Launch, Sandboxes
from perdure.sandbox.proxying import PROXY_VARIABLES
from perdure.schemas.records import Workspace

MAX_OUTPUT_BYTES = 1 << 30
_SHORT_OUTPUT_BYTES = 1 << 16
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0

# `set -C` makes creating `pid` exclusive, so of any number of supervisors one runs the command.
# Nothing particular to the command is among the arguments, where a `pkill -f` would find it.
# The arguments are the sandbox, if there is one.
# Output goes through a pipe, because `> /dev/stderr` would truncate a file. The supervisor lives as
# long as anything holds that pipe, so a `server &` is still ours to watch and to end.
_SUPERVISOR = """
spool=$SPOOL shell=$RUN_WITH input=$INPUT mask=$MASK
unset SPOOL RUN_WITH INPUT MASK
set -C
echo $$ > "$spool/pid" || exit
trap : TERM INT HUP
{
    trap : TERM INT HUP
    (umask "$mask"; exec "$@" "$shell" /dev/fd/9 9< "$spool/command" 0<> "$input" 2>&1)
    echo $? > "$spool/exit"
} | { trap '' TERM INT HUP; command -p cat >> "$spool/output"; }
"""

_NO_PROMPTS = {"TERM": "dumb", "PAGER": "cat", "GIT_TERMINAL_PROMPT": "0", "PYTHONUNBUFFERED": "1"}
NO_WORKSPACE = Workspace(path="", host="", variables={})


class LocalCommand:
    def __init__(self, folder: Path, workspace: Workspace, confinement: Confinement | None = None) -> None:
        self.handle = folder.name
        self._folder = folder
        self._workspace = workspace
        self._confinement = confinement
        self._supervisor_ended = asyncio.Event()

    @staticmethod
    def prepare(spool: Path, label: str, source: str, *, background: bool) -> str:
        folder = spool / f"{label}-{secrets.token_hex(3)}"
        folder.mkdir(parents=True)
        (folder / "command").write_text(source + "\n", encoding="utf-8")
        (folder / "boot").write_text(str(psutil.boot_time()))
        if background:
            os.mkfifo(folder / "input")
        return folder.name

    @property
    def is_background_process(self) -> bool:
        return (self._folder / "input").exists() and (self._folder / "pid").exists()

    async def source(self) -> str:
        return self._read("command")

    async def start(self) -> None:
        # After a power cut, a missing `pid` does not prove that the command never ran.
        same_boot = abs(float(self._read("boot") or 0) - psutil.boot_time()) < 5
        if same_boot and not (self._folder / "pid").exists():
            with closing(await self._launch()) as launch:
                self._reap_when_it_ends(self._spawn_supervisor(launch))

    async def status(self) -> CommandStatus:
        running, ended, code = self.is_supervised, self._stat("exit"), self._read("exit")
        # The last output is still on its way through the pipe, unless a daemon is what holds that open.
        if running and not (code and ended and time.time() - ended.st_mtime > _GRACE_SECONDS):
            return CommandStatus("running")
        if reason := self._read("killed"):
            return CommandStatus("killed", kill_reason=reason)
        if code:
            return CommandStatus("exited", exit_code=int(code))
        return CommandStatus("lost")

    async def wait(self, seconds: float, *, from_start: bool = False) -> CommandStatus:
        pid = self._stat("pid") if from_start else None
        deadline = (pid.st_mtime if pid else time.time()) + seconds
        while (status := await self.status()).state == "running" and time.time() < deadline:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_POLL_SECONDS, deadline - time.time())):
                    await self._supervisor_ended.wait()
            self._supervisor_ended.clear()
        return status

    async def output(self, limit: int) -> str:
        if (output := self._stat("output")) and output.st_size > _SHORT_OUTPUT_BYTES:
            return await asyncio.to_thread(self._read_output, limit)
        return self._read_output(limit)

    async def send(self, text: str) -> None:
        data = text.encode()
        if (await self.status()).state != "running":
            raise ToolError("The process has ended.")
        pipe = os.open(self._folder / "input", os.O_WRONLY | os.O_NONBLOCK)
        try:
            sent = os.write(pipe, data)
        except BlockingIOError:
            sent = 0
        finally:
            os.close(pipe)
        if sent < len(data):
            raise ToolError(f"The process is not reading its input: {sent} of {len(data)} bytes were sent.")

    async def kill(self, reason: str) -> None:
        # The lock proves that the pid is still our supervisor's and has not been given to another.
        patience = time.monotonic() + _GRACE_SECONDS
        while (running := self.is_supervised) and not (pid := self._read("pid")):
            if time.monotonic() > patience:
                return
            await asyncio.sleep(0.005)
        if not running:
            return
        leader = int(pid)
        with suppress(FileNotFoundError):  # Another process is discarding it.
            (self._folder / "killed").write_text(reason)
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            _signal_session(leader, signal_number)
            patience = time.monotonic() + _GRACE_SECONDS
            while self.is_supervised and time.monotonic() < patience:
                await asyncio.sleep(0.01)

    async def discard(self) -> None:
        # Renamed first, so that a supervisor that has yet to start finds nothing to claim.
        condemned = self._folder.with_name(self.handle.removesuffix("~") + "~")
        with suppress(FileNotFoundError):
            self._folder.rename(condemned)
        await LocalCommand(condemned, self._workspace).kill("it was stopped")
        shutil.rmtree(condemned, ignore_errors=True)
        with suppress(OSError):
            condemned.parent.rmdir()  # Only if it is empty.

    def reason_to_kill(self, output_limit: int) -> str | None:
        if killed := self._stat("killed"):
            is_overdue = time.time() - killed.st_mtime > 2 * _GRACE_SECONDS
            return self._read("killed") if is_overdue and self.is_supervised else None
        output = self._stat("output")
        return (
            f"its output passed {output_limit:,} bytes" if output and output.st_size > output_limit else None
        )

    @property
    def is_supervised(self) -> bool:
        # Supervisors share the lock, so that a paused worker's late one cannot block the winner's.
        return is_locked(self._folder / "alive", probe=fcntl.LOCK_EX)

    async def _launch(self) -> Launch:
        # Proxy settings can hold passwords, so they come from the worker and are never stored with a session.
        proxies = {name: value for name, value in os.environ.items() if name.lower() in PROXY_VARIABLES}
        variables, confinement = {**proxies, **self._workspace.variables, **_NO_PROMPTS}, self._confinement
        if confinement is None:
            return Launch(variables)
        variables |= confinement.variables
        if not confinement.sandboxed:
            return Launch(variables)
        if isinstance(sandbox := await Sandboxes.find(), str):
            raise ToolError(sandbox)
        return await asyncio.to_thread(sandbox.launch, confinement, variables)

    def _spawn_supervisor(self, launch: Launch) -> subprocess.Popen[bytes]:
        variables = self._workspace.variables
        pipe = self._folder / "input"
        environment = {
            **launch.variables,
            "SPOOL": str(self._folder),
            "RUN_WITH": shutil.which("bash", path=variables.get("PATH")) or "/bin/sh",
            "MASK": f"{self._workspace.umask:03o}",
            "INPUT": str(pipe) if pipe.exists() else os.devnull,
        }
        # The supervisor holds the lock as its standard input, which the command does not inherit.
        with (self._folder / "alive").open("a+b") as alive:
            fcntl.flock(alive, fcntl.LOCK_SH)
            return subprocess.Popen(
                ["/bin/sh", "-c", _SUPERVISOR, "sh", *launch.prefix],
                pass_fds=launch.descriptors,
                cwd=self._workspace.path,
                env=environment,
                stdin=alive,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _reap_when_it_ends(self, supervisor: subprocess.Popen[bytes]) -> None:
        """Not asyncio's subprocesses, which are killed when the loop closes."""
        loop, pipe = asyncio.get_running_loop(), supervisor.stdout
        assert pipe is not None

        def reap() -> None:
            loop.remove_reader(pipe.fileno())
            pipe.close()
            supervisor.wait()
            self._supervisor_ended.set()

        loop.add_reader(pipe.fileno(), reap)  # Nothing is written to it: readable means closed.

    def _read_output(self, limit: int) -> str:
        try:
            file = (self._folder / "output").open("rb")
        except FileNotFoundError:
            return ""
        with file:
            excess = os.fstat(file.fileno()).st_size - limit
            if excess <= 0:
                return decode(file.read(limit + excess))
            head = file.read(limit // 4)
            file.seek(excess, os.SEEK_CUR)
            return f"{decode(head)}\n[{excess:,} bytes left out]\n{decode(file.read(limit - len(head)))}"

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text(encoding="utf-8").strip()
        except FileNotFoundError:
            return ""

    def _stat(self, name: str) -> os.stat_result | None:
        try:
            return (self._folder / name).stat()
        except FileNotFoundError:
            return None


def _signal_session(leader: int, number: int) -> None:
    """Not only its process group: `timeout` and shells with job control make groups of their own."""
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if pid and os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), number)


async def stop_runaway_commands(spool: Path, limit: int = MAX_OUTPUT_BYTES) -> None:
    """Those that would fill the disk, and those whose killing was cut short by a crash."""

    def runaways() -> list[tuple[LocalCommand, str]]:
        found = []
        for folder in (command for session in _entries(spool) for command in _entries(session)):
            command = LocalCommand(folder, NO_WORKSPACE)
            with suppress(OSError):
                if reason := command.reason_to_kill(limit):
                    found.append((command, reason))
        return found

    await asyncio.gather(*(command.kill(reason) for command, reason in await asyncio.to_thread(runaways)))


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
