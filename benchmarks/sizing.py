"""What a typical turn costs a gateway, a worker, Postgres and Temporal: `python -m benchmarks.sizing`."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.tasks import Task, timed_chunks
from perdure.testing import Reply, call
from tests.conftest import temporal_server
from tests.fleet import Host
from tests.harness import Install, events, wait_for
from tests.postgres import Postgres

SESSIONS, TURNS, AT_ONCE = 40, 5, 10
READ, COMMAND = call("read_file", path="notes"), call("terminal", command="wc notes; head -40 notes")
ANSWER = Reply("A word. " * 100, chunk_delay=0.005)
SCRIPT = [READ, COMMAND, READ, COMMAND, ANSWER]


def cpu_seconds(root):
    """With its descendants, living and dead."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def actions(histories):
    """By Temporal Cloud's rules, without heartbeats. A workflow task's local activities count as one."""
    each_one = (
        "ACTIVITY_TASK_SCHEDULED",
        "TIMER_STARTED",
        "UPSERT_WORKFLOW_SEARCH_ATTRIBUTES",
        "WORKFLOW_EXECUTION_SIGNALED",
    )
    with_local_activities = sum(
        len(
            {
                each.marker_recorded_event_attributes.workflow_task_completed_event_id
                for each in events([run], "MARKER_RECORDED")
            }
        )
        for run in histories
    )
    return len(histories) + with_local_activities + sum(len(events(histories, kind)) for kind in each_one)


def first_token_ms(agent, user):
    """From the model's sending it to its reaching the gateway's client."""
    delays = []
    for _ in range(20):
        task = Task("task", "streamed", None)
        agent.model.script = lambda request, task=task: Reply(
            chunks=timed_chunks(task, request), chunk_delay=0.05
        )
        chunks = user.complete("Go.", "tokens", stream=True)
        arrivals = [time.perf_counter() for chunk in chunks if chunk.choices[0].delta.content]
        delays.append(arrivals[0] - task.first_token_sent_at)
    return median(delays) * 1000


def main():
    with Postgres() as postgres, temporal_server() as address, tempfile.TemporaryDirectory() as folder:
        shared = {"TEMPORAL_ADDRESS": address, "PERDURE_DATABASE_URL": postgres.new_database()}
        with Install(Path(folder), PERDURE_REQUESTS_PER_MINUTE="100000", **shared) as agent:
            gateway, host = agent.start_logged("gateway"), Host(agent, "east")
            host.start()
            wait_for(lambda: agent.service and host.is_here())
            user = host.user()
            user.workspace.mkdir(parents=True)
            (user.workspace / "notes").write_text("A line of notes, about as long as most are.\n" * 50)
            agent.model.script, agent.model.record = SCRIPT, False
            user.ask(session="warm-up")
            temporal = next(each for each in psutil.Process().children() if "temporal" in each.name())
            parts = {
                "Gateway": psutil.Process(gateway.pid),
                "Worker, with its sandboxes": psutil.Process(host.worker.pid),
                "Postgres, for Perdure": psutil.Process(postgres.pid),
                "Temporal's development server": temporal,
            }

            def costs():
                [(stored,)] = agent.sql("SELECT pg_database_size(current_database())")
                return {f"{name} (CPU ms)": cpu_seconds(each) * 1000 for name, each in parts.items()} | {
                    "Store (kB)": stored / 1000
                }

            def converse(number):
                for _ in range(TURNS):
                    assert "".join(
                        c.choices[0].delta.content or ""
                        for c in user.complete("Go.", f"s{number}", stream=True)
                    )

            before = costs()
            with ThreadPoolExecutor(AT_ONCE) as pool:
                list(pool.map(converse, range(SESSIONS)))
            time.sleep(6)  # For indexing.
            figures = {name: (after - before[name]) / (SESSIONS * TURNS) for name, after in costs().items()}
            histories = agent.histories(f"s{SESSIONS - 1}", user.name)
            figures["Temporal history (kB)"] = (
                sum(e.ByteSize() for run in histories for e in run.events) / TURNS / 1000
            )
            figures["Temporal actions, without heartbeats"] = actions(histories) / TURNS
            print("| | For each turn |\n| --- | --- |")
            print("\n".join(f"| {name} | {value:,.0f} |" for name, value in figures.items()))
            print(f"\nA first token reaches a gateway's client after {first_token_ms(agent, user):.1f} ms.")


if __name__ == "__main__":
    main()
