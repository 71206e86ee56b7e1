"""Each API's conversation as Chat Completions messages, so that one script serves them all."""

import json
from collections.abc import Callable
from typing import Any, Literal

Api = Literal["chat", "responses", "anthropic"]
Json = dict[str, Any]


def text_of(content: str | list[Json] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or () if "text" in part)


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def input_items(body: Json) -> list[Json]:
    """Of a Responses request, with its shorthands spelled out."""
    given = body["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [item if "type" in item else item | {"type": "message"} for item in items]


def blocks_of(content: str | list[Json]) -> list[Json]:
    """Of an Anthropic message, where a string stands for one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _message(role: str, content: str | list[Json] | None, **more: str) -> Json:
    return {"role": role, "content": text_of(content), **more}


def _from_responses(body: Json) -> list[Json]:
    messages = [_message("system", body["instructions"])] if body.get("instructions") else []
    for item in input_items(body):
        if item["type"] == "message":
            messages.append(_message(item["role"], item["content"]))
        elif item["type"] == "function_call_output":
            messages.append(_message("tool", item["output"], tool_call_id=item["call_id"]))
        elif item["type"] == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(_message("assistant", ""))
            call = tool_call(item["call_id"], item["name"], item["arguments"])
            messages[-1].setdefault("tool_calls", []).append(call)
    return messages


def _from_anthropic(body: Json) -> list[Json]:
    messages = [_message("system", body["system"])] if body.get("system") else []
    for message in body["messages"]:
        blocks = blocks_of(message["content"])
        results = [block for block in blocks if block["type"] == "tool_result"]
        messages += [_message("tool", r.get("content"), tool_call_id=r["tool_use_id"]) for r in results]
        # Results alone travel as the user's message, but do not start a turn.
        if len(results) < len(blocks):
            messages.append(_message(message["role"], blocks))
        if uses := [block for block in blocks if block["type"] == "tool_use"]:
            messages[-1]["tool_calls"] = [tool_call(u["id"], u["name"], json.dumps(u["input"])) for u in uses]
    return messages


VIEWS: dict[Api, Callable[[Json], list[Json]]] = {
    "chat": lambda body: body["messages"],
    "responses": _from_responses,
    "anthropic": _from_anthropic,
}
