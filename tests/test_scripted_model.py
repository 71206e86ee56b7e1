"""The scripted model, as the providers' own SDKs see it."""

import json
from contextlib import ExitStack
from dataclasses import replace

import anthropic
import openai
import pytest

from perdure.testing import Reply, ScriptedModel, call, calls

MODEL, KEY = "scripted-model", "scripted-key"
ERRORS = (openai.APIError, anthropic.APIError)
HI = {"role": "user", "content": "Hi."}
THOUGHT = "The file is the place to look, so I will read it first."
READ = replace(calls(call("read", path="a" * 40), call("read", path="b")), text="Looking.", reasoning=THOUGHT)
ENCRYPTED = {"store": False, "include": ["reasoning.encrypted_content"]}
MARK = {"cache_control": {"type": "ephemeral"}}
every_api = pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])


class Clients:
    """Validates every event against the SDK's own types."""

    def __init__(self, model, stack):
        options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        self.openai = stack.enter_context(openai.OpenAI(base_url=model.url, **options))
        self.claude = stack.enter_context(anthropic.Anthropic(base_url=model.url[:-3], **options))

    def chat(self, messages, **more):
        more = {"model": MODEL, "stream_options": {"include_usage": True}} | more
        return list(self.openai.chat.completions.create(messages=messages, stream=True, **more))

    def responses(self, messages, **more):
        return list(self.openai.responses.create(input=messages, stream=True, **{"model": MODEL} | more))

    def anthropic(self, messages, **more):
        more = {"model": MODEL, "max_tokens": 10} | more
        return list(self.claude.messages.create(messages=messages, stream=True, **more))

    def send(self, api, messages=(HI,), **more):
        return getattr(self, api)(list(messages), **more)

    def final(self, api, messages, **more):
        """What the SDK's stream helper makes of the answer, as messages to send back."""
        if api == "chat":
            with self.openai.chat.completions.stream(model=MODEL, messages=messages) as stream:
                return [stream.get_final_completion().choices[0].message.to_dict(exclude_none=True)]
        if api == "responses":
            with self.openai.responses.stream(model=MODEL, input=messages, **more) as stream:
                return [item.to_dict(exclude_none=True) for item in stream.get_final_response().output]
        with self.claude.messages.stream(model=MODEL, messages=messages, max_tokens=10) as stream:
            blocks = [block.to_dict(exclude_none=True) for block in stream.get_final_message().content]
            return [{"role": "assistant", "content": blocks}]


@pytest.fixture(scope="module")
def served():
    with ScriptedModel() as model, ExitStack() as stack:
        yield model, Clients(model, stack)


@pytest.fixture
def model(served):
    model = served[0]
    model.script, model.name, model.key = lambda _: Reply("Hello."), MODEL, KEY
    model.vendor, model.window, model.overflows = "openai", None, 0
    model.requests.clear()
    model.violations.clear()
    return model


@pytest.fixture
def sdk(served, model):
    return served[1]


@pytest.fixture
def refused(model, sdk):
    def check(why, api, messages, status=400, **more):
        before = len(model.requests), len(model.violations) + 1
        with pytest.raises(ERRORS) as caught:
            sdk.send(api, messages, **more)
        assert caught.value.status_code == status
        assert (len(model.requests), len(model.violations)) == before
        assert why in model.violations[-1]
        return caught.value.response.json()

    return check


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(*parts):
    return {"role": "assistant", "content": list(parts)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def image(api, data="AAAA", kind="image/png"):
    url = f"data:{kind};base64,{data}"
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "anthropic": {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}},
    }[api]


def exchange(api, id="abcdefghi", arguments="{}", **more):
    """A call, then its result."""
    function = {"name": "read", "arguments": arguments}
    if api == "chat":
        made = {"id": id, "type": "function", "function": function, **more}
        return [{"role": "assistant", "tool_calls": [made]}, *results(api, id)]
    if api == "responses":
        return [{"type": "function_call", "call_id": id, **function}, *results(api, id)]
    return [assistant({"type": "tool_use", "id": id, "name": "read", "input": {}} | more), *results(api, id)]


def results(api, *ids):
    if api == "chat":
        return [{"role": "tool", "tool_call_id": id, "content": f"Of {id}."} for id in ids]
    if api == "responses":
        return [{"type": "function_call_output", "call_id": id, "output": f"Of {id}."} for id in ids]
    return [user(*({"type": "tool_result", "tool_use_id": id, "content": [text(f"Of {id}.")]} for id in ids))]


def tools(**properties):
    function = {"name": "read", "parameters": {"type": "object", "properties": properties}}
    return [{"type": "function", "function": function}]


