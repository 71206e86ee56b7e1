"""The commands, against a service that is already running."""

import json
import os
import pty
import signal

import pytest

from perdure.testing import Reply, call
from tests.harness import PATIENCE, is_running, lines, new_name, until_exists, wait_for


def test_run_works_in_the_current_folder_and_prints_only_the_answer(agent, tmp_path):
    (tmp_path / "notes.txt").write_text("Buy milk.")
    agent.model.script = [
        Reply("Let me look.", calls=call("read_file", path="notes.txt").calls),
        lambda request: call("write_file", path="out.md", content=f"Summary: {request.last_result}"),
        Reply("Done."),
    ]
    result = agent.cli("run", "read notes.txt and write a summary to out.md", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "Done.\n")
    assert "→ write_file out.md" in result.stderr
    assert (tmp_path / "out.md").read_text() == "Summary: Buy milk."


def test_at_a_terminal_text_streams_and_escape_sequences_are_dropped(agent):
    agent.model.script = [
        Reply(chunks=[{"choices": [{"delta": {"content": "First\x1b[2J. "}}]}], chunk_delay=600)
    ]
    ours, theirs = pty.openpty()
    run = agent.start("run", "Go.", stdout=theirs)
    assert os.read(ours, 100) == b"First[2J. "
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE) == 130


def test_piped_input_joins_the_task(agent):
    agent.ok("run", "Sum", "up:", input="\ufeff一\n二\n")
    assert agent.model.requests[-1].prompt == "Sum up:\n\n一\n二\n"
    agent.ok("run", input="Only this.")
    assert agent.model.requests[-1].prompt == "Only this."


@pytest.mark.parametrize(
    ("arguments", "piped", "code", "told"),
    [
        (["run"], "", 2, "Give a task"),
        (["run", "x"], "a\0b", 2, "binary"),
        (["run", "-s", "a\nb", "x"], "", 2, "printable"),
        (["run", "-s", "", "x"], "", 2, "printable"),
        (["attach", "nobody"], "", 1, "no session named 'nobody'"),
        (["attach", ""], "", 2, "name"),
        (["sessions", "show", "../x?y"], "", 1, "no session named '../x?y'"),
        (["sessions", "delete", "nobody"], "", 1, "no session named"),
    ],
)
def test_bad_usage_is_one_sentence(agent, arguments, piped, code, told):
    result = agent.cli(*arguments, input=piped)
    assert (result.returncode, result.stdout) == (code, "")
    assert told in result.stderr and result.stderr.count("\n") == 1


def test_commands_get_the_environment_of_the_shell_that_began_the_session(agent, tmp_path):
    session = new_name()
    agent.model.script = [
        call("terminal", command='echo "${PATH%%:*} $VIRTUAL_ENV [$SECRET]"'),
        Reply("Done."),
    ]
    shell = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "VIRTUAL_ENV": str(tmp_path), "SECRET": "x"}
    for variables in (shell, {}):
        agent.ok("run", "-s", session, "Go.", env=variables)
        assert agent.model.requests[-1].results == [f"{tmp_path}/bin {tmp_path} []\n[exit code 0]"]


def test_files_get_the_umask_of_the_shell_that_began_the_session(agent, tmp_path):
    agent.model.script = [
        call("terminal", command="touch a"),
        call("write_file", path="b", content="b"),
        Reply("Done."),
    ]
    agent.ok("run", "Go.", cwd=tmp_path, umask=0o077)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in "ab"] == [0o600, 0o600]


@pytest.mark.parametrize(("sent", "survives"), [(signal.SIGINT, False), (signal.SIGHUP, True)])
def test_ctrl_c_stops_the_turn_and_a_closed_terminal_does_not(agent, tmp_path, sent, survives):
    session, pid = new_name(), tmp_path / "pid"
    agent.model.script = [
        call("terminal", command=f"echo $$ > {pid}; {until_exists(tmp_path / 'go')}"),
        Reply("Done."),
    ]
    run = agent.start("run", "-s", session, "Go.")
    wait_for(lambda: lines(pid))
    run.send_signal(sent)
    run.wait(PATIENCE)
    if survives:
        (tmp_path / "go").touch()
    assert agent.cli("attach", session).stdout == ("Done.\n" if survives else "")
    assert not is_running(int(lines(pid)[0]))


def test_detach_list_and_show(any_agent):
    any_agent.model.script = [call("terminal", command="echo seen"), Reply("Done.")]
    session = any_agent.ok("run", "--detach", "Go.").strip()
    assert any_agent.ok("attach", session) == "Done.\n"
    latest = json.loads(any_agent.ok("sessions", "list", "--json"))[0]
    assert (latest["session"], latest["turns"], latest["state"]) == (session, 1, "idle")
    assert session in any_agent.ok("sessions", "list", "--limit", "1").splitlines()[1]
    assert "[tool terminal]\nseen\n" in any_agent.ok("sessions", "show", session)
    shown = json.loads(any_agent.ok("sessions", "show", session, "--json"))
    assert [message["role"] for message in shown["messages"]] == ["user", "assistant", "tool", "assistant"]


def test_delete_ends_a_sessions_work_and_leaves_no_trace_of_its_text(any_agent, tmp_path):
    session, secret, pids = new_name(), new_name(), tmp_path / "pids"
    command = f"echo {secret}; echo $$ >> {pids}; sleep 600"
    any_agent.model.script = [
        call("terminal", command=command, background=True),
        call("terminal", command=command),
    ]
    run = any_agent.start("run", "-s", session, secret)
    wait_for(lambda: len(lines(pids)) == 2)

    def traces():
        return [
            f for f in any_agent.home.path.rglob("*") if f.is_file() and secret.encode() in f.read_bytes()
        ]

    assert traces()
    any_agent.ok("sessions", "delete", session)
    assert run.wait(PATIENCE) == 1
    assert traces() == [] and not any(is_running(int(pid)) for pid in lines(pids))
    any_agent.model.script = [Reply("New.")]
    assert any_agent.ask("Anew.", session) == "New."
    assert len(any_agent.messages(session)) == 2


def test_help_and_status_import_nothing_heavy(install):
    for command in ("--help", "status"):
        run = install.cli(command, env={"PYTHONPROFILEIMPORTTIME": "1"})
        loaded = set(run.stderr.split())
        assert "typer" in loaded and not loaded & {
            "pydantic",
            "temporalio",
            "openai",
            "sqlalchemy",
            "aiohttp",
        }
