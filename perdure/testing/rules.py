"""What real providers refuse in a Chat Completions request."""

import json
import re
from typing import Any

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def violation(body: dict[str, Any]) -> str | None:
    messages = body.get("messages") or []
    if not any(message.get("role") == "user" for message in messages):
        return "messages must include one from the user"
    if "stream_options" in body and not body.get("stream"):
        return "stream_options is only allowed when stream is true"
    for tool in body.get("tools") or ():
        if (
            not _NAME.fullmatch(tool["function"]["name"])
            or tool["function"]["parameters"].get("type") != "object"
        ):
            return f"invalid tool {tool['function']['name']!r}"
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if problem := _message_violation(message, unanswered):
            return f"messages[{index}]: {problem}"
    return "the last tool calls have no results" if unanswered else None


def _message_violation(message: dict[str, Any], unanswered: set[str]) -> str | None:
    role = message.get("role")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        return f"unknown role {role!r}"
    if role == "tool":
        if message.get("tool_call_id") not in unanswered:
            return "a tool message must answer a preceding tool call"
        unanswered.remove(message["tool_call_id"])
    elif unanswered:
        return "tool calls must be followed by their results"
    if role == "assistant" and not (message.get("content") or message.get("tool_calls")):
        return "an assistant message needs content or tool calls"
    for call in message.get("tool_calls") or ():
        if not call.get("id") or call["id"] in unanswered or not _NAME.fullmatch(call["function"]["name"]):
            return "a tool call needs an id of its own and a valid name"
        try:
            json.loads(call["function"]["arguments"])
        except (ValueError, TypeError):
            return "a tool call's arguments must be a string of JSON"
        unanswered.add(call["id"])
    return None
