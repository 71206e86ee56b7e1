"""A home with its own scripted model, driven through the installed command and the HTTP API."""

import asyncio
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import sqlalchemy
from sqlalchemy.pool import NullPool
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

from perdure.cli.service import shut_down
from perdure.home import Home, setting_variables
from perdure.testing import Reply, ScriptedModel

PERDURE = str(Path(sys.executable).with_name("perdure"))
API_KEY = "test-key-0123456789"
UNCONFINED = {"PERDURE_SANDBOX__ENABLED": "false", "PERDURE_APPROVALS__REQUIRED": "false"}
"""For tests whose commands reach out of the workspace, or signal Perdure itself."""
FEWER_TOOLS = "memory,session_search,skills_list,skill_view,skill_manage,cronjob"
"""Blocked by tests that count on the room in a small window."""
PATIENCE = 120
"""Only there to end a hang: no test asserts how fast something is."""


def wait_for(condition, what="the condition"):
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"Gave up waiting for {what}"
        time.sleep(min(0.02 + waited / 10, 0.25))  # Looking costs the service time too.
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(*pids):
    """A process takes a moment to die of SIGKILL."""
    wait_for(lambda: not any(map(is_running, pids)), "the processes to end")


def new_name():
    return f"s-{secrets.token_hex(4)}"


def clean_environment():
    return {name: value for name, value in os.environ.items() if name not in setting_variables(os.environ)}


def lines(path):
    return path.read_text().split() if path.exists() else []


def host_pids(file):
    """Waits for a sandboxed command to write process ids to a file in its workspace, and translates them."""
    inside, found = wait_for(lambda: lines(file)), {}
    for process in psutil.process_iter(["cwd"]):
        with suppress(OSError):
            if process.info["cwd"] == str(file.parent):
                numbers = re.search("NSpid:(.*)", Path(f"/proc/{process.pid}/status").read_text())[1].split()
                found[numbers[-1]] = process.pid
    return [found[pid] for pid in inside]


def until_exists(path):
    """Shell text that holds a command until the test lets it go."""
    return f"for _ in $(seq {PATIENCE * 40}); do [ -e {path} ] && break; sleep 0.05; done"


def events(histories, kind):
    return [
        e
        for history in histories
        for e in history.events
        if e.event_type == EventType.Value(f"EVENT_TYPE_{kind}")
    ]


