"""Times routes and commands on a new home and a crowded one, on both databases.

python -m benchmarks.every_route [SESSIONS [PEOPLE]]
"""

import asyncio
import itertools
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil

from benchmarks import crowding
from perdure.store.database import Store
from perdure.testing import Reply, call
from tests.harness import API_KEY, Install
from tests.postgres import Postgres

SKILL = "---\nname: greet\ndescription: Greets people.\n---\nSay hello.\n"
READS = [
    *("/health", "/metrics", "/v1/models"),
    *(
        f"/api/sessions{tail}"
        for tail in ("?limit=50", "", "/search?q=notes", "/main/transcript", "/main/current")
    ),
    *(f"/api/usage?by={what}" for what in ("day", "session", "model")),
    *(f"/api/{name}" for name in ("tasks", "hosts", "audit", "approvals", "grants", "users", "credentials")),
    *(f"/api/{name}" for name in ("pairings", "accounts", "jobs", "jobs/nightly/runs", "proposals")),
    *(f"/api/memory{tail}" for tail in ("", "/history", "/status")),
    *(f"/api/skills{tail}" for tail in ("", "/greet", "/greet/history")),
    "/api/knowledge/search?q=notes",
]
COMMANDS = [
    *("--help", "status", "status --json", "usage", "model", "audit", "doctor", "attach main", "run Go."),
    *(f"sessions {what}" for what in ("list", "list --json", "show main", "diff main")),
    *(f"{what} list" for what in ("cron", "memory", "skills")),
]


def writes(name):
    """In an order that leaves the home as it was."""
    session, job = f"/api/sessions/{name}", f"/api/jobs/{name}"
    return [
        ("POST", "/api/sessions/main/fork", {"name": name}),
        ("POST", f"{session}/events/built", {}),
        ("POST", f"{session}/stop", {"all": True}),
        ("POST", f"{session}/drop", {}),
        ("POST", f"{session}/rewind", {}),
        ("DELETE", session, None),
        ("POST", "/api/jobs", {"name": name, "schedule": "every 9h", "kind": "reminder", "prompt": "Hi."}),
        ("PATCH", job, {"prompt": "Hello."}),
        ("POST", f"{job}/runs", {}),
        ("POST", f"{job}/pause", {}),
        ("DELETE", job, None),
        ("POST", "/api/users", {"name": name}),
        ("POST", f"/api/users/{name}/key", {}),
        ("PATCH", f"/api/users/{name}", {"disabled": True}),
        ("PUT", "/api/credentials/TOKEN", {"value": "a-long-secret"}),
        ("POST", "/api/skills/greet/pin", {}),
        ("POST", "/api/link-code", {}),
    ]


def measure(install):
    """Medians, in ms unless the name says otherwise."""
    times, names = defaultdict(list), (f"new-{time.time_ns()}-{number}" for number in itertools.count())

    def timed(name, action, *arguments):
        began = time.perf_counter()
        result = action(*arguments)
        times[name].append((time.perf_counter() - began) * 1000)
        return result

    def send(method, path, body=None, **headers):
        status, answer = install.request(API_KEY, method, path, body, **headers)
        assert status == 200, (method, path, answer)

    def turn(session):
        body = {"messages": [{"role": "user", "content": "Go."}]}
        send("POST", "/v1/chat/completions", body, **{"X-Session-Id": session})

    for _ in range(3):
        install.ok("down")
        timed("Start, until ready", install.serve)
    send("GET", "/api/memory/status")
    time.sleep(6)  # The first round of upkeep.
    times["Memory of the service (MB)"] = [psutil.Process(install.service.pid).memory_info().rss / 1e6]
    for session in itertools.islice(names, 20):
        timed("Turn, new session", turn, session)
        timed("Turn, warm", turn, session)
    for name in itertools.islice(names, 3):
        for path in READS:
            timed(f"`GET {path}`", send, "GET", path)
        for method, path, body in writes(name):
            timed(f"`{method} {path.replace(name, 'NAME')}`", send, method, path, body)
        for command in COMMANDS:
            timed(f"`perdure {command}`", install.ok, *command.split())
    return {name: median(each) for name, each in times.items()}


def furnish(install):
    (install.home.skills / "greet").mkdir(parents=True)
    (install.home.skills / "greet/SKILL.md").write_text(SKILL)
    install.serve()
    install.play(call("write_file", path="notes", content="Some notes.\n"), session="main")
    install.model.script = [Reply("Done.")]
    install.ok("cron", "add", "--name", "nightly", "every 24h", "Report.")
    install.get("/api/sessions/search?q=notes")  # So that its copies count as indexed.
    install.ok("down")


def main(sessions="100000", people="1000"):
    columns = {}
    with Postgres() as postgres:
        for size in ("new", "crowded"):
            with tempfile.TemporaryDirectory() as folder, Install(Path(folder)) as install:
                furnish(install)
                if size == "crowded":
                    with closing(asyncio.run(Store.open(None, install.home.database))) as store:
                        asyncio.run(store.write(crowding.copy_session, "main", int(sessions)))
                        asyncio.run(store.write(crowding.add_people, install.home, int(people)))
                columns[f"SQLite, {size}"] = measure(install)
                install.ok("down")
                began = time.perf_counter()
                install.ok("database", "move", postgres.new_database())
                print(f"Moving the {size} home took {time.perf_counter() - began:.1f} s.", file=sys.stderr)
                columns[f"Postgres, {size}"] = measure(install)
    print(f"| ms | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name in columns["SQLite, new"]:
        print(f"| {name} | {' | '.join(f'{column[name]:,.0f}' for column in columns.values())} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
