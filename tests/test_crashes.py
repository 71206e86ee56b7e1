"""Nothing that is killed, paused or deleted loses or repeats work."""

import os
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from perdure.testing import Reply, call
from tests.crashes import STEPS, run_ordeal
from tests.harness import (
    PATIENCE,
    UNCONFINED,
    Install,
    host_pids,
    lines,
    until_exists,
    wait_for,
    wait_until_gone,
)
from tests.postgres import Postgres

HELD = f"echo once >> ran; {until_exists('go')}; echo finished; exit 7"


def begin_held_command(install, session="task"):
    install.model.script = [call("terminal", command=HELD), Reply("Done.")]
    install.ok("run", "--detach", "--session", session, "Go.")
    wait_for(lambda: lines(install.workspace / "ran"))


def assert_finishes_once(install, session="task"):
    (install.workspace / "go").touch()
    assert install.ok("attach", session) == "Done.\n"
    assert lines(install.workspace / "ran") == ["once"]
    assert install.model.requests[-1].results == ["finished\n[exit code 7]"]
    assert install.answers(session) == ["Done."]
    assert [request.step for request in install.model.requests].count(1) == 1


@pytest.mark.parametrize(
    "victims", [["server"], pytest.param(["worker", "both"], marks=pytest.mark.long)], ids="+".join
)
def test_a_turn_survives_a_kill_at_every_step(install, victims):
    ordeal = run_ordeal(install, *victims)
    # Had a stored reply been asked for again, the latest reply would not be the one that ran.
    assert ordeal.commands_run == ordeal.last_replies[:-1]
    assert ordeal.results == [f"out-{step}\n[exit code {step}]" for step in range(1, STEPS)]
    assert ordeal.printed == f"Answer {ordeal.last_replies[-1]}\n"
    assert install.answers("ordeal") == [ordeal.printed.strip()]


def test_a_task_goes_on_unprompted_after_a_restart(install):
    install.serve()
    begin_held_command(install)
    install.kill(worker=True)
    (install.workspace / "go").touch()  # The command ends while there is no worker.
    install.serve()
    wait_for(lambda: install.answers("task"))
    assert_finishes_once(install)


def test_a_command_that_kills_the_worker_is_not_run_again(install):
    install.environment |= UNCONFINED
    pid = install.serve().pid
    install.model.script = [
        call("terminal", command=f"echo once >> ran; kill -9 {pid}; echo survived"),
        Reply("Done."),
    ]
    assert install.ok("run", "Restart yourself.") == "Done.\n"
    assert lines(install.workspace / "ran") == ["once"]
    assert install.model.requests[-1].results == ["survived\n[exit code 0]"]


def test_a_command_that_dies_with_the_worker_is_reported_as_unknown(install):
    install.environment |= UNCONFINED
    pid = install.serve().pid
    command = f"echo once >> ran; echo partial; {until_exists('go')}; kill -9 {pid} 0"  # As in a power cut.
    install.model.script = [call("terminal", command=command), Reply("Done.")]
    run = install.start("run", "Go.")
    wait_for(lambda: any(map(lines, install.home.spool.glob("*/*/output"))))
    (install.workspace / "go").touch()
    assert run.communicate(timeout=PATIENCE)[0] == "Done.\n"
    assert lines(install.workspace / "ran") == ["once"]
    [result] = install.model.requests[-1].results
    assert result.startswith("partial\n") and "outcome is unknown" in result


@pytest.mark.parametrize("service_dies", [True, False])
def test_deleting_temporals_database_loses_no_session_and_no_open_turn(install, service_dies):
    install.ok("run", "--session", "old", "Remember me.")
    install.model.requests.clear()
    begin_held_command(install)
    for file in install.home.temporal.glob("temporal.db*"):
        file.unlink()
    install.kill(worker=service_dies, server=True)
    assert_finishes_once(install)

    install.model.script = [Reply("Again.")]
    assert install.ok("run", "--session", "old", "And now?") == "Again.\n"
    assert install.model.requests[-1].texts == [
        "Remember me.",
        "Hello.",
        "And now?",
    ]


