"""Several hosts on one store: where work runs, and what happens when a host stops or is lost."""

import asyncio
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from perdure.schemas.messages import OUTCOME_UNKNOWN
from perdure.testing import Reply, call
from tests.conftest import for_this_group, temporal_server
from tests.fleet import Fleet
from tests.harness import API_KEY, PATIENCE, host_pids, lines, until_exists, wait_for, wait_until_gone
from tests.job import Held, is_child
from tests.postgres import Postgres
from tests.team import Team, echo

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.fixture
def fleet(tmp_path_factory):
    def start(stack):
        shared = {
            "TEMPORAL_ADDRESS": stack.enter_context(temporal_server()),
            "PERDURE_DATABASE_URL": stack.enter_context(Postgres()).new_database(),
            "PERDURE_REQUESTS_PER_MINUTE": "100000",
        }
        return Fleet(stack.enter_context(Team("slack", tmp_path_factory.mktemp("fleet"), **shared)))

    fleet = for_this_group("fleet", start)
    fleet.start_what_is_down()
    fleet.model.script = echo
    fleet.model.requests.clear()
    return fleet


@pytest.fixture
def meanwhile():
    pool = ThreadPoolExecutor(30)
    yield pool.submit
    pool.shutdown(wait=False)


def sh(command, **options):
    return call("terminal", command=command, **options)


def in_chat_on(fleet, host):
    person = fleet.team.person()
    person.ask("!help", "status")  # It makes the user, and no session.
    return person, host.user(person.user)


def test_users_are_spread_over_the_hosts_and_stay_with_their_files(fleet):
    fleet.model.script = [sh("echo $PWD | tee -a been"), lambda request: Reply(request.last_result)]
    keys = [fleet.agent.request(API_KEY, "POST", "/api/users", {"name": n})[1]["api_key"] for n in "ab"]
    for key in keys * 2:
        body = {"messages": [{"role": "user", "content": "Go."}]}
        assert fleet.agent.request(key, "POST", "/v1/chat/completions", body)[0] == 200
    for host in (fleet.east, fleet.west):
        [record] = host.home.workspaces.glob("[ab]/been")
        assert lines(record) == [str(record.parent)] * 2
    assert not list(fleet.agent.home.workspaces.glob("[ab]"))
    assert re.search(r"east +here +1 +2", fleet.agent.ok("hosts", "list"))


def test_a_command_beside_a_gateway_is_told_that_its_folder_is_not_the_workspace(fleet):
    run = fleet.agent.cli("run", "Hi.")
    assert run.stdout == "Re Hi.\n" and "No worker runs here, so the workspace is" in run.stderr
    other = fleet.agent.cli("run", "Hi.", env={"PERDURE_MODEL": "another"})
    assert other.returncode == 2 and "no worker would learn of it" in other.stderr


def test_text_is_streamed_from_another_process_before_the_turn_ends(fleet):
    held, long = Held(Reply("Done.")), "长文 " * 6000
    fleet.model.script = [Reply(long, calls=sh("true").calls), held]
    pieces = (
        chunk.choices[0].delta.content or "" for chunk in fleet.west.user().complete("Go.", "s", stream=True)
    )
    seen = ""
    while len(seen) < len(long.strip()):
        seen += next(pieces)
    held.release()
    assert (seen + "".join(pieces)).split() == [*long.split(), "Done."]


def test_the_workspaces_own_files_reach_the_prompt_and_its_changes_can_be_undone(fleet):
    ann = fleet.west.user()
    ann.workspace.mkdir(parents=True)
    (ann.workspace / "AGENTS.md").write_text("Write in haiku.")
    fleet.model.script = [call("write_file", path="poem", content="An old pond\n"), Reply("Done.")]
    assert ann.ask() == "Done."
    first, second = (request.messages[0]["content"] for request in fleet.model.requests)
    assert first == second and "conventions:\nWrite in haiku." in first and "\0" not in first

    assert "+An old pond" in ann.ask("/diff")
    (ann.workspace / "poem").write_text("Mine now.\n")
    with pytest.raises(openai.BadRequestError, match="poem"):
        ann.ask("/undo")
    (ann.workspace / "poem").write_text("An old pond\n")
    assert "Undid turn 1" in ann.ask("/undo") and not (ann.workspace / "poem").exists()
    assert fleet.agent.sql("SELECT * FROM chores") == []


def test_a_background_command_is_watched_stopped_and_erased_on_its_own_host(fleet):
    ann = fleet.east.user()
    fleet.model.script = [sh("echo $$ > pid; exec sleep 600", background=True), Reply("Started.")]
    assert ann.ask() == "Started."
    [pid] = host_pids(ann.workspace / "pid")
    [(session_id,)] = fleet.agent.sql("SELECT id FROM sessions WHERE owner = :name", name=ann.name)
    beats = fleet.west.listing()["seen_at"]
    wait_for(lambda: fleet.west.listing()["seen_at"] > beats + 2)  # The other host has had its look.
    assert ann.call("GET", "/api/sessions")[0]["turns"] == 1
    ann.call("POST", "/api/sessions/main/stop")
    wait_until_gone(pid)
    assert (fleet.east.home.spool / session_id).exists()
    ann.call("DELETE", "/api/sessions/main")
    assert not (fleet.east.home.spool / session_id).exists()


