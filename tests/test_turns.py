"""The turn loop: order, limits, and what happens when the model or its provider misbehaves."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from perdure import ports
from perdure.schemas.messages import ToolCall
from perdure.testing import Reply, call, calls
from perdure.tools.builtin import BUILTIN_TOOLS
from perdure.tools.registry import Registry
from perdure.workflows.tools import batches
from tests.harness import lines, new_name, until_exists, wait_for


def test_each_request_extends_the_last(any_agent):
    session = new_name()
    any_agent.play(call("terminal", command="echo a"), call("read_file", path="none"), session=session)
    any_agent.play(call("terminal", command="echo b"), session=session)
    requests = any_agent.model.requests
    for earlier, later in pairwise(requests):
        assert later.messages[: len(earlier.messages)] == earlier.messages
        assert later.body["tools"] == earlier.body["tools"]
    assert {request.headers["X-Perdure-Purpose"] for request in requests} == {"turn"}


def test_reads_run_side_by_side_and_effects_in_order(agent, tmp_path):
    session, path = new_name(), str(tmp_path / "file")
    search = call("search_files", pattern=".", path=path)
    results = agent.play(
        calls(
            call("terminal", command=f"sleep 0.3; echo one > {path}"),
            search,
            search,
            call("write_file", path=path, content="two"),
            call("read_file", path=path),
        ),
        session=session,
    )
    assert results[1:3] == [f"{path}:1: one"] * 2 and results[4] == "two"
    asked = [ToolCall(**each) for each in agent.messages(session)[1]["calls"]]
    planned = batches([Registry(BUILTIN_TOOLS).plan(each) for each in asked])
    assert [[number for number, _ in batch] for batch in planned] == [[1], [2, 3], [4], [5]]


def test_messages_to_one_session_take_turns(any_agent):
    session = new_name()
    any_agent.model.script = lambda request: Reply(f"Re: {request.prompt}", delay=0.02)
    texts = [f"m{n}" for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: any_agent.ask(text, session), texts)) == [
            f"Re: {text}" for text in texts
        ]
    said = [message["content"] for message in any_agent.messages(session)]
    assert sorted(said[::2]) == texts and said[1::2] == [f"Re: {text}" for text in said[::2]]


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (call("fly", to="moon"), "There is no tool named 'fly'; the tools are read_file,"),
        (call("bad name!\0"), "There is no tool named"),
        (call("read_file"), 'Invalid arguments ("path": field required); read_file takes path, offset'),
        (call("read_file", path="x", limit="many"), '"limit": input should be a valid integer'),
        (call("read_file", path="x", self="y"), '"self": extra inputs are not permitted'),
        (Reply(calls=[("terminal", '{"command": "touch never')]), "not valid JSON"),
        (Reply(calls=[("terminal", '["touch never"]')]), "must be a JSON object"),
        (Reply(calls=[("terminal", "[" * 100_000)]), "not valid JSON"),
        (Reply(calls=[("terminal", '{"command": "touch never"}')], finish_reason="length"), "output limit"),
    ],
    ids=range(9),
)
def test_a_bad_call_is_explained_to_the_model(agent, reply, told):
    [result] = agent.play(reply)
    assert result.startswith("Error: ") and told in result
    assert not (agent.workspace / "never").exists()


def test_blank_padding_in_a_call_is_ignored(agent, tmp_path):
    path = str(tmp_path / "file")
    results = agent.play(
        call("write_file", path=path, content="", new_string=""), call("read_file", path=path, limit=None)
    )
    assert results[1] == "[The file is empty.]"


def test_any_text_survives_the_store(any_agent):
    session, text = new_name(), "NUL \0, 中文, 🙂, '); DROP TABLE sessions; --"
    any_agent.model.script = lambda request: Reply(request.prompt + "\ud800")
    assert any_agent.ask(text, session) == text + "\ufffd"
    assert [message["content"] for message in any_agent.messages(session)] == [text, text + "\ufffd"]


@pytest.mark.parametrize(
    "failure",
    [
        Reply("Slow down.", status=429, headers={"Retry-After": "1"}),
        Reply("Oops.", status=503),
        Reply("Half an ans", calls=[("terminal", '{"command": "touch never"}')], hang_up=True),
        Reply(chunks=[{"error": {"message": "Overloaded."}}]),
        Reply(chunks=[{"choices": "nonsense"}]),
        Reply(""),
    ],
    ids=["429", "503", "hang-up", "error in stream", "nonsense", "empty"],
)
def test_a_passing_failure_is_retried(agent, failure):
    replies = iter([failure, Reply("Fine.")])
    agent.model.script = lambda _: next(replies)
    assert agent.ask() == "Fine."
    assert not (agent.workspace / "never").exists()


def test_a_stream_that_says_done_needs_no_finish_reason(agent):
    agent.model.script = [Reply(chunks=[{"choices": [{"delta": {"content": "Fine."}}]}])]
    assert agent.ask() == "Fine."


def test_a_web_page_in_place_of_a_provider_is_named(agent):
    agent.model.script = [Reply(chunks=[], hang_up=True, headers={"Content-Type": "text/html"})]
    assert agent.cli("run", "Go.").stderr.endswith("sent text/html, not a stream: check the address.\n")


def test_a_silent_provider_is_tried_again(agent):
    replies = iter([Reply("Late.", delay=600), Reply("Stalls.", chunk_delay=600)])
    agent.model.script = lambda _: next(replies, Reply("Fine."))
    assert agent.ok("run", "Go.", env={"PERDURE_MODEL_TIMEOUT": "1"}) == "Fine.\n"


@pytest.mark.parametrize(
    ("variables", "told"),
    [
        (
            {"OPENAI_API_KEY": "sk-wrong-key"},
            "refused the key in OPENAI_API_KEY (Incorrect API key provided: [key]).",
        ),
        ({"PERDURE_MODEL": "gpt-nothing"}, "has no model 'gpt-nothing'"),
        ({"OPENAI_BASE_URL": "closed"}, "Cannot reach the provider at http://127.0.0.1:"),
    ],
    ids=["key", "model", "unreachable"],
)
def test_a_provider_error_is_one_sentence_and_the_session_stays_usable(agent, variables, told):
    session = new_name()
    with ports.listen("127.0.0.1", 0) as taken:
        closed = f"http://127.0.0.1:{taken.getsockname()[1]}/{session}"
    result = agent.cli(
        "run", "-s", session, "One.", env={k: v.replace("closed", closed) for k, v in variables.items()}
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert told in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    assert agent.ok("run", "-s", session, "Two.") == "Hello.\n"


def test_a_stop_skips_the_remaining_calls_and_leaves_the_queue_alone(any_agent, tmp_path):
    session, ran = new_name(), tmp_path / "ran"
    steps = calls(
        call("terminal", command=f"echo first >> {ran}; {until_exists(tmp_path / 'never')}"),
        call("terminal", command=f"echo second >> {ran}"),
    )
    any_agent.model.script = lambda request: steps if request.prompt == "Go." else Reply("Next.")
    any_agent.ok("run", "--detach", "-s", session, "Go.")
    any_agent.ok("run", "--detach", "-s", session, "Queued.")
    wait_for(lambda: lines(ran))
    assert any_agent.cli("stop", session).stderr.startswith("The turn was stopped. 1 message(s) in line")
    assert any_agent.ok("attach", session) == "Next.\n"
    assert lines(ran) == ["first"]


def test_a_stop_abandons_the_model_call(agent):
    session, abandoned = new_name(), []

    async def never(_):
        try:
            await asyncio.sleep(600)
        finally:
            abandoned.append(True)

    agent.model.script = never
    agent.ok("run", "--detach", "-s", session, "Go.")
    wait_for(lambda: agent.model.requests)
    agent.ok("stop", session)
    wait_for(lambda: abandoned)
