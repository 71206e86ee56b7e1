"""`serve`, `worker`, `gateway`, `down`, `status` and `ui`."""

import gc
import sys
from typing import Annotated

import typer

from perdure import task_tree
from perdure.cli.client import Client, Json
from perdure.cli.console import say, write_json, write_result, write_table
from perdure.cli.lifecycle import stop_service
from perdure.cli.sessions import AsJson
from perdure.errors import PerdureError
from perdure.home import Home, ServiceRecord

_TASKS_SHOWN = 50


def serve(background: Annotated[bool, typer.Option("--background", hidden=True)] = False) -> None:
    """Run the service in the foreground: worker, HTTP API and embedded Temporal server."""
    gc.disable()  # Collecting is a quarter of the time of the imports. The service turns it on again.
    from perdure.service.process import run_until_signalled
    from perdure.service.serve import serve

    run_until_signalled(serve(_created_home(), background=background))


def worker() -> None:
    """Run one more worker for the same database and Temporal server."""
    gc.disable()
    from perdure.service.assembly import run_worker
    from perdure.service.process import run_until_signalled

    run_until_signalled(run_worker(_created_home()))


def gateway() -> None:
    """Run one more gateway for the same database and Temporal server: HTTP API and chat channels."""
    gc.disable()
    from perdure.service.assembly import run_gateway
    from perdure.service.process import run_until_signalled

    run_until_signalled(run_gateway(_created_home()))


def down() -> None:
    """Stop the service and its Temporal server. Open turns go on when it starts again."""
    say("Stopped the service." if shut_down(Home.from_environment()) else "The service is not running.")


def shut_down(home: Home) -> bool:
    if service := home.running_service():
        home.stopped_on_purpose.touch()  # Or a command that follows a turn would start it again.
        stop_service(home, service)
    # A killed service leaves its Temporal server behind. The lock keeps a new one from adopting it now.
    if home.temporal.exists() and (lock := home.try_service_lock()):
        import asyncio

        from perdure.temporal.embedded import EmbeddedServer

        with lock:
            asyncio.run(EmbeddedServer(home).stop())
    return service is not None


def status(as_json: AsJson = False) -> None:
    """Say whether the service is running, and what each open task is doing. Starts nothing."""
    home = Home.from_environment()
    service = home.running_service()
    ready = service if service and service.url else None
    temporal = dict((ready and ready.temporal) or dict.fromkeys(["address", "namespace", "ui", "pid"]))
    work = (ready and Client().ask_if_running(ready, "/api/tasks")) or dict.fromkeys(
        ["tasks", "undelivered", "failing_jobs", "hosts_away", "channels"]
    )
    if as_json:
        where = {"pid": service and service.pid, "url": ready and ready.url, "temporal": temporal}
        write_json({"running": ready is not None, **where, "home": str(home.path), **work})
    elif ready:
        rows = [
            [
                "Service",
                f"running in the {'background' if ready.background else 'foreground'}, pid {ready.pid}",
            ],
            ["API", str(ready.url)],
            ["Temporal", f"{temporal['address']}, namespace {temporal['namespace']}"],
            *([["Temporal UI", str(temporal["ui"])]] if temporal["ui"] else []),
            ["Home", str(home.path)],
            *([each["channel"], each["trouble"] or "connected"] for each in work["channels"] or ()),
        ]
        write_table(rows)
        write_result(_describe(work))
    else:
        write_result(f"The service is {'starting' if service else 'not running'} (home {home.path}).\n")


def _describe(work: Json) -> str:
    if (tasks := work["tasks"]) is None:
        return "\nThe service does not say what it is doing; see its log.\n"
    more = f"And {len(tasks) - _TASKS_SHOWN:,} more; --json has them all.\n" * (len(tasks) > _TASKS_SHOWN)
    fates = {"failed": "was not delivered", "pending": "is being retried"}
    undelivered = "".join(
        f"A message for {each['to']}{f' from {name}' if (name := each['session']) else ''} "
        f"{fates[each['status']]}: {each['error']}\n"
        for each in work["undelivered"]
    )
    failing = "".join(
        "The job {name} of {owner} has failed {failures} time(s) in a row, and is {state}.\n".format(**job)
        for job in work["failing_jobs"]
    )
    away = "".join(f"The host {name} is away, and its sessions wait for it.\n" for name in work["hosts_away"])
    trees = task_tree.draw(tasks[:_TASKS_SHOWN]) or "No task is open.\n"
    return f"\n{trees}{more}{undelivered}{failing}{away}"


def ui() -> None:
    """Open Temporal's UI, starting the service if need be."""
    open_temporal_ui(Client().connect())


def open_temporal_ui(service: ServiceRecord, page: str = "") -> None:
    import webbrowser

    assert service.temporal is not None
    if not service.temporal["ui"]:
        raise PerdureError(
            f"This home uses the Temporal server at {service.temporal['address']}: open its own UI."
        )
    url = f"{service.temporal['ui']}/namespaces/{service.temporal['namespace']}/workflows{page}"
    write_result(url + "\n")
    if sys.stdout.isatty():
        webbrowser.open(url)


def _created_home() -> Home:
    home = Home.from_environment()
    home.create()
    return home
