"""A real Postgres server for the tests, from conda-forge."""

import asyncio
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from perdure import ports
from perdure.programs import conda_programs

# Postgres refuses to run as root. Another user cannot reach root's cache, so then it goes elsewhere.
_AS_ROOT = os.geteuid() == 0
USER = "nobody" if _AS_ROOT else None
_CACHE = Path("/var/cache/perdure-tests") if _AS_ROOT else None
INITDB_OPTIONS = ("--username=perdure", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")


async def programs():
    return await conda_programs("postgresql==18.6", _CACHE)


class Postgres:
    def __enter__(self):
        self._programs = asyncio.run(programs())
        self._folder = Path(tempfile.mkdtemp(prefix="perdure-postgres-"))
        if USER:
            shutil.chown(self._folder, USER)
        self._port = ports.usual_or_free("127.0.0.1", 0)
        self._run("initdb", *INITDB_OPTIONS)
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k ''"
        self._run("pg_ctl", "start", "--wait", f"--log={self._folder}/log", f"--options={options}")

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_database(self):
        """Its URL."""
        name, server = f"test_{secrets.token_hex(4)}", f"postgresql://perdure@127.0.0.1:{self._port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._folder / "data", *arguments]
        result = subprocess.run(command, user=USER, cwd=self._folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
