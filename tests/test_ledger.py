"""Rival attempts at one step, interleaved at the points that a kill only hits by luck."""

import asyncio
import os
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from perdure.bus import Bus
from perdure.errors import NotFoundError, SettingsError
from perdure.home import Home
from perdure.hosts.directory import Hosts
from perdure.library.shelf import Library
from perdure.schemas.control import StepKey
from perdure.schemas.messages import AssistantMessage, ToolCall, UserMessage
from perdure.schemas.records import NewSession, Outcome, Submission, Workspace
from perdure.schemas.tasks import Task
from perdure.settings.live import LiveSettings
from perdure.steps.conversations import Conversations
from perdure.store import audit, endings, inbox, intake, ledger, sessions, transcript, turns
from perdure.store.database import ConflictError, Store
from perdure.store.tables import metadata
from perdure.testing import call
from perdure.tools.builtin import BUILTIN_TOOLS
from perdure.tools.confining import Confiner
from perdure.tools.gate import Gate as ApprovalGate
from perdure.tools.registry import Effect, Registry, tool
from perdure.tools.runner import OUTCOME_UNKNOWN, ToolRunner

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(database_url, tmp_path):
    with closing(asyncio.run(Store.open(database_url, tmp_path / "perdure.db"))) as opened:
        yield opened


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


async def open_turn(store, workspace):
    place = Workspace(path=str(workspace), host="here", variables={"PATH": os.environ["PATH"]})
    session = NewSession(name="s", channel="test", workspace=place, prompt="")
    message = UserMessage(content="Go.")
    submission = Submission(
        task=Task(id="m"),
        owner="owner",
        session=session,
        message=message,
        idempotency_key=None,
        fingerprint="",
    )
    receipt = await store.write(inbox.accept, submission)
    await store.write(intake.agenda, receipt.session.id, "run", "here")
    return StepKey(session=receipt.session.id, turn=1, step=1)


async def asked_for(store, workspace, reply):
    key = await open_turn(store, workspace)
    [(name, arguments)] = reply.calls
    await store.write(
        turns.record_reply,
        key,
        AssistantMessage(content="", calls=[ToolCall(id="1", name=name, arguments=arguments)]),
    )
    return key.at(1, 1)


class Gate:
    """A store that holds one attempt just before or after a given write."""

    def __init__(self, store, change, when):
        self.read, self.glance, self.is_shared = store.read, store.glance, store.is_shared
        self._store, self._at = store, (change, when)
        self.reached, self.open = asyncio.Event(), asyncio.Event()

    async def write(self, change, *arguments):
        await self._hold((change, "before"))
        result = await self._store.write(change, *arguments)
        await self._hold((change, "after"))
        return result

    async def _hold(self, point):
        if point == self._at:
            self.reached.set()
            await self.open.wait()


def runner(store, workspace, *extra_tools):
    home = Home(workspace.parent / "home")
    registry = Registry([*BUILTIN_TOOLS, *extra_tools])
    live = LiveSettings(home, {})
    home.create()
    home.rename_host("here")
    parts = Confiner(home, store, live), ApprovalGate(store, None)
    return ToolRunner(Hosts(home, store, None), registry, live, Bus(), *parts, Library(home, store), None)


async def result_of(store, key):
    return (await store.read(transcript.reply_and_result, key))[1].content


@pytest.mark.parametrize("first_attempt", ["dies", "wakes later"])
@pytest.mark.parametrize(
    "point",
    [
        (ledger.claim, "before"),
        (ledger.claim, "after"),
        (ledger.record_result, "before"),
        (ledger.record_result, "after"),
    ],
    ids=["prepared", "claimed", "done", "recorded"],
)
@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (call("terminal", command="printf + >> file; exit 5"), "[exit code 5]"),
        (call("patch", path="file", old_string="n", new_string="n+"), "Replaced 1 occurrence in file."),
        (call("write_file", path="file", content="n+"), "Wrote 2 bytes to file."),
    ],
    ids=["terminal", "patch", "write_file"],
)
async def test_an_effect_happens_once_with_its_real_result(
    store, workspace, reply, told, point, first_attempt
):
    (file := workspace / "file").write_text("n")
    key = await asked_for(store, workspace, reply)
    gate = Gate(store, *point)
    first = asyncio.create_task(runner(gate, workspace).run(key))
    await gate.reached.wait()

    await runner(store, workspace).run(key)
    assert file.read_text() == "n+"
    file.write_text("n, changed by a later step")
    if first_attempt == "dies":
        first.cancel()
    gate.open.set()
    await asyncio.wait([first])

    assert first.cancelled() or first.exception() is None
    assert file.read_text() == "n, changed by a later step"
    assert await result_of(store, key) == told
    assert os.listdir(workspace) == ["file"]