@pytest.mark.xdist_group("own postgres")
@pytest.mark.long
def test_a_paused_worker_repeats_no_effect_when_it_wakes(tmp_path, temporal_address, postgres):
    database_url = postgres.new_database()
    with Install(tmp_path, TEMPORAL_ADDRESS=temporal_address, PERDURE_DATABASE_URL=database_url) as install:
        first = install.serve()
        begin_held_command(install)
        install.model.script = [
            install.model.script[0],
            call("write_file", path="count", content="n\n"),
            call("patch", path="count", old_string="n", new_string="n+1"),
            Reply("Done."),
        ]
        install.start_logged("worker")
        first.send_signal(signal.SIGSTOP)
        (install.workspace / "go").touch()
        wait_for(lambda: install.model.requests[-1].step == 4, "the second worker to take over")
        first.send_signal(signal.SIGCONT)

        assert install.ok("attach", "task") == "Done.\n"
        assert install.model.requests[-1].results[0] == "finished\n[exit code 7]"
        assert [request.step for request in install.model.requests] == [1, 2, 3, 4]
        install.model.script = [Reply("Still here.")]
        assert install.ask(session="task") == "Still here."
        assert lines(install.workspace / "ran") == ["once"]
        assert lines(install.workspace / "count") == ["n+1"]
        assert install.answers("task") == ["Done.", "Still here."]


def test_a_turn_waits_out_a_postgres_crash(tmp_path, temporal_address):
    with (
        Postgres() as postgres,
        Install(
            tmp_path, TEMPORAL_ADDRESS=temporal_address, PERDURE_DATABASE_URL=postgres.new_database()
        ) as install,
    ):
        install.serve()
        begin_held_command(install)
        postgres.crash()
        (install.workspace / "go").touch()
        wait_for(lambda: install.runs("task")[-1].search_attributes["PerdureState"] == ["waiting"])
        postgres.start()
        assert_finishes_once(install)


def test_an_idempotency_key_finds_its_turn_after_a_restart(install):
    install.serve()
    install.model.script = [call("terminal", command=HELD), Reply("Done.")]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(install.ask, session="task", key="k")
        wait_for(lambda: lines(install.workspace / "ran"))
        install.kill(worker=True)
        assert isinstance(first.exception(PATIENCE), openai.APIConnectionError)
    install.serve()
    (install.workspace / "go").touch()
    assert install.ask(session="task", key="k") == "Done."
    assert_finishes_once(install)


def test_a_message_accepted_while_temporal_is_down_is_answered(install):
    install.serve()
    server = install.service.temporal["pid"]
    os.kill(server, signal.SIGSTOP)
    install.ok("run", "--detach", "--session", "task", "Go.")
    install.kill(worker=True, server=True)
    assert install.ok("attach", "task") == "Hello.\n"
    assert len(install.model.requests) == 1


def test_a_stop_holds_across_a_crash(install):
    install.serve()
    install.model.script = [call("terminal", command=f"echo $$ > pid; {HELD}"), Reply("Done.")]
    install.ok("run", "--detach", "--session", "task", "Go.")
    wait_for(lambda: lines(install.workspace / "ran"))
    [pid] = host_pids(install.workspace / "pid")
    os.kill(install.service.temporal["pid"], signal.SIGSTOP)  # So that only the store hears of the stop.
    stopper = install.start("stop", "task")
    with closing(sqlite3.connect(install.home.database)) as db:
        wait_for(lambda: db.execute("SELECT stop_requested FROM turns").fetchone()[0])
    stopper.kill()
    install.kill(worker=True, server=True)

    assert install.cli("attach", "task").stderr.endswith("The turn was stopped.\n")
    wait_until_gone(pid)
    assert len(install.model.requests) == 1


def test_a_turn_waits_for_its_settings_after_a_restart_without_them(install):
    begin_held_command(install)
    install.kill(worker=True)
    (install.workspace / "go").touch()
    bare = install.start("attach", "task", env=dict.fromkeys(install.model.environment))
    wait_for(lambda: "waits for its settings" in bare.stderr.readline())
    assert_finishes_once(install)
    assert bare.communicate(timeout=PATIENCE)[0] == "Done.\n"


@pytest.mark.long
def test_sqlite_stays_sound_when_one_of_several_writers_is_killed(tmp_path, temporal_address):
    with Install(tmp_path, TEMPORAL_ADDRESS=temporal_address) as install:
        install.model.script = lambda request: (
            call("terminal", command=f"echo {request.prompt}.{request.step} >> ran")
            if request.step < 8
            else Reply("Done.")
        )
        install.serve()
        worker = install.start("worker", stdout=subprocess.DEVNULL)
        wait_for(lambda: "as the host" in worker.stderr.readline())
        tasks = [f"task{n}" for n in range(12)]
        with ThreadPoolExecutor(len(tasks)) as pool:
            answers = pool.map(lambda task: install.ask(task, task), tasks)
            wait_for(lambda: len(lines(install.workspace / "ran")) > 20)
            worker.kill()
            assert list(answers) == ["Done."] * len(tasks)
        assert sorted(lines(install.workspace / "ran")) == sorted(
            f"{t}.{s}" for t in tasks for s in range(1, 8)
        )
        with closing(sqlite3.connect(install.home.database)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert db.execute("PRAGMA foreign_key_check").fetchall() == []