def deltas(chunks):
    return [chunk.choices[0].delta.to_dict() for chunk in chunks if chunk.choices]


def opened_calls(chunks):
    return [each for delta in deltas(chunks) for each in delta.get("tool_calls", ()) if "id" in each]


@every_api
def test_one_script_plays_a_turn_on_every_api(model, sdk, api):
    model.script = [READ, Reply("Done.")]
    kind = "input_text" if api == "responses" else "text"
    history = [HI, {"role": "assistant", "content": "Hello."}, user(text("Read.", type=kind), image(api))]
    sdk.send(api, history, extra_headers={"X-Perdure-Purpose": "turn"})
    answer = sdk.final(api, history, **ENCRYPTED)
    assert THOUGHT in json.dumps(answer)
    made = answer[2:] if api == "responses" else answer[0].get("tool_calls") or answer[0]["content"][2:]
    ids = [each.get("call_id", each["id"]) for each in made]
    assert "Done." in json.dumps(sdk.final(api, [*history, *answer, *results(api, *ids)], **ENCRYPTED))

    first, _, last = model.requests
    assert (first.api, first.purpose, first.key, first.model, first.step) == (api, "turn", KEY, MODEL, 1)
    assert json.loads(first.raw) == first.body and len(first.raw) == first.size
    assert (last.prompt, last.step, last.purpose) == ("Read.", 2, None)
    assert last.results == [f"Of {id}." for id in ids] and last.last_result == last.results[1]
    said = last.messages[3]
    assert said["content"] == "Looking." and [m["tool_call_id"] for m in last.messages[4:]] == ids
    assert [(c["function"]["name"], c["function"]["arguments"]) for c in said["tool_calls"]] == READ.calls


def test_instructions_appear_as_a_system_message(model, sdk):
    sdk.responses("Hi.", instructions="Be brief.")
    sdk.anthropic([HI], system=[text("Be brief.")])
    assert [r.messages for r in model.requests] == [[{"role": "system", "content": "Be brief."}, HI]] * 2


def test_chat_answers_without_a_stream(model, sdk):
    model.script = [READ]
    completion = sdk.openai.chat.completions.create(model=MODEL, messages=[HI])
    assert completion.choices[0].message.reasoning_content == THOUGHT
    assert completion.usage.prompt_tokens == model.requests[0].size // 4


