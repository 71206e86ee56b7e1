"""Each API and dialect, at the wire, against servers that refuse what the real ones refuse."""

import asyncio
import base64
import json
import re
from contextlib import aclosing
from dataclasses import replace
from itertools import pairwise

import pytest

from perdure.context.conversation import one_off_prompt
from perdure.errors import SettingsError
from perdure.models.client import ModelClient
from perdure.models.health import Route
from perdure.models.presets import presets
from perdure.models.targets import lineup, resolve
from perdure.models.tool_schemas import portable
from perdure.settings.options import Settings
from perdure.testing import Reply, ScriptedModel, call, calls
from tests.shell import deltas, error, in_turn

PROVIDERS = {
    "chat": {},
    "responses": {"api": "responses"},
    "anthropic": {"api": "anthropic", "preset": "anthropic"},
    **{
        name: {"vendor": name, "preset": name}
        for name in ("deepseek", "mistral", "gemini", "kimi", "openrouter")
    },
}
APIS = ["chat", "responses", "anthropic"]
PIXELS = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(200_000)).decode()
IMAGE = f"data:image/png;base64,{PIXELS}"


def echo(text):
    return call("terminal", command=f"echo {text}")


def thinking_task():
    first = replace(calls(echo("a"), echo("b")), text="Looking.", reasoning="Plan it.")
    return [first, replace(echo("c"), reasoning="One more."), Reply("Done.", reasoning="That's all.")]


def assistants(request):
    return [message for message in request.body["messages"] if message["role"] == "assistant"]


def conversation_so_far(request):
    """The body up to the end of its last message."""
    return re.sub(rb'\](,"(max_\w*tokens|prompt_cache_key)":[^,}]+)*\}$', b"", request.raw)


@pytest.mark.parametrize("kind", PROVIDERS)
def test_every_request_extends_the_last_byte_for_byte(shell, kind):
    model = shell.provider(thinking_task(), **PROVIDERS[kind])
    assert [shell.ask("One."), shell.ask("Two.")] == ["Done."] * 2
    assert model.requests[-1].results == [f"{letter}\n[exit code 0]" for letter in "abc"]
    for earlier, later in pairwise(model.requests):
        assert later.raw.startswith(conversation_so_far(earlier))
    assert re.search(
        r"Two\.\n\n\[Sent \w+ \d{4}-\d\d-\d\d \d\d:\d\d", str(model.requests[3].raw.decode("unicode_escape"))
    )


def test_a_session_can_move_between_any_two_providers(shell):
    models = [shell.provider(thinking_task(), **options) for options in PROVIDERS.values()]
    stored = []
    for model in [*models, *reversed(models)]:
        assert shell.ask(model=model.ref) == "Done."
        now = shell.agent.messages(shell.session)
        assert now[: len(stored)] == stored
        stored = now
    assert sum(m["role"] == "tool" for m in models[0].requests[-1].messages) == 3 * 16


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_fallback_can_take_over_in_mid_turn(shell, kind):
    shell.provider([thinking_task()[0], error(402)], api="anthropic")
    fallback = shell.provider(thinking_task(), role="fallback_models", **PROVIDERS[kind])
    assert shell.ask() == "Done."
    assert [request.step for request in fallback.requests] == [2, 3]


def test_a_session_with_its_own_model_does_not_need_the_main_ones_key(shell):
    shell.ask(model=shell.provider().ref)
    shell.set(model="m@deepseek")
    assert shell.ask() == "Done."


def test_reasoning_content_is_replayed_and_blank_where_there_was_none(shell):
    model = shell.provider(
        [thinking_task()[0], echo("c"), Reply("Done.")], vendor="deepseek", name="deepseek-x"
    )
    shell.ask()
    assert [message["reasoning_content"] for message in assistants(model.requests[-1])] == ["Plan it.", ""]


