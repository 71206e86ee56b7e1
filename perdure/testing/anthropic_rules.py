"""What Anthropic refuses in a Messages request. The known fields are those of its SDK."""

import re
from collections.abc import Iterator

from perdure.testing.issuer import Issuer
from perdure.testing.rules import (
    check_fields,
    check_image,
    check_link,
    check_name,
    check_streaming,
    check_tool,
    require,
)
from perdure.testing.views import Json, blocks_of

_ID = re.compile(r"[a-zA-Z0-9_-]+")
_REQUEST_FIELDS = (
    *("model", "messages", "max_tokens", "stream", "system", "tools", "tool_choice", "thinking"),
    *("cache_control", "container", "diagnostics", "inference_geo", "metadata", "output_config"),
    *("service_tier", "speed", "stop_sequences"),
)
_TOOL_FIELDS = (
    *("type", "name", "description", "input_schema", "input_examples", "strict", "cache_control"),
    *("allowed_callers", "defer_loading", "eager_input_streaming"),
)
_BLOCK_FIELDS = {
    "text": ("text", "citations", "cache_control"),
    "image": ("source", "transformations", "cache_control"),
    "thinking": ("thinking", "signature"),
    "redacted_thinking": ("data",),
    "tool_use": ("id", "name", "input", "caller", "toolset_name", "cache_control"),
    "tool_result": ("tool_use_id", "content", "is_error", "status", "toolset_name", "cache_control"),
}
_BLOCKS_IN = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "tool_result": ("text", "image"),
}


def check_request(body: Json, issuer: Issuer) -> None:
    check_fields(body, _REQUEST_FIELDS, "")
    require(body["max_tokens"] >= 0, "max_tokens", "must not be negative")
    check_streaming(body)
    tools = body.get("tools") or []
    for index, tool in enumerate(tools):
        check_fields(tool, _TOOL_FIELDS, f"tools.{index}")
        check_tool(tool["name"], tool["input_schema"], f"tools.{index}")
    messages = body["messages"]
    require(messages and messages[0]["role"] == "user", "messages", 'first message must use the "user" role')
    blocks = list(_walk(body.get("system") or [], "system", "system"))
    for index, message in enumerate(messages):
        where, role = f"messages.{index}", message["role"]
        check_fields(message, ("role", "content"), where)
        require(role in ("user", "assistant", "system"), where, f"unknown role {role!r}")
        require(message["content"], where, "all messages must have non-empty content")
        blocks += _walk(message["content"], role, f"{where}.content")
    for where, block in blocks:
        _check_block(block, issuer, where)
    _check_pairing(messages)
    _check_breakpoints([body, *tools, *(block for _, block in blocks)])


def _walk(content: str | list[Json], holder: str, where: str) -> Iterator[tuple[str, Json]]:
    for index, block in enumerate(blocks_of(content)):
        here, kind = f"{where}.{index}", block["type"]
        require(kind in _BLOCKS_IN[holder], here, f"`{kind}` blocks are not allowed in {holder} content")
        yield here, block
        if kind == "tool_result":
            yield from _walk(block.get("content") or [], kind, f"{here}.content")


def _check_block(block: Json, issuer: Issuer, where: str) -> None:
    check_fields(block, ("type", *_BLOCK_FIELDS[block["type"]]), where)
    match block["type"]:
        case "text":
            require(block["text"].strip(), where, "text content blocks must contain non-whitespace text")
        case "thinking":
            signed = issuer.subject_of(block["signature"])
            require(signed and signed == block["thinking"], where, "Invalid `signature` in `thinking` block")
        case "tool_use":
            require(
                _ID.fullmatch(block["id"]), f"{where}.id", f"String should match pattern '^{_ID.pattern}$'"
            )
            require(isinstance(block["input"], dict), f"{where}.input", "Input should be a valid dictionary")
            check_name(block["name"], where)
        case "image":
            _check_source(block["source"], f"{where}.source")


def _check_source(source: Json, where: str) -> None:
    require(source["type"] in ("base64", "url"), where, "type must be 'base64' or 'url'")
    if source["type"] == "url":
        check_fields(source, ("type", "url"), where)
        check_link(source["url"], where)
    else:
        check_fields(source, ("type", "media_type", "data"), where)
        check_image(source["media_type"], source["data"], where)


def _check_pairing(messages: list[Json]) -> None:
    seen: set[str] = set()
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        where, blocks = f"messages.{index}", blocks_of(message["content"])
        expected = len(unanswered)
        for position, block in enumerate(blocks):
            if block["type"] == "tool_result":
                answered = block["tool_use_id"]
                problem = f"unexpected `tool_use_id` found in `tool_result` blocks: {answered}"
                require(answered in unanswered, where, problem)
                require(position < expected, where, "`tool_result` blocks must come first")
                unanswered.remove(answered)
        _check_answered(unanswered, where)
        for block in blocks:
            if block["type"] == "tool_use":
                require(block["id"] not in seen, where, "`tool_use` ids must be unique")
                seen.add(block["id"])
                unanswered.add(block["id"])
    _check_answered(unanswered, "messages")


def _check_answered(unanswered: set[str], where: str) -> None:
    problem = "`tool_use` ids were found without `tool_result` blocks immediately after"
    require(not unanswered, where, f"{problem}: {', '.join(sorted(unanswered))}")


def _check_breakpoints(holders: list[Json]) -> None:
    marks = [holder["cache_control"] for holder in holders if holder.get("cache_control") is not None]
    for mark in marks:
        check_fields(mark, ("type", "ttl"), "cache_control")
        require(mark["type"] == "ephemeral", "cache_control.type", "Input should be 'ephemeral'")
    problem = f"A maximum of 4 blocks with cache_control may be provided. Found {len(marks)}."
    require(len(marks) <= 4, "cache_control", problem)
