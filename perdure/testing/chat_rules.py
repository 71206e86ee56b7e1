"""What providers refuse in a Chat Completions request, whoever they are."""

from perdure.testing.rules import check_call, check_image_url, check_tool, require
from perdure.testing.views import Json


def check_request(body: Json) -> None:
    messages = body.get("messages") or []
    require(any(m.get("role") == "user" for m in messages), "messages", "must include one from the user")
    require(
        "stream_options" not in body or body.get("stream"),
        "stream_options",
        "only allowed when stream is true",
    )
    for index, tool in enumerate(body.get("tools") or ()):
        check_tool(tool["function"]["name"], tool["function"]["parameters"], f"tools[{index}]")
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        require(index == 0 or message.get("role") != "system", where, "a system message must come first")
        _check_message(message, unanswered, where)
    require(not unanswered, "messages", "the last tool calls have no results")


def _check_message(message: Json, unanswered: set[str], where: str) -> None:
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    require(role in ("system", "developer", "user", "assistant", "tool"), where, f"unknown role {role!r}")
    if role == "tool":
        answered = message.get("tool_call_id")
        require(answered in unanswered, where, "a tool message must answer a preceding tool call")
        unanswered.remove(message["tool_call_id"])
    else:
        require(not unanswered, where, "tool calls must be followed by their results")
    if role == "assistant":
        require(content or calls, where, "an assistant message needs content or tool calls")
    for part in content if isinstance(content, list) else ():
        require(part["type"] not in ("image", "input_image"), where, "an image must be an image_url part")
        if part["type"] == "image_url":
            require(role == "user", where, "images are only allowed in user messages")
            require(isinstance(part["image_url"], dict), where, "image_url must be an object")
            check_image_url(part["image_url"]["url"], where)
    for call in calls or ():
        require(call.get("id") and call["id"] not in unanswered, where, "a tool call needs an id of its own")
        check_call(call["function"], where)
        unanswered.add(call["id"])