@pytest.mark.parametrize("vendor", ["deepseek", "mistral", "gemini"])
def test_an_unknown_servers_dialect_is_learnt_from_one_refusal(shell, vendor):
    shell.provider(thinking_task())
    shell.ask()
    name = f"deepseek-{shell.session}" if vendor == "mistral" else None
    script = in_turn(thinking_task()[0], error(402))
    shell.provider(script)
    model = shell.provider(thinking_task(), role="fallback_models", vendor=vendor, name=name)
    assert shell.ask() == "Done."
    assert len(model.violations) == 1
    model.violations.clear()


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("anthropic", '"signature"'),
        ("responses", '"encrypted_content"'),
        ("openrouter", '"reasoning_details"'),
    ],
)
def test_sealed_reasoning_goes_back_to_its_own_model_only(shell, kind, mark):
    own, other = (shell.provider(thinking_task(), **PROVIDERS[kind]) for _ in range(2))
    shell.ask(model=own.ref)
    assert own.requests[-1].raw.decode().count(mark) == 2
    shell.ask(model=other.ref)
    assert mark not in other.requests[0].raw.decode()


def test_thought_signatures_are_replayed_and_waived_for_another_models_calls(shell):
    shell.provider([echo("a"), error(402)])
    gemini = shell.provider(thinking_task(), role="fallback_models", **PROVIDERS["gemini"])
    shell.ask()
    foreign, own = (m["tool_calls"][0]["extra_content"]["google"] for m in assistants(gemini.requests[-1]))
    assert foreign["thought_signature"] == "skip_thought_signature_validator" != own["thought_signature"]


def test_reasoning_that_the_provider_no_longer_accepts_is_left_out(shell):
    refusal = error(400, "Invalid `signature` in `thinking` block")
    model = shell.provider(in_turn(thinking_task()[0], refusal), api="anthropic")
    assert shell.ask() == "Done."
    assert [b'"signature"' in request.raw for request in model.requests] == [False, True, False]


def test_reused_and_empty_call_ids_pair_up(shell):
    nameless = {"id": "", "function": {"name": "terminal", "arguments": '{"command": "echo c"}'}}
    script = [
        echo("a"),
        echo("b"),
        deltas({"tool_calls": [nameless | {"index": 0}, nameless | {"index": 1}]}),
    ]
    model = shell.provider([*script, Reply("Done.")], **PROVIDERS["kimi"])
    shell.ask()
    assert [result[0] for result in model.requests[-1].results] == ["a", "b", "c", "c"]
    assert [m["tool_calls"][0]["id"] for m in assistants(model.requests[-1])[:2]] == ["terminal:0"] * 2