def test_a_file_from_a_chat_lands_on_the_host_and_subagents_work_there(fleet):
    person, user = in_chat_on(fleet, fleet.west)

    def script(request):
        if request.results:
            return Reply(request.last_result)
        if is_child(request):
            return sh("od -An -tx1 attachments/*/raw.bin")
        return call("delegate_task", goal="Read it.")

    fleet.model.script = script
    person.ask("see this", "00 ff 80", files={"raw.bin": b"\0\xff\x80"})
    assert len(list(user.workspace.glob("attachments/*/raw.bin"))) == 1


def test_a_heartbeat_job_reads_its_checklist_from_the_host(fleet):
    ann = fleet.east.user()
    ann.ask()
    (ann.workspace / "heartbeat.md").write_text("- Water the fern\n")
    job = {"name": "beat", "kind": "heartbeat", "schedule": "every 9h", "session": "main"}
    ann.call("POST", "/api/jobs", job)
    ann.call("POST", "/api/jobs/beat/runs")
    wait_for(lambda: fleet.team.model.requests[-1].prompt.count("Water the fern"))


def test_every_home_mirrors_the_documents_and_none_takes_a_missing_file_for_a_deletion(fleet):
    skill = fleet.agent.home.skills / "greet"
    (skill / "scripts").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: greet\ndescription: Greets.\n---\nRun scripts/hi.\n")
    (skill / "scripts/hi").write_text("echo hi\n")
    copies = [host.home.skills / "greet/scripts/hi" for host in (fleet.east, fleet.west)]
    wait_for(lambda: all(copy.exists() for copy in copies), "the copies")
    (fleet.west.home.skills / "greet/SKILL.md").write_text(
        "---\nname: greet\ndescription: Waves.\n---\nHi.\n"
    )
    wait_for(lambda: "Waves." in (skill / "SKILL.md").read_text())
    assert len(fleet.agent.get("/api/skills/greet/history")) == 3


def test_a_home_from_a_backup_is_brought_up_to_date_and_undoes_nothing(fleet, tmp_path):
    ours, theirs = (home.path / "memories" for home in (fleet.agent.home, fleet.west.home))
    ours.mkdir(exist_ok=True)
    (ours / "USER.md").write_text("- Old.\n")
    wait_for((theirs / "USER.md").exists)
    backup = shutil.copytree(theirs, tmp_path / "memories"), fleet.west.home.mirror_mark.read_text()
    for name in ("USER.md", "MEMORY.md"):
        (ours / name).write_text("- New.\n")

    def is_up_to_date():
        return [file.read_text() for file in theirs.glob("*.md")] == ["- New.\n"] * 2

    wait_for(is_up_to_date)
    fleet.west.stop()
    shutil.rmtree(theirs)
    shutil.copytree(backup[0], theirs)
    fleet.west.home.mirror_mark.write_text(backup[1])
    fleet.west.start()
    wait_for(is_up_to_date)
    assert fleet.agent.ok("memory", "list").count("New.") == 2


def test_a_credential_given_to_the_gateway_is_masked_by_a_worker(fleet):
    ann = fleet.west.user()
    ann.ask()
    ann.call("PUT", "/api/credentials/DOOR", {"value": "open-sesame-please"})
    (ann.workspace / "note").write_text("it is open-sesame-please")
    fleet.model.script = [call("read_file", path="note"), lambda request: Reply(request.last_result)]
    assert "it is" in ann.ask() and b"sesame" not in fleet.model.requests[-1].raw

    fleet.model.script = lambda request: (
        sh(f"{until_exists('go')}; cat later", background=True)
        if request.prompt == "Go." and request.step == 1
        else Reply("Done.")
    )
    ann.ask()
    ann.call("PUT", "/api/credentials/SAFE", {"value": "left-right-left"})
    (ann.workspace / "later").write_text("turn it left-right-left")
    (ann.workspace / "go").touch()
    wait_for(lambda: "turn it" in fleet.model.requests[-1].prompt)
    assert b"right-left" not in fleet.model.requests[-1].raw


def test_a_draining_worker_finishes_its_model_call_and_hands_over_its_command(fleet, meanwhile):
    ann, bob, held = fleet.east.user(), fleet.east.user(), Held(Reply("Thought."))
    command = sh(f"echo once >> ran; {until_exists('go')}; echo out")

    async def script(request):
        return (
            await held(request)
            if request.prompt == "think"
            else Reply(request.last_result)
            if request.results
            else command
        )

    fleet.model.script = script
    thinking, running = meanwhile(ann.ask, "think"), meanwhile(bob.ask, "run")
    held.wait_until_asked()
    wait_for(lambda: lines(bob.workspace / "ran"))
    old = fleet.east.worker
    old.send_signal(signal.SIGTERM)
    starts = fleet.agent.output().count("as the host east")
    fleet.east.start()
    wait_for(lambda: fleet.agent.output().count("as the host east") > starts)
    assert old.poll() is None
    held.release()
    assert old.wait(PATIENCE) == 0 and thinking.result() == "Thought." and not running.done()
    (bob.workspace / "go").touch()
    assert running.result().startswith("out") and lines(bob.workspace / "ran") == ["once"]
    assert [request.prompt for request in fleet.model.requests].count("think") == 1


