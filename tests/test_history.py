"""What Temporal holds: little, nothing private, and enough to read a run by."""

import asyncio
import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import WorkflowExecutionStatus

from perdure.testing import Reply, call
from tests.harness import events, lines, new_name, until_exists, wait_for, wait_until_gone


def history_bytes(histories):
    return sum(event.ByteSize() for history in histories for event in history.events)


@pytest.mark.long
def test_steps_take_under_3_kb_each_and_messages_sent_meanwhile_are_answered_once(install):
    """benchmarks.large_inputs runs 1,000."""
    install.model.record, steps = False, []

    def script(request):
        if request.prompt != "Long.":
            return Reply(f"Re: {request.prompt}")
        steps.append(request.step)
        return call("terminal", command=f"echo {request.step}") if request.step < 200 else Reply("Done.")

    install.model.script = script
    install.ok("run", "--detach", "--session", "long", "Long.")
    for number in range(1, 3):
        wait_for(lambda number=number: len(steps) >= number * 85)
        install.ok("run", "--detach", "--queue", "--session", "long", f"m{number}")

    assert install.ok("run", "--queue", "--session", "long", "last") == "Re: last\n"
    assert install.answers("long") == ["Done.", "Re: m1", "Re: m2", "Re: last"]
    assert steps == list(range(1, 201))
    histories = install.histories("long")
    assert len(histories) > 1
    assert history_bytes(histories) / 200 < 3000


def test_history_does_not_grow_with_the_conversation_or_with_tool_output(install):
    install.serve(env={"PERDURE_CONTEXT_WINDOW": "1000000"})
    small, large = new_name(), new_name()
    for session, text, output in [(small, "Go.", 10), (large, "word " * 200_000, 5_000_000)]:
        command = call("terminal", command=f"yes | head -c {output}")
        install.model.script = [
            command,
            *(call("read_file", path=f"missing{n}") for n in range(20)),
            Reply("Done."),
        ]
        assert install.ask(text, session) == "Done."
    assert history_bytes(install.histories(large)) < 1.3 * history_bytes(install.histories(small))


def test_no_text_reaches_temporals_database_or_the_logs(install):
    prompt, result, error, name, answer = planted = [f"planted{secrets.token_hex(6)}" for _ in range(5)]
    (install.workspace / "file").write_text(result)
    steps = [
        call("read_file", path="file"),
        call("terminal", command=f"cat file # {prompt}"),
        call(name, x=prompt),
    ]
    install.model.script = [*steps, Reply(answer)]
    assert install.ok("run", "--session", "findable-name", prompt) == f"{answer}\n"
    install.model.script = [Reply(error, status=400)]
    assert error in install.cli("run", "--session", "findable-name", prompt).stderr
    install.ok("down")

    files = [*install.home.temporal.iterdir(), *install.home.logs.iterdir()]
    stored = b"".join(file.read_bytes() for file in files if file.is_file())
    assert b"findable-name" in stored and b"read_file" in stored  # The search can find things.
    assert [text for text in [*planted, install.model.key] if text.encode() in stored] == []


def test_a_run_reads_well(install):
    install.model.script = [
        call("read_file", path="x"),
        call("terminal", command=f"touch in; {until_exists('go')}"),
        Reply("Done."),
    ]
    install.ok("run", "--detach", "--session", "report", "Go.")
    wait_for((install.workspace / "in").exists)
    [run] = install.runs("report")

    async def look(client):
        details = await client.get_workflow_handle(run.id).query(
            "__temporal_workflow_metadata", result_type=WorkflowMetadata
        )
        namespace = await client.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace="default")
        )
        return details.current_details, namespace.config.workflow_execution_retention_ttl.ToTimedelta().days

    assert install.in_temporal(look) == ("Turn 1, step 2: running `terminal`", 30)
    attributes = {
        name: values[0] for name, values in run.search_attributes.items() if name.startswith("Perdure")
    }
    assert attributes == {"PerdureChannel": "cli", "PerdureUser": "owner", "PerdureState": "working"}
    wait_for(lambda: len(events(install.histories("report"), "ACTIVITY_TASK_SCHEDULED")) == 3)
    histories = install.histories("report")
    work = sorted(
        events(histories, "ACTIVITY_TASK_SCHEDULED") + events(histories, "MARKER_RECORDED"),
        key=lambda e: e.event_id,
    )
    assert [json.loads(event.user_metadata.summary.data) for event in work][-5:] == [
        "step 1: scripted-model",
        "step 1: read_file",
        "step 2: scripted-model",
        *["step 2: terminal"] * 2,  # As a local activity, and then as an ordinary one.
    ]
    (install.workspace / "go").touch()
    wait_for(lambda: install.runs("report")[0].search_attributes["PerdureState"] == ["idle"])


