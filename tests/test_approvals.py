"""Approvals: durable, bound to the call, and decided only in the store."""

import json
import os
import pty

import pytest

from perdure.testing import Reply, call, calls
from tests.harness import API_KEY, events, lines, wait_for
from tests.job import in_order

RISKY = call("terminal", command="echo ran >> ran; rm -rf data")


def sh(command, **options):
    return call("terminal", command=command, **options)


def decide(job, verdict, scope="once"):
    approval = job.approval()
    assert (
        job.agent.request(API_KEY, "POST", f"/api/approvals/{approval['id']}/{verdict}", {"scope": scope})[0]
        == 200
    )
    return approval


def test_approvals_given_after_a_restart_run_each_command_once(rough):
    rough.script(in_order(call("delegate_task", goal="Clean up.", background=True), RISKY), in_order(RISKY))
    (rough.folder / "data").mkdir()
    asked = rough.run("Go.")
    assert asked.returncode == 3 and "rm -rf data" in asked.stderr and "approvals approve" in asked.stderr

    def waiting():
        return [
            each["id"] for each in rough.agent.get("/api/approvals") if each["session"].startswith(rough.name)
        ]

    wait_for(lambda: len(waiting()) == 2, "the turn's request and its subagent's")
    rough.jolt()
    assert (rough.folder / "data").exists() and not lines(rough.folder / "ran")
    for approval in waiting():
        rough.ok("approvals", "approve", approval)
    rough.wait_until_idle()
    assert lines(rough.folder / "ran") == ["ran", "ran"] and not (rough.folder / "data").exists()
    assert "already approved" in rough.cli("approvals", "deny", approval).stderr


def test_an_approval_is_for_one_call_and_a_grant_for_its_pattern(job):
    steps = [RISKY, RISKY, sh("rm -r other"), sh("rm -r a; git reset --hard"), sh("rm -r b", network=True)]
    job.script(in_order(*steps))
    job.send("Go.")
    asked = [decide(job, "approve", scope) for scope in ("once", "session", "once", "once")]
    job.answer()
    assert [each["need"]["subject"][:8] for each in asked] == [
        "echo ran",
        "echo ran",
        "rm -r a;",
        "rm -r b\n",
    ]
    job.script(in_order(RISKY))
    assert job.cli("run", "-s", f"{job.name}-2", "Go.").returncode == 3
    decide(job, "approve", "always")
    assert job.ok("run", "-s", f"{job.name}-3", "Go.") == "Done.\n"
    for grant in json.loads(job.ok("approvals", "grants", "--json")):
        assert job.agent.request(API_KEY, "DELETE", f"/api/grants/{grant['id']}")[0] == 200
    assert job.cli("run", "-s", f"{job.name}-4", "Go.").returncode == 3
    decide(job, "deny")
    job.ok("attach", f"{job.name}-4")


def test_after_a_refusal_variants_ask_too_and_three_refusals_end_the_turn(job):
    (job.folder / "data").mkdir()
    job.script(
        in_order(
            calls(RISKY, sh("touch after")), sh("ls"), sh("rmdir data"), sh("mv data /tmp"), sh("touch never")
        )
    )
    job.send("Go.")
    for _ in range(3):
        decide(job, "deny")
    ended = job.cli("attach", job.name)
    assert ended.returncode == 1 and "3 calls were refused" in ended.stderr
    assert os.listdir(job.folder) == ["data"] and len(job.requests) == 4
    assert "refused" in job.results[0] and "Not run" in job.results[1] and job.results[2].startswith("data")


def test_expiry_is_told_as_expiry_after_reminders_and_halts_what_follows(job, hook):
    job.set(approvals__days=3 / 86_400, approvals__remind_hours=1 / 3600)
    job.script(in_order(calls(RISKY, sh("touch after")), sh("touch never")))
    job.send("Go.", notify=hook.url)
    wait_for(lambda: hook.received and hook.received[-1]["event"] == "done")
    assert "has expired" in hook.received[-1]["message"] and "refused" not in job.results[0]
    assert os.listdir(job.folder) == [] and len(job.requests) == 1


def test_a_reminder_is_announced_like_the_request(job, hook):
    job.set(approvals__remind_hours=1 / 3600)
    job.script(in_order(RISKY))
    job.send("Go.", notify=hook.url)
    wait_for(lambda: any("is still needed" in each["message"] for each in hook.received))
    approval = job.approval()
    job.ok("stop", job.name)
    assert "already withdrawn" in job.cli("approvals", "approve", approval["id"]).stderr