async def test_an_interrupted_once_tool_is_reported_and_not_run_again(store, workspace):
    sent = []

    @tool(Effect.ONCE)
    async def send_email(context):
        sent.append("email")
        return "Sent."

    key = await asked_for(store, workspace, call("send_email"))
    gate = Gate(store, ledger.record_result, "before")
    first = asyncio.create_task(runner(gate, workspace, send_email).run(key))
    await gate.reached.wait()
    first.cancel()
    await runner(store, workspace, send_email).run(key)
    assert sent == ["email"]
    assert await result_of(store, key) == f"Error: {OUTCOME_UNKNOWN}"


async def test_a_claimed_command_is_not_launched_after_a_reboot(store, workspace):
    key = await asked_for(store, workspace, call("terminal", command="touch ran"))
    gate = Gate(store, ledger.claim, "after")
    first = asyncio.create_task(runner(gate, workspace).run(key))
    await gate.reached.wait()
    first.cancel()
    next(workspace.parent.rglob("boot")).write_text("1000")
    await runner(store, workspace).run(key)
    assert "outcome is unknown" in await result_of(store, key)
    assert os.listdir(workspace) == []


async def test_an_attempt_that_wakes_after_the_turn_was_stopped_does_nothing(store, workspace):
    key = await asked_for(store, workspace, call("terminal", command="touch ran"))
    gate = Gate(store, ledger.claim, "before")
    late = asyncio.create_task(runner(gate, workspace).run(key))
    await gate.reached.wait()
    await store.write(endings.abandon, key, Outcome(status="stopped", text=""))
    gate.open.set()
    await late
    assert os.listdir(workspace) == []


async def test_a_key_that_the_model_never_asked_for_runs_nothing(store, workspace):
    key = await asked_for(store, workspace, call("terminal", command="touch ran"))
    for forged in (key.at(1, 0), key.at(1, 2), key.at(0, 1), key.at(2, 1)):
        assert (await runner(store, workspace).run(forged)).status == "skipped"


async def test_the_first_model_reply_wins(store, workspace):
    key = await open_turn(store, workspace)
    replies = [AssistantMessage(content=str(n)) for n in range(8)]
    closed = await asyncio.gather(*(store.write(endings.record_answer, key, reply) for reply in replies))
    [winner] = filter(None, closed)
    assert [step.messages[0].content for step in await store.read(transcript.steps, key.session)] == [
        "Go.",
        winner.outcome.text,
    ]


async def test_sessions_and_messages_are_found_by_their_owner_only(store, workspace):
    await open_turn(store, workspace)
    assert await store.read(sessions.summaries, "other", None) == []
    for lookup, name in [(sessions.get, "s"), (inbox.receipt, "m")]:
        assert await store.read(lookup, "owner", name)
        with pytest.raises(NotFoundError):
            await store.read(lookup, "other", name)


async def test_the_migrations_build_the_declared_schema(store):
    assert await store.read(lambda db: compare_metadata(MigrationContext.configure(db), metadata)) == []


async def test_a_database_from_a_newer_version_is_refused(store, database_url, tmp_path):
    await store.write(lambda db: db.execute(text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(SettingsError, match="newer Perdure"):
        await Store.open(database_url, tmp_path / "perdure.db")


async def test_a_forged_result_for_a_call_that_awaits_approval_moves_nothing_on(store, workspace):
    """Told that the call is done, a workflow would ask for the next step."""
    key = await asked_for(store, workspace, call("terminal", command="touch ran; rm -rf data"))
    for _ in range(2):
        assert (await runner(store, workspace).run(key)).status == "waiting"
    assert await Conversations(store).look_up(key.at(2)) is None and os.listdir(workspace) == []


@pytest.mark.parametrize("statement", ["UPDATE audit SET outcome = 'x'", "DELETE FROM audit"])
async def test_the_audit_log_is_append_only(store, statement):
    await store.write(audit.record, "owner", "tool", "terminal")
    with pytest.raises((ConflictError, DBAPIError)):
        await store.write(lambda db: db.execute(text(statement)))
    assert [entry.outcome for entry in await store.read(audit.entries, "owner", None, 10, None)] == [""]