def test_an_idle_session_completes_and_the_next_message_starts_it_again(install):
    install.serve(env={"PERDURE_SESSION_IDLE_SECONDS": "0.2"})
    install.ask("One.", "quiet")
    wait_for(lambda: install.runs("quiet")[-1].status == WorkflowExecutionStatus.COMPLETED)
    install.ask("Two.", "quiet")
    assert install.model.requests[-1].texts == ["One.", "Hello.", "Two."]
    wait_for(lambda: len(install.runs("quiet")) == 2)


def test_a_permanent_error_is_not_retried(agent):
    session = new_name()
    agent.model.script = [Reply("No.", status=400)]
    with pytest.raises(openai.InternalServerError):
        agent.ask(session=session)
    assert len(agent.model.requests) == 1
    assert len(events(agent.histories(session), "ACTIVITY_TASK_SCHEDULED")) == 1


def test_work_that_is_silent_for_longer_than_the_heartbeat_timeout_lives_on(agent):
    session = new_name()
    agent.model.script = [call("terminal", command="sleep 6; echo woke"), Reply("Done.", delay=6)]
    assert agent.ask(session=session) == "Done."
    assert [request.step for request in agent.model.requests] == [1, 2]
    assert agent.model.requests[-1].results == ["woke\n[exit code 0]"]


@pytest.mark.parametrize("action", ["cancel", "terminate"])
def test_cancel_and_terminate_in_temporal_mean_stop(agent, tmp_path, action):
    session, pid = new_name(), tmp_path / "pid"
    agent.model.script = [call("terminal", command=f"echo $$ > {pid}; sleep 600"), Reply("Done.")]
    agent.ok("run", "--detach", "--session", session, "Go.")
    wait_for(lambda: lines(pid))
    [run] = agent.runs(session)
    agent.in_temporal(lambda client: getattr(client.get_workflow_handle(run.id), action)())

    result = agent.cli("attach", session)
    assert (result.returncode, result.stderr) == (1, "The turn was stopped from Temporal.\n")
    wait_until_gone(int(lines(pid)[0]))
    assert len(agent.model.requests) == 1
    agent.model.script = [Reply("Back.")]
    assert agent.ask(session=session) == "Back."


def test_a_forged_interrupt_stops_nothing(agent, tmp_path):
    session, ran = new_name(), tmp_path / "ran"
    agent.model.script = [
        call("terminal", command=f"echo once >> {ran}; {until_exists(tmp_path / 'go')}"),
        Reply("Done."),
    ]
    agent.ok("run", "--detach", "--session", session, "Go.")
    wait_for(lambda: lines(ran))
    [run] = agent.runs(session)
    agent.in_temporal(lambda client: client.get_workflow_handle(run.id).signal("interrupt", 1))
    wait_for(lambda: events(agent.histories(session), "ACTIVITY_TASK_CANCEL_REQUESTED"))
    (tmp_path / "go").touch()
    assert agent.ok("attach", session) == "Done.\n"
    assert lines(ran) == ["once"]


@pytest.mark.long
def test_a_cold_worker_replays_many_sessions_at_once(install):
    held, sessions = set(), [f"s{n}" for n in range(25)]
    go_on = False

    async def script(request):
        if request.step < 12:
            return call("read_file", path=f"missing{request.step}")
        held.add(request.prompt)
        while not go_on:
            await asyncio.sleep(0.05)
        return Reply("Done.")

    install.model.script = script
    install.serve()
    with ThreadPoolExecutor(len(sessions)) as pool:
        for session in sessions:
            pool.submit(install.ask, session, session, key=session)
        wait_for(lambda: len(held) == len(sessions))
        install.kill(worker=True)
    go_on = True
    install.serve()
    assert [install.ask(session, session, key=session) for session in sessions] == ["Done."] * len(sessions)
    assert "deadlock" not in (install.home.logs / "service.log").read_text().lower()
