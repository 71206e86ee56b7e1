"""The home folder, and the record by which commands find its service.

Every command imports this, so it sticks to the standard library.
"""

import fcntl
import json
import os
import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from perdure.errors import SettingsError


class ServiceRecord(NamedTuple):
    pid: int
    background: bool
    url: str | None = None
    """None until the service is ready."""
    token: str | None = None
    """Admits the owner's commands. It is not the API key, so that the key can change under them."""
    temporal: Mapping[str, str | int | None] | None = None


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().resolve()
        self.config = path / "config.yaml"
        self.dotenv = path / ".env"
        self.database = path / "perdure.db"
        self.logs = path / "logs"
        self.spool = path / "spool"
        self.checkpoints = path / "checkpoints"
        self.sandboxes = path / "sandboxes"
        self.caches = path / "caches"
        self.skills = path / "skills"
        self.learnt_skills = self.skills / "learnt"
        self.mirror_lock = path / "mirror.lock"
        self.mirror_mark = path / "mirror"
        """Names the store whose documents the home's files are."""
        self.host_file = path / "host"
        self.unit = path / "unit"
        """A link to the unit that starts the service with the machine."""
        self.workers_lock = path / "workers.lock"
        self.gateways = path / "gateways"
        self.temporal = path / "temporal"
        self.workspaces = path / "workspaces"
        self.stopped_on_purpose = path / "down"
        self._api_key = path / "api_key"
        self._lock = path / "service.lock"
        self._record = path / "service.json"

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        return cls(Path(environment.get("PERDURE_HOME") or "~/.perdure"))

    def create(self) -> None:
        try:
            for folder in (self.path, self.logs, self.spool, self.temporal):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"Cannot use {self.path} as the home: {error.strerror}.") from None

    @cached_property
    def host(self) -> str:
        """The name under which this home's workers run sessions. It outlives a container's own."""
        with self.host_file.open("a+", encoding="utf-8-sig") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if not (name := file.read().strip()):
                machine = re.sub(r"[^a-z0-9]+", "-", os.uname().nodename.lower().partition(".")[0])
                self.host_file.write_text(name := f"{machine[:24]}-{secrets.token_hex(2)}")
        if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
            raise SettingsError(f"{self.host_file} must hold 1 to 64 letters, digits and the marks _ . -")
        return name

    def rename_host(self, name: str) -> None:
        if name != self.host:
            write_privately(self.host_file, name)
            del self.host

    def generated_api_key(self) -> str:
        if not self._api_key.exists():
            write_privately(self._api_key, f"perdure-{secrets.token_urlsafe(32)}\n")
        return self._api_key.read_text(encoding="utf-8-sig").strip()

    def try_service_lock(self) -> BinaryIO | None:
        """Become this home's one service. The kernel frees the lock however the process ends."""
        lock = self._lock.open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    def write_service_record(self, record: ServiceRecord) -> None:
        write_privately(self._record, json.dumps(record._asdict()))

    def running_service(self) -> ServiceRecord | None:
        if not is_locked(self._lock, probe=fcntl.LOCK_SH):
            return None
        try:
            fields = json.loads(self._record.read_bytes())
            # For an instant after a new service takes the lock, the record is its predecessor's.
            os.kill(fields["pid"], 0)
        except (OSError, ValueError):
            return None
        return ServiceRecord(*(fields.get(name) for name in ServiceRecord._fields))


def is_locked(path: Path, *, probe: int) -> bool:
    """Whether a live process holds a lock on the file that excludes one of the kind `probe`."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, probe | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def setting_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The part of an environment that settings are read from."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(("PERDURE_", "TEMPORAL_"))
        or name.endswith("_API_KEY")
        or name == "OPENAI_BASE_URL"
    }


def write_privately(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.touch(mode=0o600)
    draft.write_bytes(text.encode())
    draft.replace(path)
