"""What OpenAI refuses in a Responses request."""

from perdure.testing.issuer import Issuer
from perdure.testing.rules import (
    ViolationError,
    check_call,
    check_image_url,
    check_length,
    check_streaming,
    check_tool,
    require,
)
from perdure.testing.views import Json, input_items

_INPUT_PARTS = ("input_text", "input_image", "input_file")
_PARTS = {
    "system": ("input_text",),
    "developer": ("input_text",),
    "user": _INPUT_PARTS,
    "assistant": ("output_text", "refusal"),
}


def check_request(body: Json, issuer: Issuer) -> None:
    check_streaming(body)
    require(not body.get("previous_response_id"), "previous_response_id", "the scripted model stores nothing")
    for index, tool in enumerate(body.get("tools") or ()):
        where = f"tools[{index}]"
        if tool["type"] == "function":
            require("name" in tool and "function" not in tool, where, "a function tool must be flat")
            check_tool(tool["name"], tool["parameters"], where)
    items = input_items(body)
    require(any(item.get("role") == "user" for item in items), "input", "must include a user message")
    unanswered: set[str] = set()
    for index, (item, following) in enumerate(zip(items, [*items[1:], {}], strict=True)):
        where = f"input[{index}]"
        match item["type"]:
            case "message":
                require(item["role"] in _PARTS, where, f"unknown role {item['role']!r}")
                _check_content(item["content"], _PARTS[item["role"]], where)
            case "function_call":
                call_id = item["call_id"]
                require(call_id and call_id not in unanswered, where, "a call needs a call_id of its own")
                check_length(call_id, 64, f"{where}.call_id")
                check_call(item, where)
                unanswered.add(call_id)
            case "function_call_output":
                call_id = item["call_id"]
                problem = f"No tool call found for function call output with call_id {call_id}."
                require(call_id in unanswered, where, problem)
                _check_content(item["output"], _INPUT_PARTS, where)
                unanswered.remove(call_id)
            case "reasoning":
                _check_reasoning(item, following, body.get("store") is not False, issuer, where)
            case unknown:
                raise ViolationError(f"{where}: unknown item type {unknown!r}")
    if unanswered:
        raise ViolationError(f"No tool output found for function call {min(unanswered)}.")


def _check_content(content: str | list[Json], kinds: tuple[str, ...], where: str) -> None:
    for part in () if isinstance(content, str) else content:
        kind = part["type"]
        supported = ", ".join(map(repr, kinds))
        require(kind in kinds, where, f"Invalid value: {kind!r}. Supported values are: {supported}.")
        if kind == "input_image":
            check_image_url(part["image_url"], where)
        elif kind.endswith("_text"):
            require(isinstance(part["text"], str), where, "text must be a string")


def _check_reasoning(item: Json, following: Json, stored: bool, issuer: Issuer, where: str) -> None:
    require(isinstance(item["summary"], list), where, "summary must be a list")
    if encrypted := item.get("encrypted_content"):
        # The id may be left out, but may not be another item's.
        issued_for = issuer.subject_of(encrypted)
        genuine = issued_for and item.get("id") in (None, issued_for)
        require(genuine, where, "The encrypted content could not be verified.")
    else:
        require(
            stored,
            where,
            f"Item with id {item.get('id')!r} not found. "
            "Items are not persisted when `store` is set to false.",
        )
    require(
        following.get("type") == "function_call" or following.get("role") == "assistant",
        where,
        f"Item {item.get('id')!r} of type 'reasoning' was provided without its required following item.",
    )