class Install:
    def __init__(self, folder, **variables):
        self.home = Home(folder / "home")
        self.home.create()
        self.workspace = self.home.workspaces / "owner"  # Shared by sessions from the CLI and the API.
        self.workspace.mkdir(parents=True)
        self.model = ScriptedModel([Reply("Hello.")])
        self._variables = variables
        self._children = []
        self._log = folder / "output.log"

    def __enter__(self):
        self.model.__enter__()
        own = {"PERDURE_HOME": str(self.home.path), "PERDURE_API_KEY": API_KEY, "PERDURE_PORT": "0"}
        own["PERDURE_LEARNING__ENABLED"] = "false"  # Or a review would take a turn's place in the script.
        self.environment = clean_environment() | self.model.environment | own | self._variables
        return self

    def __exit__(self, *_):
        self.home.stopped_on_purpose.touch()
        for child in self._children:
            child.kill()
            child.communicate()
        shut_down(self.home)
        self.model.__exit__()
        assert self.model.violations == []

    def start(self, *arguments, env=None, **options):
        defaults = {"cwd": self.workspace, "stdin": subprocess.DEVNULL, "text": True}
        defaults |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        variables = {
            name: value for name, value in (self.environment | (env or {})).items() if value is not None
        }
        self._children.append(subprocess.Popen([PERDURE, *arguments], env=variables, **defaults | options))
        return self._children[-1]

    def cli(self, *arguments, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        child = self.start(*arguments, **options)
        output = child.communicate(input, timeout=PATIENCE)
        self._children.remove(child)
        return subprocess.CompletedProcess(arguments, child.returncode, *output)

    def ok(self, *arguments, **options):
        result = self.cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start_logged(self, *arguments, **options):
        with self._log.open("a") as log:
            return self.start(*arguments, stdout=log, stderr=log, **options)

    def output(self):
        """Of all that was started with `start_logged`."""
        return self._log.read_text()

    def serve(self, **options):
        child = self.start_logged("serve", **options)

        def ready():
            assert child.poll() is None, self._log.read_text()
            return (service := self.home.running_service()) and service.url and service.pid == child.pid

        wait_for(ready, "the service")
        return child

    @property
    def service(self):
        return self.home.running_service()

    def kill(self, *, worker=False, server=False):
        service = self.service
        for pid in [service.pid] * worker + [service.temporal["pid"]] * server:
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda pid=pid: not is_running(pid))
        if worker:
            wait_for(lambda: (now := self.service) is None or now.pid != service.pid)

    @property
    def openai(self):
        plain = openai.DefaultHttpxClient(verify=False)  # Loading certificates costs more than a turn.
        return openai.OpenAI(
            base_url=f"{self.service.url}/v1", api_key=API_KEY, timeout=PATIENCE * 3, http_client=plain
        )

    def ask(self, text="Go.", session=None, *, key=None, **options):
        headers = {
            name: value for name, value in [("X-Session-Id", session), ("Idempotency-Key", key)] if value
        }
        messages = [{"role": "user", "content": text}]
        with self.openai as client:
            reply = client.chat.completions.create(
                model="perdure", messages=messages, extra_headers=headers, **options
            )
        return reply.choices[0].message.content

    def play(self, *steps, session=None):
        """Have the model take these steps and then answer. Returns what its tools told it."""
        self.model.script = [*steps, Reply("Done.")]
        assert self.ask(session=session) == "Done."
        return self.model.requests[-1].results

    def get(self, path):
        request = urllib.request.Request(
            self.service.url + path, headers={"Authorization": f"Bearer {API_KEY}"}
        )
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            return json.load(response)

    def request(self, key, method, path, body=None, **headers):
        """The status and the body."""
        data = None if body is None else json.dumps(body).encode()
        headers["Authorization"] = f"Bearer {key}"
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.service.url + path, data, headers, method=method)
            )
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def sql(self, statement, **values):
        """Straight to the store, as a rule to let time pass."""
        url = self.environment.get("PERDURE_DATABASE_URL") or f"sqlite:///{self.home.database}?timeout=30"
        engine = sqlalchemy.create_engine(
            url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool
        )
        with engine.begin() as db:
            result = db.execute(sqlalchemy.text(statement), values)
            return result.all() if result.returns_rows else None

    def age(self, table, column, seconds):
        self.sql(f"UPDATE {table} SET {column} = {column} - :seconds", seconds=seconds)

    def messages(self, session):
        return self.get(f"/api/sessions/{session}/transcript")["messages"]

    def answers(self, session):
        return [m["content"] for m in self.messages(session) if m["role"] == "assistant" and not m["calls"]]

    def in_temporal(self, action):
        """Run `action(client)` against this home's Temporal server."""

        async def run():
            where = self.service.temporal
            client = await Client.connect(
                where["address"], namespace=where["namespace"], data_converter=pydantic_data_converter
            )
            return await action(client)

        return asyncio.run(run())

    def runs(self, session, owner="owner"):
        """The session's workflow runs, the oldest first."""

        async def find(client):
            return [
                run async for run in client.list_workflows(f"WorkflowId STARTS_WITH '{owner}/{session}/'")
            ]

        return sorted(wait_for(lambda: self.in_temporal(find), "a run"), key=lambda run: run.start_time)

    def histories(self, session, owner="owner"):
        """Of every run, followed from the first, since the listing can lag."""
        first = self.runs(session, owner)[0]

        async def fetch(client):
            histories, run_id = [], first.run_id
            while run_id:
                histories.append(await client.get_workflow_handle(first.id, run_id=run_id).fetch_history())
                run_id = (
                    histories[-1]
                    .events[-1]
                    .workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                )
            return histories

        return self.in_temporal(fetch)
