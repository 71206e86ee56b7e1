"""Fetches the peers, and a set of real skills, into the user's cache."""

import asyncio
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from perdure.programs import conda_programs
from perdure.temporal.embedded import server_config

CACHE = platformdirs.user_cache_path("perdure")
HERMES_VERSION = "0.19.0"
OPENCLAW_VERSION = "2026.9.6"
NODE_VERSION = "24.16.0"
NODE_PROGRAMS = CACHE / f"nodejs-{NODE_VERSION}" / "bin"
HERMES = CACHE / f"hermes-agent-{HERMES_VERSION}"
OPENCLAW = CACHE / f"openclaw-{OPENCLAW_VERSION}"
SKILLS = CACHE / f"hermes-agent-{HERMES_VERSION}-skills"
SKILL_COUNT = 73


def install_temporal():
    asyncio.run(conda_programs(server_config().conda_package))


def install_hermes():
    def fetch():
        subprocess.run([sys.executable, "-m", "venv", HERMES], check=True)
        packages = [f"hermes-agent=={HERMES_VERSION}", "aiohttp==3.14.1"]
        subprocess.run([HERMES / "bin" / "pip", "install", "-q", *packages], check=True)

    _once(HERMES, fetch)


def install_openclaw():
    node = asyncio.run(conda_programs(f"nodejs=={NODE_VERSION}"))
    command = [node / "npm", "install", "--global", "--prefix", OPENCLAW, f"openclaw@{OPENCLAW_VERSION}"]
    environment = os.environ | {"PATH": f"{node}{os.pathsep}{os.environ['PATH']}"}
    _once(OPENCLAW, lambda: subprocess.run(command, env=environment, stdout=sys.stderr, check=True))


def install_skills():
    """Those of Hermes's source archive, which its wheel leaves out."""

    def fetch():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            download = [Path(folder, "bin", "pip"), "download", "-q", "--no-deps", "--dest", folder]
            source = ["--no-binary=hermes-agent", f"hermes-agent=={HERMES_VERSION}"]
            subprocess.run([*download, *source], check=True)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            shutil.copytree(Path(folder, f"hermes_agent-{HERMES_VERSION}", "skills"), SKILLS / "skills")

    _once(SKILLS, fetch)


def _once(folder: Path, fetch: Callable[[], object]):
    if not (folder / ".complete").exists():
        print(f"Installing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        fetch()
        (folder / ".complete").touch()