def test_a_draining_gateway_answers_its_open_requests_and_takes_no_more(fleet, meanwhile):
    fleet.model.script = [held := Held(Reply("Done."))]
    answer = meanwhile(fleet.west.user().ask)
    held.wait_until_asked()
    fleet.gateway.send_signal(signal.SIGTERM)
    wait_for(lambda: fleet.agent.sql("SELECT * FROM leases") == [], "the channel's release")
    with pytest.raises(OSError):
        fleet.agent.get("/health")
    held.release()
    assert answer.result() == "Done." and fleet.gateway.wait(PATIENCE) == 0


def test_when_steps_must_wait_people_go_before_subagents_and_users_take_turns(fleet, meanwhile):
    fleet.west.stop()
    fleet.west.start(PERDURE_STEPS_AT_ONCE="2", PERDURE_SUBAGENTS__AT_ONCE="12")
    hog, ann, boss = (fleet.west.user() for _ in range(3))
    held, served = Held(Reply("Done.")), []

    async def script(request):
        if request.prompt == "fan out":
            return Reply("Done.") if request.results else call("delegate_task", tasks=[{"goal": "child"}] * 6)
        await held(request)
        served.append("child" if is_child(request) else request.prompt)
        await asyncio.sleep(0.05)
        return Reply("Done.")

    async def steps_scheduled(client):
        ids = [run.id async for run in client.list_workflows("ExecutionStatus = 'Running'")]
        runs = [await client.get_workflow_handle(each).describe() for each in ids if each.endswith("@west")]
        return sum(len(run.raw_description.pending_activities) for run in runs)

    fleet.model.script, answers = script, []
    for user, text, count, total in [(boss, "fan out", 1, 6), (hog, "hog", 12, 18), (ann, "ann", 2, 20)]:
        answers += [meanwhile(user.ask, text, f"s{number}") for number in range(count)]
        wait_for(lambda total=total: fleet.agent.in_temporal(steps_scheduled) == total, "the backlog")
    held.release()
    assert {answer.result() for answer in answers} == {"Done."}
    # The first two were begun before anyone else came. First come, first served would end with Ann's.
    assert served[:2] == ["child"] * 2 and "child" not in served[2:14], " ".join(served)
    assert served[:10].count("ann") == 2, " ".join(served)


def test_a_lost_hosts_sessions_wait_and_say_so_until_an_admin_moves_them(fleet, meanwhile):
    person, user = in_chat_on(fleet, fleet.east)
    command = sh(f"echo once >> ran; {until_exists('go')}")
    fleet.model.script = [command, lambda request: Reply(f"Told: {request.last_result}")]
    person.say("begin")
    wait_for(lambda: lines(user.workspace / "ran"))
    other, quitter = fleet.east.user(), fleet.east.user()
    stopped = meanwhile(quitter.ask)
    wait_for(lambda: lines(quitter.workspace / "ran"))
    refused = fleet.agent.cli("hosts", "move", "east")
    assert refused.returncode == 2 and "still here" in refused.stderr

    fleet.east.vanish()
    person.hears("The host east, which has this session's workspace, does not answer.")
    assert "The host east is away" in fleet.agent.ok("status")
    [run] = fleet.agent.runs("main", quitter.name)
    fleet.agent.in_temporal(lambda client: client.get_workflow_handle(run.id).cancel())
    fleet.model.script = lambda request: Reply(f"Told: {request.last_result}" if request.results else "Hi.")
    assert other.ask() == "Hi." and fleet.west.listing()["state"] == "here"

    assert fleet.agent.request(other.key, "POST", "/api/hosts/east/move")[0] == 403
    assert "from east to west" in fleet.agent.cli("hosts", "move", "east").stderr
    person.hears(f"Told: {OUTCOME_UNKNOWN[:50]}")
    assert "stopped" in str(stopped.exception())
    (quitter.workspace / "go").touch()
    fleet.model.script = [sh("pwd"), lambda request: Reply(f"In {request.last_result}")]
    person.ask("where now", f"In {fleet.west.home.workspaces / user.name}")
    assert "on another machine" in fleet.model.requests[-1].prompt
    (user.workspace / "go").touch()
    assert lines(user.workspace / "ran") == ["once"] and person.count("does not answer") == 1


def test_two_machines_cannot_be_one_host(fleet):
    fleet.agent.sql("UPDATE hosts SET machine = 'a clone' WHERE name = 'west'")
    assert fleet.west.worker.wait(PATIENCE) == 2 and "Each needs its own home" in fleet.agent.output()
