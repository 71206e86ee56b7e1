"""Long sessions and large output, through the installed command: `python -m benchmarks.large_inputs`."""

import asyncio
import sysconfig
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from perdure.schemas.messages import AssistantMessage, UserMessage
from perdure.schemas.records import NewSession, Submission, Workspace
from perdure.schemas.tasks import Task
from perdure.store import inbox
from perdure.store.database import Store
from perdure.testing import Reply, call
from tests.harness import Install

MESSAGES = 10_000
STEPS = 1000


def fill(db, home, workspace):
    new = NewSession(
        name="",
        channel="cli",
        workspace=Workspace(path=str(workspace), host=home.host, variables={}),
        prompt="",
    )
    history = (UserMessage(content="A question."), AssistantMessage(content="An answer.")) * (MESSAGES // 2)
    long = new.model_copy(update={"name": "long", "history": history})
    message = UserMessage(content="Hello.")
    inbox.accept(
        db,
        Submission(
            task=Task(id="0"),
            owner="owner",
            session=long,
            message=message,
            idempotency_key=None,
            fingerprint="",
        ),
    )


def step_overhead_ms(install, session, turns):
    """From a reply to the next request, which leaves out the scripted model's reading of a long request."""
    replied_at, gaps = [], []

    def step(request):
        gaps.extend([request.received_at - replied_at[-1]] if request.step > 3 else [])
        replied_at.append(time.perf_counter())
        return (
            call("read_file", path="notes", offset=len(replied_at), limit=1)
            if request.step < 7
            else Reply("Done.")
        )

    (install.workspace / "notes").write_text("A line.\n" * 1000)
    install.model.script = step
    for _ in range(turns):
        install.ask(session=session)
    return median(gaps) * 1000


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Install(Path(folder), PERDURE_CONTEXT_WINDOW="1000000") as install,
    ):
        with closing(asyncio.run(Store.open(None, install.home.database))) as store:
            asyncio.run(store.write(fill, install.home, install.workspace))
        install.serve()
        install.ok("attach", "long")

        def row(name, *arguments, steps=(), **options):
            install.model.script = [*steps, Reply("Done.")]
            start = time.perf_counter()
            install.ok(*arguments, **options)
            print(f"| {name} | {(time.perf_counter() - start) * 1000:,.0f} |", flush=True)

        print("| Command | ms |\n| --- | --- |")
        row("`run`", "run", "Go.")
        row(f"`run` in a session of {MESSAGES:,} messages", "run", "-s", "long", "Go.")
        row("`sessions show` of that", "sessions", "show", "long")
        row(
            "`run` with 50 MB of command output",
            "run",
            "Go.",
            steps=[call("terminal", command="seq 6500000")],
        )
        on_path = {"PATH": f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"}  # So the sandbox shows them.
        search = call(
            "search_files", pattern="nothing [a-z]+ matches this", path=sysconfig.get_path("purelib")
        )
        row("`run` that searches all installed packages", "run", "Go.", steps=[search], env=on_path)
        install.model.record = False
        steps = [call("terminal", command=f"echo {number}") for number in range(STEPS - 1)]
        row(
            f"`run` of {STEPS:,} shell steps",
            "run",
            "-s",
            "steps",
            "Go.",
            steps=steps,
            env={"PERDURE_MAX_STEPS": str(STEPS)},
        )
        history = sum(event.ByteSize() for run in install.histories("steps") for event in run.events)
        print(f"\nThat turn made {history / STEPS:,.0f} bytes of Temporal history per step.")
        early, late = (step_overhead_ms(install, session, 30) for session in (None, "steps"))
        print(
            f"A read step takes {early:.1f} ms at message 10, and {late:.1f} ms after message {2 * STEPS:,}."
        )


if __name__ == "__main__":
    main()