def test_usage_has_each_apis_meaning(model, sdk):
    counts = {"prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 60, "cache_write_tokens": 30}
    model.script = [Reply("Hello.", usage=counts)]
    chat, responses = sdk.send("chat")[-1].usage, sdk.send("responses")[-1].response.usage
    assert (chat.prompt_tokens, chat.total_tokens) == (responses.input_tokens, responses.total_tokens)
    assert (chat.prompt_tokens, chat.total_tokens) == (100, 107)
    for details in (chat.prompt_tokens_details, responses.input_tokens_details):
        assert (details.cached_tokens, details.cache_write_tokens) == (60, 30)
    assert sdk.send("anthropic")[-2].usage.to_dict() == {
        "input_tokens": 10,
        "cache_read_input_tokens": 60,
        "cache_creation_input_tokens": 30,
        "output_tokens": 7,
    }
    model.script = [Reply("Hello.", usage={})]
    assert not any(chunk.usage for chunk in sdk.send("chat"))


def test_the_output_limit(model, sdk):
    model.script = [Reply(calls=[("read", '{"pa')], finish_reason="length")]
    assert sdk.send("chat")[-2].choices[0].finish_reason == "length"
    assert sdk.send("anthropic")[-2].delta.stop_reason == "max_tokens"
    last = sdk.send("responses")[-1]
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_hanging_up(model, sdk):
    model.script = [Reply("Hel", hang_up=True)]
    assert deltas(sdk.send("chat"))[-1] == {"content": "Hel"}
    assert sdk.send("responses")[-1].type == "response.output_item.done"
    assert sdk.send("anthropic")[-1].type == "content_block_stop"


@every_api
def test_scripted_failures(model, sdk, api):
    model.script = [Reply(chunks=[{"type": "error", "error": {"message": "Overloaded."}}])]
    with pytest.raises(ERRORS, match="Overloaded"):
        sdk.send(api)
    model.script = [Reply(status=429, body=[{"code": "1113"}], headers={"Retry-After": "3"})]
    with pytest.raises(ERRORS) as caught:
        sdk.send(api)
    assert caught.value.response.json() == [{"code": "1113"}]
    assert caught.value.response.headers["Retry-After"] == "3"
    model.script = [Reply("Busy.", status=529)]
    with pytest.raises(ERRORS, match="Busy") as caught:
        sdk.send(api)
    kind = "overloaded_error" if api == "anthropic" else "server_error"
    assert caught.value.response.json()["error"]["type"] == kind


def test_anthropics_own_key_header(model, sdk):
    model.key = "other"
    sdk.anthropic([HI], extra_headers={"x-api-key": "other", "Authorization": anthropic.omit})
    assert model.requests[0].key == "other"


@every_api
def test_several_keys_and_names(model, sdk, api):
    model.key, model.name = ["first", KEY], ("big", "small")
    assert (model.environment["OPENAI_API_KEY"], model.environment["PERDURE_MODEL"]) == ("first", "big")
    sdk.send(api, model="small")
    assert (model.requests[0].key, model.requests[0].model) == (KEY, "small")
    with pytest.raises((openai.NotFoundError, anthropic.NotFoundError)):
        sdk.send(api, model="sm")
    model.key = KEY + "-2"
    with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
        sdk.send(api, model="small")


@pytest.mark.parametrize(
    ("api", "limit", "too_long", "too_much"),
    [
        ("chat", "max_tokens", "is 1200 tokens. However", "is too large: 500. This model's maximum"),
        ("chat", "max_completion_tokens", "is 1200 tokens. However", "is too large: 500"),
        ("responses", "max_output_tokens", "exceeds the context window", "exceeds the context window"),
        ("anthropic", "max_tokens", "prompt is too long", "`max_tokens` exceed context limit"),
    ],
)
def test_the_window(model, sdk, api, limit, too_long, too_much):
    model.window = 1200
    picture = image(api, "AAAA" * 9000)
    sdk.send(api, [user(picture)])
    with pytest.raises(ERRORS, match=too_much):
        sdk.send(api, [user(picture)], **{limit: 500})
    for content in ([picture, picture], "word" * 1200):
        with pytest.raises(ERRORS, match=too_long):
            sdk.send(api, [{"role": "user", "content": content}])
    assert (model.overflows, model.violations, len(model.requests)) == (3, [], 1)


@every_api
def test_rules_of_every_api(refused, api):
    made, result = exchange(api)
    refused("tool", api, [HI, made])
    refused("tool", api, [HI, made, HI])
    refused("tool", api, [HI, result])
    refused("tool", api, [HI, made, result, result])
    refused("user", api, [{"role": "assistant", "content": "Hello."}])
    refused("unknown role", api, [HI, {"role": "robot", "content": "Hello."}])
    refused("base64", api, [user(image(api, "not base64"))])
    refused("media type", api, [user(image(api, kind="image/tiff"))])
    refused("wrong type", api, [HI], extra_body={"tools": [7]})


CALL, RESULT = exchange("anthropic")
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("why", "api", "messages", "more"),
    [
        ("system message", "chat", [HI, SYSTEM], {}),
        ("system message", "chat", [SYSTEM, SYSTEM, HI], {}),
        ("only allowed in user", "chat", [HI, assistant(image("chat"))], {}),
        ("must be an object", "chat", [user({"type": "image_url", "image_url": "data:"})], {}),
        ("needs content", "chat", [HI, {"role": "assistant", "content": ""}], {}),
        ("string of JSON", "chat", [HI, *exchange("chat", arguments="{")], {}),
        ("maximum length 40", "chat", [HI, *exchange("chat", "a" * 41)], {}),
        ("string of JSON", "responses", [HI, *exchange("responses", arguments="{")], {}),
        ("maximum length 64", "responses", [HI, *exchange("responses", "a" * 65)], {}),
        ("flat", "responses", [HI], {"tools": tools()}),
        ("'input_text'", "responses", [HI, assistant(text("Hello.", type="input_text"))], {}),
        ("'output_text'", "responses", [user(text("Hi.", type="output_text"))], {}),
        ("only as a stream", "responses", [HI], {"extra_body": {"stream": False}}),
        ("header", "anthropic", [HI], {"extra_headers": {"anthropic-version": anthropic.omit}}),
        ("max_tokens: Field required", "anthropic", [HI], {"max_tokens": anthropic.omit}),
        ("non-empty", "anthropic", [{"role": "user", "content": ""}], {}),
        ("non-whitespace", "anthropic", [user(text(" \n"))], {}),
        ("come first", "anthropic", [HI, CALL, user(text("Here."), *RESULT["content"])], {}),
        ("unique", "anthropic", [HI, CALL, RESULT, CALL, RESULT], {}),
        ("pattern", "anthropic", [HI, *exchange("anthropic", "read:0")], {}),
        ("dictionary", "anthropic", [HI, *exchange("anthropic", input="{}")], {}),
        ("Found 5", "anthropic", [user(*[text("Hi.", **MARK)] * 4)], {"system": [text("Hi.", **MARK)]}),
        ("store: Extra", "anthropic", [HI], {"extra_body": {"store": False}}),
        ("0.name: Extra", "anthropic", [user(text("Hi.", name="me"))], {}),
    ],
)
def test_rules_of_one_api(refused, why, api, messages, more):
    assert refused(why, api, messages, **more)["error"]["type"] == "invalid_request_error"


