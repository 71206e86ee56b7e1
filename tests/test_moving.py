"""`perdure database move`, against real Postgres."""

import asyncio
import json
import sqlite3
from contextlib import closing

import psycopg
import pytest

from perdure.settings.loading import load_settings
from perdure.store.database import Store
from perdure.testing import call
from tests.harness import API_KEY, Install, lines, wait_for
from tests.job import Job, in_order

pytestmark = pytest.mark.xdist_group("own postgres")

PASSWORD = "hunter2-%24%7BHOME%7D%27"


@pytest.fixture
def url(postgres):
    return postgres.new_database().replace("@", f":{PASSWORD}@")


@pytest.fixture
def stored(install):
    """A home with a store, and no service."""
    asyncio.run(Store.open(None, install.home.database)).close()
    return install


def in_postgres(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        result = db.execute(statement)
        return result.fetchall() if result.description else None


def tables(url):
    return in_postgres(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")


def refusal(install, url, code=1):
    result = install.cli("database", "move", url)
    assert result.returncode == code and "hunter2" not in result.stderr and "Traceback" not in result.stderr
    assert install.home.database.exists() and not install.home.dotenv.exists()
    return result.stderr


def test_work_goes_on_in_postgres_where_it_stood(tmp_path, temporal_address, url):
    with Install(tmp_path, TEMPORAL_ADDRESS=temporal_address) as agent:
        agent.home.dotenv.write_text("# Mine.\nperdure_database_url=sqlite:///mine.db\nPERDURE_MAX_STEPS=50")
        agent.home.dotenv.chmod(0o644)
        job = Job(agent, tmp_path)
        (job.folder / "data").mkdir()
        job.send("An estuary, 河口, and a \0.", session="earlier")
        wait_for(lambda: agent.get("/api/sessions/search?q=estuary"), "the index")
        asking = in_order(
            call("memory", action="add", target="user", content="Keeps a heron."),
            call("cronjob", action="create", name="tide", schedule="every 2h", prompt="Look at the tide."),
            call("clarify", question="Which colour?"),
        )
        risking = in_order(call("terminal", command="echo ran >> ran; rm -rf data"))
        agent.model.script = lambda request: (asking if "Ask." in request.texts[0] else risking)(request)
        job.send("Ask.", session="asking")
        job.send("Go.")
        approval = job.approval()
        wait_for(lambda: job.shown("asking")["task"]["waiting_for"] == "question", "the question")
        before = agent.messages("earlier"), agent.get("/api/memory")
        [run], service = agent.runs("asking"), agent.service

        moved = agent.cli("database", "move", "-", input=f"{url}\n")

        assert moved.returncode == 0 and "hunter2" not in moved.stdout + moved.stderr, moved.stderr
        assert agent.service.pid != service.pid and agent.home.dotenv.stat().st_mode & 0o077 == 0
        assert agent.home.dotenv.read_text().startswith("# Mine.\nPERDURE_MAX_STEPS=50\n")
        assert load_settings(agent.home, {}).database_url == url
        assert [file.name for file in agent.home.path.glob("*.db*")] == ["mine.db.moved"]
        assert (agent.messages("earlier"), agent.get("/api/memory")) == before
        assert [each["session"] for each in agent.get("/api/sessions/search?q=estuary")] == ["earlier"]

        assert agent.request(API_KEY, "POST", f"/api/approvals/{approval['id']}/approve", {})[0] == 200
        assert job.answer() == "Done." and lines(job.folder / "ran") == ["ran"]
        job.send("Blue.", session="asking")
        wait_for(lambda: agent.answers("asking") == ["Done."], "the answer")
        assert [each.run_id for each in agent.runs("asking")] == [run.run_id]
        [tide] = agent.get("/api/jobs")
        assert tide["name"] == "tide" and "heron" in json.dumps(before[1])
        assert in_postgres(url, "SELECT count(*) FROM turns WHERE outcome IS NOT NULL") == [(3,)]
        with pytest.raises(psycopg.errors.RaiseException, match="append-only"):
            in_postgres(url, "DELETE FROM audit")


def test_a_move_that_is_cut_short_loses_nothing_and_finishes_when_run_again(stored, url):
    stored.sql("INSERT INTO workspaces VALUES (:path)", path="/a\0b\t\\N")
    with psycopg.connect(url, autocommit=True) as db:
        # The comment is the last thing before the commit.
        db.execute(
            """SELECT pg_advisory_lock(1);
            CREATE FUNCTION hold() RETURNS event_trigger LANGUAGE plpgsql
                AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); END $$;
            CREATE EVENT TRIGGER hold ON ddl_command_end WHEN TAG IN ('COMMENT') EXECUTE FUNCTION hold()"""
        )
        move = stored.start("database", "move", url)
        waiting = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted"
        wait_for(lambda: move.poll() is not None or db.execute(waiting).rowcount, "the copy")
        assert stored.service.pid == move.pid and stored.home.try_service_lock() is None
        move.kill()
        move.wait()
    assert tables(url) == []

    # Now it is cut short after the commit, and work goes on in SQLite.
    stored.home.dotenv.symlink_to("missing/.env")
    assert "run this again" in refusal(stored, url) and tables(url)
    stored.home.dotenv.unlink()
    stored.sql("INSERT INTO workspaces VALUES ('/later')")

    variables = {"PERDURE_DATABASE_URL": "sqlite:///perdure.db"}
    moved = stored.cli("database", "move", url, env=variables)
    assert moved.returncode == 0 and "1 value(s) of workspaces.path" in moved.stderr
    assert "PERDURE_DATABASE_URL in the environment overrides" in moved.stderr
    assert set(in_postgres(url, "SELECT path FROM workspaces")) == {("/a\ufffdb\t\\N",), ("/later",)}

    # An old file never replaces a copy that has been worked in.
    in_postgres(url, "INSERT INTO workspaces VALUES ('/newest')")
    stored.home.dotenv.unlink()
    stored.home.database.with_name("perdure.db.moved").rename(stored.home.database)
    assert "worked in since" in refusal(stored, url)


@pytest.mark.long
def test_what_postgres_cannot_hold_is_named_and_nothing_moves(stored, url):
    stored.sql("INSERT INTO chats VALUES ('c', :many, 0, 0, NULL)", many=2**40)
    assert "chats.fresh_starts" in refusal(stored, url) and tables(url) == []


def test_a_database_with_other_data_is_left_alone(stored, url):
    asyncio.run(Store.open(url, stored.home.database)).close()
    assert "holds other data" in refusal(stored, url)


@pytest.mark.long
def test_another_user_of_the_file_is_named(stored, url):
    with closing(sqlite3.connect(stored.home.database)) as idle:
        idle.execute("SELECT * FROM users").fetchall()
        assert "is in use by" in (said := refusal(stored, url)) and "(pid " in said


@pytest.mark.long
def test_a_foreground_service_and_a_worker_are_not_stopped(tmp_path, temporal_address, url):
    with Install(tmp_path, TEMPORAL_ADDRESS=temporal_address, XDG_CONFIG_HOME=str(tmp_path)) as agent:
        service = agent.serve()
        assert f"in the foreground (pid {service.pid})" in refusal(agent, url)
        agent.ok("service", "install")
        assert "has the unit perdure-" in refusal(agent, url)
        worker = agent.start("worker")
        assert "is working" in worker.stderr.readline()
        agent.ok("down")
        agent.ok("sessions", "list")
        assert f"`perdure worker` (pid {worker.pid})" in refusal(agent, url)
        assert agent.service.background and agent.service.url


@pytest.mark.long
def test_a_url_that_cannot_be_used_is_refused_without_its_password(stored, url):
    assert "must look like" in refusal(stored, url.replace("postgresql", "mysql"), 2)
    assert "%40" in refusal(stored, url.replace(":hunter2", ":@hunter2"), 2)
    assert "does not exist" in refusal(stored, f"{url}_absent?password=hunter2")
    in_postgres(url, "CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'")
    assert "UTF8" in refusal(stored, f"{url.rpartition('/')[0]}/latin")


@pytest.mark.long
def test_a_setting_made_ahead_of_the_move_and_a_repeat_do_no_harm(stored, url):
    stored.home.config.write_text(f"database_url: {url}\n")
    stored.sql("INSERT INTO workspaces VALUES ('/early')")
    stored.ok("database", "move", url)
    assert "already uses" in stored.cli("database", "move", url).stderr
    # As if it had been killed just before the last step, and Postgres had been used since.
    stored.home.database.with_name("perdure.db.moved").rename(stored.home.database)
    in_postgres(url, "INSERT INTO workspaces VALUES ('/late')")
    stored.ok("database", "move", url)
    assert not stored.home.database.exists() and len(in_postgres(url, "SELECT * FROM workspaces")) == 2
    assert "on Postgres already" in stored.cli("database", "move", f"{url}2").stderr