def test_a_forged_signal_grants_nothing(job):
    job.script(in_order(RISKY))
    job.send("Go.")
    approval, workflow = job.approval(), job.task["workflow"]

    async def forge(client):
        for signal, *arguments in (["approve", approval["id"]], ["wake"], ["interrupt", 1]):
            await client.get_workflow_handle(workflow).signal(signal, *arguments)

    def has_looked_and_waits_again():
        histories = job.agent.histories(job.name)
        signal, look, timer = (
            max((event.event_id for event in events(histories, kind)), default=0)
            for kind in ("WORKFLOW_EXECUTION_SIGNALED", "MARKER_RECORDED", "TIMER_STARTED")
        )
        return signal < look < timer

    job.agent.in_temporal(forge)
    wait_for(has_looked_and_waits_again)
    assert job.approval() == approval and not lines(job.folder / "ran") and len(job.requests) == 1


def test_an_approval_does_not_follow_a_link_that_has_been_changed(job, tmp_path):
    for name in ("shown", "other"):
        (tmp_path / name).mkdir()
    (link := job.folder / "out").symlink_to(tmp_path / "shown")
    job.script(in_order(sh("touch out/file", paths=["out"])))
    job.send("Go.")
    assert str(tmp_path / "shown") in job.approval()["need"]["subject"]
    link.unlink()
    link.symlink_to(tmp_path / "other")
    decide(job, "approve")
    assert str(tmp_path / "other") in job.approval()["need"]["subject"] and not os.listdir(tmp_path / "other")
    decide(job, "approve")
    job.answer()
    assert os.listdir(tmp_path / "other") == ["file"]


def test_a_shell_in_the_background_is_no_way_round(job):
    def write(request):
        return call(
            "process", action="write", id=request.results[0].split()[-1].rstrip("."), data="rm -rf data\n"
        )

    job.script(in_order(sh("cat", background=True), write))
    job.send("Go.")
    assert job.approval()["need"]["tool"] == "process"


def test_an_approval_is_given_at_the_terminal(job):
    job.script(in_order(sh("rm -r a \x1b[2K")))
    keyboard, terminal = pty.openpty()
    follower = job.follow("Go.", stdin=terminal)
    os.write(keyboard, b"n\n")  # Typed ahead, and so no answer.
    shown = ""
    while not shown.endswith("[n]o: "):
        shown += follower.stderr.read(1)
    assert "    rm -r a \\x1b[2K\n" in shown
    os.write(keyboard, b"maybe\nY\n")
    assert follower.communicate()[0] == "Done.\n" and "[exit code" in job.results[0]
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("command", "verdict", "asks"),
    [("$PROGRAM x", "SAFE", False), ("$PROGRAM x", "Not SAFE", True), ("rm -rf x", "SAFE", True)],
)
def test_smart_approval_clears_only_what_is_merely_unclear(job, command, verdict, asks):
    job.set(approvals__smart=True)
    job.script(
        lambda request: Reply(verdict) if request.purpose == "approval" else in_order(sh(command))(request)
    )
    assert job.run("Go.").returncode == (3 if asks else 0)
    assert any(request.purpose == "approval" for request in job.requests) == command.startswith("$")


def test_the_audit_log_has_calls_approvals_and_policy_and_cannot_be_changed(install):
    install.home.config.write_text("blocked_tools: [patch]\n")
    install.model.script = in_order(call("read_file", path="planted-name"), RISKY)
    assert install.cli("run", "-s", "s", "Go.").returncode == 3
    assert "is approved" in install.ok("run", "-s", "s", "/approve")
    install.ok("attach", "s")
    install.ok("users", "add", "ann")

    def log():
        return json.loads(install.ok("audit", "--json"))

    entries = [
        (each["action"], each["target"] if each["action"] != "approval" else "", each["outcome"])
        for each in log()
    ]
    assert entries == [
        ("setting", "blocked_tools", "('patch',)"),
        ("tool", "read_file", "failed"),
        ("approval", "", "asked"),
        ("approval", "", "approved once"),
        ("tool", "terminal", "started"),
        ("tool", "terminal", "done"),
        ("add user", "ann", "member"),
        ("change user", "ann", "new key"),
    ]
    assert "planted-name" in install.ok("audit")
    install.ok("sessions", "delete", "s")
    assert len(log()) == len(entries) and b"planted-name" not in install.home.database.read_bytes()


def test_a_denial_stands_whatever_was_granted_while_the_call_waited(job):
    job.script(in_order(sh("ls", hosts=["allowed.example"])))
    job.send("Go.")
    denied = job.approval()
    job.send("Go.", f"other-{job.name}")
    [granted] = wait_for(
        lambda: [each for each in job.agent.get("/api/approvals") if each["session"] == f"other-{job.name}"]
    )
    job.ok("approvals", "approve", "--always", granted["id"])
    job.ok("approvals", "deny", denied["id"])
    job.answer()
    job.ok("attach", f"other-{job.name}")
    for grant in job.agent.get("/api/grants"):
        job.ok("approvals", "revoke", grant["id"])
    assert "refused" in job.results[0]