def test_the_limits_themselves_are_allowed(sdk):
    sdk.chat([SYSTEM, HI, *exchange("chat", "a" * 40)], tools=tools())
    flat = {"type": "function", "strict": False, **tools()[0]["function"]}
    sdk.responses([HI, *exchange("responses", "a" * 64)], tools=[flat])
    tool = {"name": "read", "input_schema": {"type": "object"}, **MARK}
    sdk.anthropic([HI, CALL, user(*RESULT["content"], *[text("Hi.", **MARK)] * 3)], tools=[tool])


def test_replayed_reasoning_items(model, sdk, refused):
    model.script = lambda _: Reply("Hello.", reasoning=THOUGHT)
    bare, _ = sdk.final("responses", [HI], store=False)
    item, message = sdk.final("responses", [HI], **ENCRYPTED)
    sdk.responses([HI, bare, message, HI])
    refused("not persisted", "responses", [HI, bare, message, HI], store=False)
    for change in ({"encrypted_content": "other"}, {"id": bare["id"]}):
        refused("verified", "responses", [HI, item | change, message, HI], store=False)
    refused("following item", "responses", [HI, item, HI], store=False)


def test_replayed_thinking_blocks(model, sdk, refused):
    model.script = [Reply("Hello.", reasoning=THOUGHT)]
    thinking, said = sdk.final("anthropic", [HI])[0]["content"]
    for why, change in (("Invalid", {"thinking": "Hm."}), ("Invalid", {"signature": "x"}), ("Extra", MARK)):
        refused(why, "anthropic", [HI, assistant(thinking | change, said), HI])


def test_deepseek(model, sdk, refused):
    model.vendor = "deepseek"
    made, result = exchange("chat")
    refused("reasoning_content", "chat", [HI, made, result])
    sdk.chat([HI, made | {"reasoning_content": ""}, result])


def test_mistral(model, sdk, refused):
    model.vendor, model.script = "mistral", lambda _: READ
    made, result = exchange("chat", opened_calls(sdk.chat([HI]))[0]["id"])
    sdk.chat([HI, made, result])
    [detail] = refused("Extra", "chat", [HI, made | {"reasoning_content": ""}, result], 422)["detail"]
    assert detail["type"] == "extra_forbidden"
    assert detail["loc"] == ["body", "messages", 1, "assistant", "reasoning_content"]
    refused("extra_content", "chat", [HI, *exchange("chat", extra_content={})], 422)
    refused("length of 9", "chat", [HI, *exchange("chat", "call_1234")], 422)
    assert refused("after role 'tool'", "chat", [HI, made, result, HI], 422)["object"] == "error"


def test_gemini(model, sdk, refused):
    model.vendor, model.script = "gemini", lambda _: READ
    first, second = opened_calls(sdk.chat([HI]))
    assert (first["index"], second["index"]) == (0, 0) and "extra_content" not in second
    sdk.chat([HI, *exchange("chat", first["id"], extra_content=first["extra_content"])])
    skip = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    sdk.chat([HI, *exchange("chat"), HI, *exchange("chat", extra_content=skip)])
    [body] = refused("missing a thought_signature", "chat", [HI, *exchange("chat", first["id"])])
    assert body["error"]["status"] == "INVALID_ARGUMENT"
    refused("Corrupted", "chat", [HI, *exchange("chat", extra_content=first["extra_content"])])
    refused("items", "chat", [HI], tools=tools(paths={"anyOf": [{"type": "array"}]}))


def test_kimi(model, sdk, refused):
    model.vendor, model.script = "kimi", lambda _: READ
    for history in ([HI], [HI, *exchange("chat", "read:0"), *exchange("chat", "read:0")]):
        chunks = sdk.chat(history, tools=tools(type={"type": "string"}, anyOf={"type": "string"}))
        assert [each["id"] for each in opened_calls(chunks)] == ["read:0", "read:1"]
    refused("anyOf", "chat", [HI], tools=tools(path={"type": "string", "anyOf": [{"minLength": 1}]}))


def test_openrouter(model, sdk):
    model.vendor, model.script = "openrouter", [READ]
    thoughts = [delta for delta in deltas(sdk.chat([HI])) if "reasoning" in delta]
    assert "".join(delta["reasoning"] for delta in thoughts) == THOUGHT
    assert "".join(delta["reasoning_details"][0]["text"] for delta in thoughts) == THOUGHT
