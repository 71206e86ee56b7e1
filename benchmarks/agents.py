"""Each agent under test, behind the few things that the measurements need of it."""

import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import psutil
import yaml

from perdure import ports
from perdure.testing import ScriptedModel

API_KEY = "benchmark-key-0123456789"
CACHE = platformdirs.user_cache_path("perdure")


class Agent:
    name: str
    api_model: str
    session_header: str
    serve_command: list[str]

    def __init__(self, folder: Path, model: ScriptedModel):
        self.folder = folder / self.name
        self.home = self.folder / "home"
        self.home.mkdir(parents=True)
        self.port = ports.usual_or_free("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "HOME": str(self.folder),
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
        }
        self.configure(model)

    def configure(self, model: ScriptedModel):
        raise NotImplementedError

    def one_shot_command(self, text: str) -> list[str]:
        raise NotImplementedError

    def stop_what_one_shot_started(self):
        pass

    def run(self, command: list[str]) -> str:
        options = {"env": self.environment, "cwd": self.folder, "stdin": subprocess.DEVNULL}
        return subprocess.run(
            command, **options, capture_output=True, text=True, check=True, timeout=120
        ).stdout

    @contextmanager
    def serving(self):
        with (self.folder / "serve.log").open("w") as log:
            self.process = psutil.Popen(
                self.serve_command, env=self.environment, cwd=self.folder, stdout=log, stderr=log
            )
        try:
            self._wait_until_healthy()
            yield self
        finally:
            self.process.terminate()
            try:
                self.process.wait(20)
            except psutil.TimeoutExpired:
                self.process.kill()

    def memory_mb(self) -> float:
        """Resident memory of the service and all its children, so Temporal is included."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_info().rss for process in family) / 1e6

    def _wait_until_healthy(self):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.1)
        raise SystemExit(f"{self.name} did not start:\n{(self.folder / 'serve.log').read_text()[-2000:]}")


class Perdure(Agent):
    name = "Perdure"
    api_model = "perdure"
    session_header = "X-Session-Id"
    program = str(Path(sys.executable).with_name("perdure"))

    def configure(self, model):
        self.serve_command = [self.program, "serve"]
        self.environment |= model.environment | {
            "PERDURE_HOME": str(self.home),
            "PERDURE_PORT": str(self.port),
            "PERDURE_API_KEY": API_KEY,
            "XDG_CACHE_HOME": str(CACHE.parent),
        }

    def one_shot_command(self, text):
        return [self.program, "run", text]

    def stop_what_one_shot_started(self):
        if json.loads(self.run([self.program, "status", "--json"]))["running"]:
            self.run([self.program, "down"])


class Hermes(Agent):
    name = "Hermes"
    api_model = "hermes-agent"
    session_header = "X-Hermes-Session-Id"
    version = "0.19.0"
    venv = CACHE / f"hermes-agent-{version}"
    program = str(venv / "bin" / "hermes")

    @classmethod
    def install(cls):
        if not (cls.venv / ".complete").exists():
            print(f"Installing Hermes Agent {cls.version} into {cls.venv}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", cls.venv], check=True)
            packages = [f"hermes-agent=={cls.version}", "aiohttp==3.14.1"]
            subprocess.run([cls.venv / "bin" / "pip", "install", "-q", *packages], check=True)
            (cls.venv / ".complete").touch()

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

    def one_shot_command(self, text):
        return [self.program, "-z", text]
