"""Records the histories that test_replay.py replays: `python -m tests.record_histories LABEL`.

Run it for each release, with its version as the label, and keep the earlier files.
"""

import json
import sys
import tempfile
from pathlib import Path

from temporalio.client import WorkflowExecutionStatus

from perdure.testing import Reply, call, calls
from tests.harness import Install, wait_for
from tests.job import in_order, is_child
from tests.postgres import Postgres

FOLDER = Path(__file__).with_name("histories")


def play_scenarios(install, postgres):
    """Yields each scenario's name once it has been played in the session of that name."""
    read, search = call("read_file", path="x"), call("search_files", pattern="x")
    for _ in range(2):
        install.play(calls(read, search, call("terminal", command="true"), call("unknown")), session="turns")
    yield "turns"

    failures = iter([Reply("Busy.", status=503), Reply("No.", status=400)])
    install.model.script = lambda _: next(failures)
    install.cli("run", "-s", "failure", "Go.")
    yield "failure"

    replies = iter(
        [
            Reply("Busy.", status=429, headers={"Retry-After": "11"}),
            Reply("maximum context length", status=400),
        ]
    )
    install.model.script = lambda _: next(replies, Reply("Done."))
    install.ok("run", "-s", "parked", "Go.")
    yield "parked"

    def begin(session, seconds):
        install.model.script = [call("terminal", command=f"touch {session}; sleep {seconds}"), Reply("Done.")]
        install.ok("run", "--detach", "-s", session, "Go.")
        wait_for((install.workspace / session).exists)

    begin("stop", 60)
    install.ok("stop", "stop")
    yield "stop"

    begin("cancel", 60)
    [run] = install.runs("cancel")
    install.in_temporal(lambda client: client.get_workflow_handle(run.id).cancel())
    yield "cancel"

    begin("outage", 1)
    postgres.crash()
    wait_for(lambda: install.runs("outage")[0].search_attributes["PerdureState"] == ["waiting"])
    postgres.start()
    yield "outage"

    def delegating(request):
        if is_child(request):
            return call("wait", seconds=60) if request.prompt == "slow" else Reply("Found.")
        return in_order(
            call("delegate_task", tasks=[{"goal": "quick"}, {"goal": "slow"}], timeout=2),
            call("clarify", question="Which?"),
            call("wait", seconds=0.2),
            Reply("Too soon."),
            call("terminal", command="touch proof"),
        )(request)

    install.model.script = delegating
    install.cli("run", "-s", "long", "--until", "test -e proof", "--notify", install.model.url, "Go.")
    install.ok("run", "-s", "long", "That one.")
    yield from ("long", "long~1", "long~2")

    install.play(*(call("terminal", command=f"echo {n}") for n in range(90)), session="rollover")
    yield "rollover"


def main(label):
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres() as postgres,
        Install(
            Path(folder), PERDURE_DATABASE_URL=postgres.new_database(), PERDURE_SESSION_IDLE_SECONDS="2"
        ) as install,
    ):
        install.home.rename_host("host")
        install.serve()
        for name in play_scenarios(install, postgres):
            wait_for(lambda name=name: install.runs(name)[-1].status != WorkflowExecutionStatus.RUNNING)
            for number, history in enumerate(install.histories(name), 1):
                _save(history, f"{label}-{name.replace('~', '-child')}-{number}")

        install.ok("cron", "add", "--name", "soon", "--reminder", "in 2s", "Now.")
        install.ok("memory", "dream", "light")
        is_over = "AND ExecutionStatus = 'Completed'"
        for kind, which in [("Delivery", ""), ("Dispatch", is_over), ("Learning", is_over)]:

            async def any_history(client, query=f"WorkflowType = '{kind}' {which}"):
                run = await anext(client.list_workflows(query), None)
                return run and await client.get_workflow_handle(run.id).fetch_history()

            _save(wait_for(lambda: install.in_temporal(any_history)), f"{label}-{kind.lower()}")


def _save(history, name):
    events = (json.dumps(_anonymous(event)) for event in history.to_json_dict()["events"])
    (FOLDER / f"{name}.json").write_text('{"events": [\n' + ",\n".join(events) + "\n]}\n")


def _anonymous(value):
    """Without the recording machine's name and paths."""
    if isinstance(value, list):
        return [_anonymous(each) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {key: _anonymous(each) for key, each in value.items() if key not in ("identity", "stackTrace")}
    return kept | {"name": "sticky"} if kept.get("kind") == "TASK_QUEUE_KIND_STICKY" else kept


if __name__ == "__main__":
    main(sys.argv[1])
