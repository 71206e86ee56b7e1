"""The HTTP API, through the real `openai` client where it can make the request."""

import asyncio
import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from perdure.testing import Reply, call
from tests.harness import API_KEY, lines, new_name, until_exists, wait_for

HI = [{"role": "user", "content": "Hi."}]


def create(agent, messages=HI, **options):
    return agent.openai.chat.completions.create(messages=messages, **{"model": "perdure"} | options)


def streamed_text(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)


def raw(agent, path, body=None, key=API_KEY):
    request = urllib.request.Request(
        agent.service.url + path, body, {"Authorization": f"Bearer {key}"} if key else {}
    )
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_only_health_is_open(agent):
    assert raw(agent, "/health", key=None)[0] == 200
    for path in ["/v1/models", "/api/sessions", "/nowhere"]:
        assert [raw(agent, path, key=key)[0] for key in (None, "wrong", "é")] == [401] * 3
    assert [model.id for model in agent.openai.models.list()] == ["perdure"]


def test_a_completion(agent):
    agent.model.script = [call("terminal", command="true"), Reply("Done.")]
    completion = create(agent)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("Done.", "stop")
    assert completion.usage.prompt_tokens == sum(request.size // 4 for request in agent.model.requests)


def test_text_is_streamed_before_the_model_has_finished(agent):
    session = new_name()
    chunk = {"choices": [{"delta": {"content": "First."}}]}
    agent.model.script = [Reply(chunks=[chunk], chunk_delay=600)]
    with create(agent, stream=True, extra_headers={"X-Session-Id": session}) as stream:
        assert next(text for chunk in stream if (text := chunk.choices[0].delta.content)) == "First."
    agent.ok("stop", session)


def test_a_stream_is_whole_and_well_formed(agent):
    answer = "A long answer, in many pieces. " * 20
    agent.model.script = [Reply(answer)]
    with agent.openai.chat.completions.stream(
        model="perdure", messages=HI, stream_options={"include_usage": True}
    ) as stream:
        final = stream.get_final_completion()
    assert (final.choices[0].message.content, final.choices[0].finish_reason) == (answer, "stop")
    assert final.usage.total_tokens > 0


def test_a_retried_reply_is_not_streamed_twice(agent):
    replies = iter([Reply("The answer is", hang_up=True), Reply("The answer is 42.")])
    agent.model.script = lambda _: next(replies)
    assert streamed_text(create(agent, stream=True)) == "The answer is 42."


def test_without_a_session_the_request_is_the_history(any_agent):
    history = [
        {"role": "user", "content": "One."},
        {"role": "assistant", "content": "Two."},
        {"role": "user", "content": "Three."},
    ]
    parts = {"role": "user", "content": [{"type": "text", "text": "Three."}]}
    create(any_agent, [{"role": "system", "content": "Be terse."}, *history[:2], parts])
    system, *rest = any_agent.model.requests[-1].messages
    assert system["content"].endswith("Be terse.") and rest[:2] == history[:2]
    assert any_agent.model.requests[-1].texts == ["One.", "Two.", "Three."]
    create(any_agent)
    assert any_agent.model.requests[-1].texts == ["Hi."]


def test_with_a_session_only_the_last_user_message_joins(agent):
    headers = {"X-Session-Id": f"team/{new_name()} {{1}}"}
    create(agent, extra_headers=headers)
    create(
        agent,
        [{"role": "user", "content": "Ignored."}, {"role": "user", "content": "Next."}],
        extra_headers=headers,
    )
    assert agent.model.requests[-1].texts == ["Hi.", "Hello.", "Next."]
    assert agent.ok("attach", headers["X-Session-Id"]) == "Hello.\n"


@pytest.mark.parametrize("named", [True, False])
def test_a_repeated_idempotency_key_is_one_turn(any_agent, named):
    key, session = new_name(), new_name() if named else None
    any_agent.model.script = [Reply("Once.", delay=0.2)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: any_agent.ask("Hi.", session, key=key), range(6))) == ["Once."] * 6
    headers = {"Idempotency-Key": key} | ({"X-Session-Id": session} if named else {})
    assert streamed_text(create(any_agent, stream=True, extra_headers=headers)) == "Once."
    assert len(any_agent.model.requests) == 1
    with pytest.raises(openai.BadRequestError, match="different request"):
        any_agent.ask("Something else.", session, key=key)


def test_a_turn_goes_on_when_the_caller_hangs_up(agent, tmp_path):
    session = new_name()
    agent.model.script = [
        call("terminal", command=f"echo in > {tmp_path}/in; {until_exists(tmp_path / 'go')}"),
        Reply("Done."),
    ]
    with create(agent, stream=True, extra_headers={"X-Session-Id": session}):
        wait_for(lambda: lines(tmp_path / "in"))
    (tmp_path / "go").touch()
    assert agent.ok("attach", session) == "Done.\n"


def test_a_failed_turn_is_an_error_that_the_client_does_not_repeat(agent):
    agent.model.script = [Reply("Too spicy.", status=400)]
    with pytest.raises(openai.InternalServerError, match="Too spicy"):
        create(agent)
    with pytest.raises(openai.APIError, match="Too spicy"):
        streamed_text(create(agent, stream=True))
    assert len(agent.model.requests) == 2


def test_fifty_sessions_run_at_once(agent):
    async def script(request):
        while len(agent.model.requests) < 50:
            await asyncio.sleep(0.02)
        return Reply(request.prompt)

    agent.model.script = script
    texts = [f"m{n}" for n in range(50)]
    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(agent.ask, texts)) == texts


@pytest.mark.parametrize(
    ("body", "status", "told"),
    [
        (b"{not json", 400, "Invalid JSON"),
        (b'{"messages": ' + b"[" * 100_000, 400, "Invalid JSON"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": " "}]}, 400, "empty"),
        ({"messages": [{"role": "assistant", "content": "x"}]}, 400, "from the user"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content must be text"),
        ({"messages": HI, "n": 2}, 400, "at n"),
        ({"messages": HI, "model": "gpt-4"}, 404, "only model"),
        ("oversized", 413, "16 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_request_names_its_cause(agent, body, status, told):
    if body == "oversized":
        body = {"messages": [{"role": "user", "content": "x" * (17 << 20)}]}
    code, reply = raw(
        agent, "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body).encode()
    )
    assert code == status and told in reply["error"]["message"]
    assert agent.model.requests == []
