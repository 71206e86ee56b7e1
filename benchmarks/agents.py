"""Each agent under test, behind the few things that the measurements need of it."""

import json
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from benchmarks import installing
from perdure import ports
from perdure.testing import ScriptedModel

API_KEY = "benchmark-key-0123456789"


class Agent:
    """With a home of its own. As a context manager, it ends whatever it started."""

    name: str
    api_model: str
    session_header: str
    serve_command: list[str]
    workspace: Path
    """Where its tools may read."""
    skills: Path
    ready_path = "/health"
    read_tool = "read_file"
    shell_tool = "terminal"
    seconds_to_wait_for_resume = 120
    """From when the restarted service says that it is ready."""

    def __init__(self, folder: Path, model: ScriptedModel):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        self.workspace, self.skills = self.home / "workspace", self.home / "skills"
        self.port = ports.usual_or_free("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "HOME": str(folder),
            "TMPDIR": str(folder.parent),  # Shared by its homes, so that caches there stay warm.
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
        }
        self._service: subprocess.Popen | None = None
        self.configure(model)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @staticmethod
    def install():
        raise NotImplementedError

    def configure(self, model: ScriptedModel):
        raise NotImplementedError

    def one_shot_command(self, text: str, *, service_up: bool) -> list[str]:
        raise NotImplementedError

    def stop_what_one_shot_started(self):
        pass

    def finish_first_use(self):
        pass

    def chat_request(self, session: str, text: str) -> tuple[dict, dict]:
        """The headers and body for its OpenAI-compatible API."""
        headers = {"Authorization": f"Bearer {API_KEY}", self.session_header: session}
        return headers, {"model": self.api_model, "messages": [{"role": "user", "content": text}]}

    def run(self, command: list[str]) -> str:
        options = {"env": self.environment, "cwd": self.folder, "stdin": subprocess.DEVNULL}
        result = subprocess.run(command, **options, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, f"{command} failed:\n{result.stderr[-2000:]}"
        return result.stdout

    def start(self):
        """Returns once the service says that it is ready."""
        log_path = self.folder / "serve.log"
        with log_path.open("a") as log:
            self._service = subprocess.Popen(
                self.serve_command, env=self.environment, cwd=self.folder, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 180
        while self._service.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(self.url + self.ready_path, timeout=5):
                return
            time.sleep(0.1)
        raise AssertionError(f"{self.name} did not start:\n{log_path.read_text()[-2000:]}")

    def kill(self):
        """kill -9 of every process."""
        while processes := self._processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if self._service:
                self._service.wait()
            psutil.wait_procs(processes, timeout=10)

    def settle(self):
        """Waits for a quiet second, so that work left in the background is not charged to the next row."""
        for _ in range(30):
            before = self._cpu_seconds()
            time.sleep(1)
            if abs(self._cpu_seconds() - before) < 0.1:
                return

    def memory_mb(self) -> float:
        return self._total(lambda process: process.memory_info().rss) / 1e6

    def _cpu_seconds(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def _total(self, measure) -> float:
        total = 0
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def _processes(self) -> set[psutil.Process]:
        """Found by their scratch HOME, since some leave their parent: the Temporal server does."""
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                started_here = self._service is not None and process.pid == self._service.pid
                if started_here or Path(process.environ().get("HOME", "/")).is_relative_to(self.folder):
                    found |= {process, *process.children(recursive=True)}
        return found


class Perdure(Agent):
    name = "Perdure"
    api_model = "perdure"
    session_header = "X-Session-Id"
    program = str(Path(sys.executable).with_name("perdure"))
    install = staticmethod(installing.install_temporal)

    def configure(self, model):
        self.serve_command = [self.program, "serve"]
        self.workspace = self.home / "workspaces" / "owner"
        self.environment |= model.environment | {
            "PERDURE_HOME": str(self.home),
            "PERDURE_PORT": str(self.port),
            "PERDURE_API_KEY": API_KEY,
            "XDG_CACHE_HOME": str(installing.CACHE.parent),
        }

    def one_shot_command(self, text, *, service_up):
        return [self.program, "run", text]

    def stop_what_one_shot_started(self):
        if json.loads(self.run([self.program, "status", "--json"]))["running"]:
            self.run([self.program, "down"])


class Hermes(Agent):
    name = "Hermes"
    api_model = "hermes-agent"
    session_header = "X-Hermes-Session-Id"
    seconds_to_wait_for_resume = 20  # It has no code to resume a turn that came by its API.
    program = str(installing.HERMES / "bin" / "hermes")
    install = staticmethod(installing.install_hermes)

    def configure(self, model):
        self.serve_command = [self.program, "gateway", "run"]
        self.environment["HERMES_HOME"] = str(self.home)
        provider = {"provider": "custom", "default": model.name, "base_url": model.url, "api_key": model.key}
        config = {
            "model": provider | {"context_length": 200_000},
            # What would reach for the network is off, and its cap of 10 runs at once is lifted.
            "model_catalog": {"enabled": False},
            "security": {"tirith_enabled": False, "allow_lazy_installs": False},
            "gateway": {"api_server": {"max_concurrent_runs": 0}},
        }
        (self.home / "config.yaml").write_text(yaml.safe_dump(config))
        server = {"ENABLED": "true", "KEY": API_KEY, "HOST": "127.0.0.1", "PORT": self.port}
        (self.home / ".env").write_text(
            "".join(f"API_SERVER_{name}={value}\n" for name, value in server.items())
        )

    def one_shot_command(self, text, *, service_up):
        return [self.program, "-z", text]  # It has no command that goes through the service.


class OpenClaw(Agent):
    name = "OpenClaw"
    api_model = "openclaw"
    ready_path = "/readyz"
    read_tool = "read"
    shell_tool = "exec"
    program = str(installing.OPENCLAW / "bin" / "openclaw")
    install = staticmethod(installing.install_openclaw)

    def configure(self, model):
        self.serve_command = [self.program, "gateway", "run"]
        self.skills = self.workspace / "skills"
        self.environment["OPENCLAW_STATE_DIR"] = str(self.home)
        self.environment["PATH"] = f"{installing.NODE_PROGRAMS}:{self.environment['PATH']}"
        provider = {
            "baseUrl": model.url,
            "api": "openai-completions",
            "apiKey": model.key,
            "models": [{"id": model.name, "name": model.name, "contextWindow": 200_000, "maxTokens": 4096}],
        }
        defaults = {"workspace": str(self.workspace), "model": {"primary": f"scripted/{model.name}"}}
        config = {
            # What would reach for the network is off, and its cap of 8 runs at once is lifted.
            "update": {"checkOnStart": False},
            "discovery": {"mdns": {"mode": "off"}},
            "memory": {"search": {"provider": "none"}},
            "models": {"catalogRefresh": {"enabled": False}, "providers": {"scripted": provider}},
            "agents": {"defaults": defaults | {"maxConcurrent": 1000}},
            "tools": {"profile": "full"},  # As its onboarding sets it.
            "logging": {"file": str(self.folder / "openclaw.log")},
            "gateway": {
                "mode": "local",
                "bind": "loopback",
                "port": self.port,
                "auth": {"mode": "token", "token": API_KEY},
                "http": {"endpoints": {"chatCompletions": {"enabled": True}}},
            },
        }
        (self.home / "openclaw.json").write_text(json.dumps(config))

    def one_shot_command(self, text, *, service_up):
        if service_up:
            return [self.program, "agent", "--session-id", str(uuid.uuid4()), "-m", text]
        return [self.program, "agent", "exec", text]  # About twice as fast as `agent --local`.

    def finish_first_use(self):
        # A real model deletes this after its introductions. Left there, it adds 8 kB to every request.
        (self.workspace / "BOOTSTRAP.md").unlink(missing_ok=True)

    def chat_request(self, session, text):
        body = {"model": self.api_model, "user": session, "messages": [{"role": "user", "content": text}]}
        return {"Authorization": f"Bearer {API_KEY}"}, body
