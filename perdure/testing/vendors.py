"""How providers of Chat Completions differ from one another."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from perdure.testing.issuer import Issuer
from perdure.testing.rules import ExtraFieldError, ViolationError, check_fields, check_length, require
from perdure.testing.script import Reply
from perdure.testing.views import Json, tool_call
from perdure.testing.wire import openai_error

VendorName = Literal["openai", "deepseek", "mistral", "gemini", "kimi", "openrouter"]

_MISTRAL_FIELDS = {"assistant": ("tool_calls", "prefix"), "tool": ("tool_call_id", "name")}
_GOOGLE_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class Vendor:
    def __init__(self, issuer: Issuer) -> None:
        self.issuer = issuer

    def check(self, body: Json) -> None:
        """Sees only requests that passed the common rules."""

    def call(self, position: int, name: str, arguments: str) -> Json:
        return tool_call(f"call_{self.issuer.number()}", name, arguments)

    def stream_index(self, position: int) -> int:
        return position

    def reasoning(self, text: str) -> Json:
        return {"reasoning_content": text}

    def refusal(self, violation: ViolationError) -> Reply:
        return Reply(str(violation), status=400)

    def error(self, status: int, message: str, code: str | None) -> Any:
        return {"error": openai_error(status, message, code)}


class OpenAI(Vendor):
    def check(self, body: Json) -> None:
        for index, position, call in _calls(body):
            check_length(call["id"], 40, f"messages[{index}].tool_calls[{position}].id")


class DeepSeek(Vendor):
    def check(self, body: Json) -> None:
        for index, message in enumerate(body["messages"]):
            require(
                message["role"] != "assistant" or "reasoning_content" in message,
                f"messages[{index}]",
                "The `reasoning_content` in the thinking mode must be passed back to the API.",
            )


class Mistral(Vendor):
    def check(self, body: Json) -> None:
        previous = None
        for index, message in enumerate(body["messages"]):
            role = message["role"]
            known = ("role", "content", *_MISTRAL_FIELDS.get(role, ()))
            check_fields(message, known, f"messages.{index}.{role}")
            if (previous, role) == ("tool", "user"):
                raise ViolationError("Unexpected role 'user' after role 'tool'")
            previous = role
        for index, position, call in _calls(body):
            where = f"messages.{index}.assistant.tool_calls.{position}"
            check_fields(call, ("id", "type", "function", "index"), where)
            check_fields(call["function"], ("name", "arguments"), f"{where}.function")
            if not re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]):
                raise ViolationError(
                    f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
                )

    def call(self, position: int, name: str, arguments: str) -> Json:
        return tool_call(f"c{self.issuer.number():08}", name, arguments)

    def refusal(self, violation: ViolationError) -> Reply:
        if not isinstance(violation, ExtraFieldError):
            return Reply(str(violation), status=422)
        detail = {
            "type": "extra_forbidden",
            "loc": ["body", *(int(step) if step.isdecimal() else step for step in violation.path.split("."))],
            "msg": "Extra inputs are not permitted",
            "input": violation.value,
        }
        return Reply(status=422, body={"detail": [detail]})

    def error(self, status: int, message: str, code: str | None) -> Any:
        return {"object": "error"} | openai_error(status, message, code)


class Gemini(Vendor):
    def check(self, body: Json) -> None:
        for where, schema in _tool_schemas(body):
            kind = schema.get("type")
            if "array" in (kind if isinstance(kind, list) else [kind]):
                require("items" in schema, f"{where}.items", "missing field.")
        turn_start = max(i for i, message in enumerate(body["messages"]) if message["role"] == "user")
        for index, position, call in _calls(body):
            if index > turn_start and position == 0:
                self._check_signature(call, f"messages[{index}]")

    def _check_signature(self, call: Json, where: str) -> None:
        signature = (call.get("extra_content") or {}).get("google", {}).get("thought_signature")
        require(signature, where, "Function call is missing a thought_signature in functionCall parts.")
        if signature != "skip_thought_signature_validator":
            require(self.issuer.subject_of(signature) == call["id"], where, "Corrupted thought signature.")

    def call(self, position: int, name: str, arguments: str) -> Json:
        call = super().call(position, name, arguments)
        if position == 0:
            call["extra_content"] = {"google": {"thought_signature": self.issuer.sign(call["id"])}}
        return call

    def stream_index(self, position: int) -> int:
        return 0

    def error(self, status: int, message: str, code: str | None) -> Any:
        name = _GOOGLE_STATUSES.get(status, "INVALID_ARGUMENT" if status < 500 else "UNKNOWN")
        return [{"error": {"code": status, "message": message, "status": name}}]


class Kimi(Vendor):
    def check(self, body: Json) -> None:
        for where, schema in _tool_schemas(body):
            require(
                not ("type" in schema and "anyOf" in schema),
                where,
                "when using anyOf, type should be defined in anyOf items instead of the parent schema",
            )

    def call(self, position: int, name: str, arguments: str) -> Json:
        return tool_call(f"{name}:{position}", name, arguments)


class OpenRouter(Vendor):
    def reasoning(self, text: str) -> Json:
        detail = {"type": "reasoning.text", "text": text, "format": "unknown", "index": 0}
        return {"reasoning": text, "reasoning_details": [detail]}


VENDORS: dict[VendorName, type[Vendor]] = {
    "openai": OpenAI,
    "deepseek": DeepSeek,
    "mistral": Mistral,
    "gemini": Gemini,
    "kimi": Kimi,
    "openrouter": OpenRouter,
}


def _calls(body: Json) -> Iterator[tuple[int, int, Json]]:
    """Each tool call, after the index of its message and its position there."""
    for index, message in enumerate(body["messages"]):
        for position, call in enumerate(message.get("tool_calls") or ()):
            yield index, position, call


def _tool_schemas(body: Json) -> Iterator[tuple[str, Json]]:
    for index, tool in enumerate(body.get("tools") or ()):
        yield from _schemas(tool["function"]["parameters"], f"tools[{index}].function.parameters")


def _schemas(schema: object, where: str) -> Iterator[tuple[str, Json]]:
    """Follows keywords only, so that a property named `type` or a default is not taken for a schema."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from _schemas(each, f"{where}[{index}]")
    elif isinstance(schema, dict):
        yield where, schema
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not"):
            yield from _schemas(schema.get(keyword), f"{where}.{keyword}")
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            for name, each in schema.get(keyword, {}).items():
                yield from _schemas(each, f"{where}.{keyword}[{name}]")