def fragment(arguments, name="", **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


A, B = '{"command":"echo a"}', '{"command":"echo b"}'


@pytest.mark.parametrize(
    "stream",
    [
        [fragment(A, "terminal", index=0, id="1"), fragment(B, "terminal", index=0, id="2")],
        [fragment(A, "terminal", id="1"), fragment(B, "terminal", id="2")],
        [fragment(A, "terminal", index=0), fragment(B, "terminal", index=0)],
        [fragment(A, "terminal", index=0, id="1"), fragment(B, index=0)],
        [
            fragment(A[:9], "terminal", index=0, id="1"),
            fragment(A[9:], index=0, id=""),
            fragment(B, "terminal", index=1, id="2"),
        ],
        [
            fragment(json.loads(A), "terminal", index=0, id="1"),
            fragment(json.loads(B), "terminal", index=1, id="2"),
        ],
        [
            fragment("", "terminal", index=0, id="1"),
            fragment(B, "terminal", index=1, id="2"),
            fragment(A, index=0),
        ],
    ],
    ids=["index 0", "no index", "no ids", "second object", "blank continuation", "objects", "interleaved"],
)
def test_calls_are_told_apart_however_they_are_streamed(shell, stream):
    model = shell.provider([deltas(*stream, finish="stop"), Reply("Done.")])
    shell.ask()
    assert model.requests[-1].results == ["a\n[exit code 0]", "b\n[exit code 0]"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("finish", [None, "length"])
def test_broken_arguments_are_never_run_and_never_break_the_next_request(shell, api, finish):
    broken = Reply(calls=[("terminal", '{"command": "touch never')], finish_reason=finish, reasoning="Hm.")
    model = shell.provider([broken, Reply("Done.")], api=api)
    assert shell.ask() == "Done."
    assert model.requests[-1].last_result.startswith("Error: ")
    assert not (shell.agent.workspace / "never").exists()


@pytest.mark.parametrize(
    "pieces",
    [
        ["<th", "ink>secret</th", "ink>\n\nThe answer."],
        ["The answer.", "<think>secret, unclosed"],
    ],
)
def test_thinking_and_call_markup_never_reach_the_user(shell, pieces):
    shell.provider([deltas(*({"content": piece} for piece in pieces))])
    assert shell.ask() == "".join(shell.streamed) == "The answer."


@pytest.mark.parametrize(
    "markup", ['<tool_call>{"name": "secret"}</tool_call>', "<｜DSML｜function_calls>secret"]
)
def test_a_call_written_as_text_is_asked_for_again_and_never_shown(shell, markup):
    model = shell.provider([deltas({"content": f"On it.{markup[:4]}"}, {"content": markup[4:]})])
    assert shell.ask() == "On it." and "secret" not in "".join(shell.streamed)
    assert len(model.requests) == 2 and "was not run" in shell.notices[-1]


def test_an_answer_may_talk_about_tags(shell):
    shell.provider([Reply(answer := "It wraps reasoning in <thinking> tags. The answer is 42.")])
    assert shell.ask() == answer


def test_a_model_that_only_closes_its_thinking_is_held_back_from_then_on(shell):
    model = shell.provider(
        [deltas({"content": "secret"}, {"content": "</think>"}, {"content": "The answer."})]
    )
    assert shell.ask() == "The answer."
    assert shell.ask() == "".join(shell.streamed) == "The answer."
    model.script = [Reply("secret, and cut short", finish_reason="length")]
    assert "while thinking" in shell.fail()


def test_an_empty_remainder_gets_a_bounded_retry_and_is_never_replayed(shell):
    model = shell.provider([Reply("<think>only this</think>")])
    assert shell.fail() == "The model sent an empty reply."
    assert len(model.requests) == 3
    model.script = [Reply("Done.")]
    assert shell.ask() == "Done."


@pytest.mark.parametrize("api", APIS)
def test_a_broken_stream_is_a_failed_attempt_and_its_calls_are_discarded(shell, api):
    shell.provider(in_turn(replace(call("terminal", command="touch never"), hang_up=True)), api=api)
    assert shell.ask() == "Done."
    assert not (shell.agent.workspace / "never").exists()


def test_an_unknown_finish_reason_is_an_ending(shell):
    shell.provider([Reply("Done.", finish_reason="eos_token_of_ours")])
    assert shell.ask() == "Done."


@pytest.mark.parametrize("api", APIS)
def test_an_image_survives_the_round_trip_and_is_not_counted_as_text(shell, api):
    model = shell.provider(api=api, window=16_000)
    shell.set(context_window=16_000)
    shell.ask("What is this?", images=[IMAGE])
    shell.ask("And again?")
    assert [PIXELS.encode() in request.raw for request in model.requests] == [True, True]


def test_images_come_from_the_command_line_and_the_api(agent, tmp_path):
    (tmp_path / "a.PNG").write_bytes(base64.b64decode(PIXELS))
    agent.ok("run", "--image", str(tmp_path / "a.PNG"), "Look.")
    content = [{"type": "image_url", "image_url": {"url": IMAGE}}]
    agent.openai.chat.completions.create(model="perdure", messages=[{"role": "user", "content": content}])
    assert [IMAGE.encode() in request.raw for request in agent.model.requests] == [True, True]
    assert "must be a PNG" in agent.cli("run", "--image", __file__, "Look.").stderr


@pytest.mark.parametrize(
    "refusal", [error(400, "x does not support images"), error(500, "image input is not supported")]
)
def test_a_model_without_eyes_is_told_of_the_image(shell, refusal):
    model = shell.provider(lambda r: refusal if b"image_url" in r.raw else Reply("Ok."))
    for _ in range(2):
        assert shell.ask("Look.", images=[IMAGE]) == "Ok."
        assert "cannot see" in model.requests[-1].prompt and "does not take images" in shell.notices[0]


@pytest.mark.parametrize("refusal", [error(400, "You uploaded an unsupported image."), error(413)])
def test_one_refused_image_costs_only_itself(shell, refusal):
    model = shell.provider(in_turn(refusal))
    assert shell.ask("Look.", images=[IMAGE]) == "Done." and "without the images" in shell.notices[0]
    shell.ask("word " * 20_000, images=[IMAGE])
    assert [request.raw.count(PIXELS.encode()) for request in model.requests] == [1, 0, 1]


def test_headers_go_only_to_the_provider_that_they_are_set_for(install):
    install.environment["OPENAI_CUSTOM_HEADERS"] = "X-Gateway-Key: planted"
    mine = {"base_url": install.model.url, "api_key": install.model.key, "headers": {"X-Team": "a"}}
    install.home.config.write_text(json.dumps({"providers": {"mine": mine}}))
    for model in ("scripted-model", "scripted-model@mine"):
        install.ok("run", "--model", model, "Hi.")
    sent = [(r.headers.get("X-Gateway-Key"), r.headers.get("X-Team")) for r in install.model.requests]
    assert sent == [(None, None), (None, "a")]


@pytest.mark.parametrize("options", [{"api": "anthropic", "preset": "anthropic"}, PROVIDERS["openrouter"]])
def test_claude_gets_cache_breakpoints(shell, options):
    model = shell.provider(name=f"claude-{shell.session}", **options)
    shell.ask()
    body = model.requests[0].body
    system = body.get("system") or body["messages"][0]["content"]
    assert body["cache_control"] == system[-1]["cache_control"] == {"type": "ephemeral"}


def test_a_familys_guidance_follows_the_model(shell):
    plain, qwen = shell.provider(), shell.provider(name="qwen-x")
    for model in (qwen, plain):
        shell.ask(model=model.ref)
    assert ["never invent" in model.requests[0].messages[0]["content"] for model in (qwen, plain)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("vendor", ["gemini", "kimi"])
def test_an_awkward_tool_schema_is_made_acceptable(vendor):
    properties = {
        "type": {"type": "array"},
        "either": {"type": "string", "anyOf": [{"minLength": 1}, {"const": ""}]},
    }
    schema = {"type": "object", "properties": properties}

    async def accepted(parameters):
        async with aclosing(ModelClient()) as client:
            target = resolve(Settings(openai_base_url=model.url), model.name)
            prompt = one_off_prompt(await client.api(target), target, "System.", "Go.")
            prompt = replace(prompt, tools=[{"name": "t", "description": "", "parameters": parameters}])
            await asyncio.gather(
                client.complete(Route(target, model.key), prompt, purpose="turn"), return_exceptions=True
            )
        return len(model.requests)

    with ScriptedModel([Reply("Done.")], vendor=vendor) as model:
        assert [asyncio.run(accepted(schema)), asyncio.run(accepted(portable(schema)))] == [0, 1]


@pytest.mark.parametrize("provider", presets().providers)
def test_a_preset_needs_only_its_own_key(provider):
    preset = presets().providers[provider]
    target = lineup(Settings(model=f"m@{provider}", vendor_keys={preset.key_variable: "a, b"})).main
    assert (target.url, target.keys) == (preset.base_url, ("a", "b"))
    if not preset.local:
        with pytest.raises(SettingsError, match=preset.key_variable):
            lineup(Settings(model=f"m@{provider}", vendor_keys={"OTHER_API_KEY": "x"}))


def test_a_key_goes_only_where_it_belongs():
    keys = {"OPENAI_API_KEY": "proxy", "DEEPSEEK_API_KEY": "deepseek"}
    mine = {"mine": {"preset": "deepseek", "base_url": "http://127.0.0.1:1"}}
    settings = Settings(openai_base_url="http://127.0.0.1:2/v1", vendor_keys=keys, providers=mine)
    assert resolve(settings, "m@mine").keys == ()
    assert resolve(settings, "m@openai").url.port == 2


@pytest.mark.parametrize("name", ["anthropic/claude-x", "qwen3:8b", "mistral:7b", "claude@20270101"])
def test_a_models_own_punctuation_names_no_provider(name):
    target = resolve(Settings(openai_base_url="https://openrouter.ai/api/v1"), name)
    assert (target.name, target.url.host, target.dialect.reasoning) == (name, "openrouter.ai", "own")
