"""What the server needs of a wire protocol. The defaults are OpenAI's."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from perdure.testing.issuer import Issuer
from perdure.testing.rules import ViolationError, require
from perdure.testing.script import Reply, Request
from perdure.testing.views import Api, Json

_PIECE = 24


class Wire(ABC):
    api: ClassVar[Api]
    path: ClassVar[str]
    limit_fields: ClassVar[tuple[str, ...]]
    """Where a request may limit the output, in order of precedence."""
    end: ClassVar[bytes] = b""
    """What follows a finished stream's last event."""

    def __init__(self, issuer: Issuer) -> None:
        self.issuer = issuer

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raises `ViolationError` for what the real service refuses."""

    @abstractmethod
    def events(self, request: Request, reply: Reply) -> Iterator[Json]: ...

    @abstractmethod
    def overflow(self, request: Request, prompt: int, output: int, window: int) -> Reply: ...

    def key(self, headers: Mapping[str, str]) -> str:
        return headers.get("Authorization", "").removeprefix("Bearer ")

    def output_limit(self, request: Request) -> int:
        return next((request.body[name] for name in self.limit_fields if request.body.get(name)), 0)

    def violation(self, request: Request) -> ViolationError | None:
        try:
            require(request.model, "model", "the body must be a JSON object that names a model")
            require(isinstance(self.output_limit(request), int), self.limit_fields[0], "must be an integer")
            self.check(request)
        except ViolationError as violation:
            return violation
        # The rules read the body as if it had the right shape, which saves a check for every field.
        except KeyError as error:
            return ViolationError(f"{error.args[0]}: Field required")
        except (AttributeError, TypeError) as error:
            return ViolationError(f"a field has the wrong type: {error}")
        return None

    def refusal(self, violation: ViolationError) -> Reply:
        return self.failure(400, str(violation))

    def failure(self, status: int, message: str, code: str | None = None) -> Reply:
        return Reply(status=status, body=self.error(status, message, code))

    def error(self, status: int, message: str, code: str | None = None) -> Any:
        return {"error": openai_error(status, message, code)}

    def frame(self, event: Mapping[str, Any]) -> bytes:
        name = f"event: {event['type']}\n" if self.api != "chat" and "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()


def openai_error(status: int, message: str, code: str | None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"message": message, "type": kind, "param": None, "code": code}


def pieces(text: str) -> list[str]:
    size = max(_PIECE, len(text) // 200)
    return [text[start : start + size] for start in range(0, len(text), size)]


def finish_reason(reply: Reply) -> str:
    """In the words of Chat Completions."""
    return reply.finish_reason or ("tool_calls" if reply.calls else "stop")
