"""Speaks Chat Completions, in a vendor's dialect."""

import time
from collections.abc import Iterator
from typing import Any

from perdure.testing.chat_rules import check_request
from perdure.testing.issuer import Issuer
from perdure.testing.rules import ViolationError
from perdure.testing.script import Reply, Request
from perdure.testing.tokens import usage_of
from perdure.testing.vendors import VENDORS, VendorName
from perdure.testing.views import Json
from perdure.testing.wire import Wire, finish_reason, pieces


class ChatWire(Wire):
    api = "chat"
    path = "/v1/chat/completions"
    limit_fields = ("max_completion_tokens", "max_tokens")
    end = b"data: [DONE]\n\n"

    def __init__(self, issuer: Issuer, vendor: VendorName = "openai") -> None:
        super().__init__(issuer)
        self._vendor = VENDORS[vendor](issuer)

    def check(self, request: Request) -> None:
        check_request(request.body)
        self._vendor.check(request.body)

    def refusal(self, violation: ViolationError) -> Reply:
        return self._vendor.refusal(violation)

    def error(self, status: int, message: str, code: str | None = None) -> Any:
        return self._vendor.error(status, message, code)

    def overflow(self, request: Request, prompt: int, output: int, window: int) -> Reply:
        """In vLLM's words."""
        limit = f"This model's maximum context length is {window} tokens"
        if prompt >= window:
            message = (
                f"{limit}. However, your request has {prompt} input tokens. "
                "Please reduce the length of the input messages."
            )
        else:
            message = (
                f"'max_tokens' or 'max_completion_tokens' is too large: {output}. {limit} "
                f"and your request has {prompt} input tokens ({output} > {window} - {prompt})."
            )
        return self.failure(400, message)

    def completion(self, request: Request, reply: Reply) -> Json:
        """The whole answer at once, for a request that does not stream."""
        message = {
            "role": "assistant",
            "content": reply.text or None,
            "tool_calls": self._calls(reply) or None,
            **(self._vendor.reasoning(reply.reasoning) if reply.reasoning else {}),
        }
        choice = {"index": 0, "message": message, "finish_reason": finish_reason(reply)}
        return self._envelope(request, "chat.completion") | {"choices": [choice]} | _usage(request, reply)

    def events(self, request: Request, reply: Reply) -> Iterator[Json]:
        envelope = self._envelope(request, "chat.completion.chunk")

        def chunk(delta: Json, reason: str | None = None) -> Json:
            return envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        yield chunk({"role": "assistant"})
        for piece in pieces(reply.reasoning):
            yield chunk(self._vendor.reasoning(piece))
        for piece in pieces(reply.text):
            yield chunk({"content": piece})
        for position, call in enumerate(self._calls(reply)):
            index, function = self._vendor.stream_index(position), call["function"]
            yield chunk({"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]})
            for piece in pieces(function["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        if not reply.hang_up:
            yield chunk({}, finish_reason(reply))
            wanted = (request.body.get("stream_options") or {}).get("include_usage")
            if wanted and (usage := _usage(request, reply)):
                yield envelope | {"choices": []} | usage

    def _calls(self, reply: Reply) -> list[Json]:
        return [self._vendor.call(position, *call) for position, call in enumerate(reply.calls)]

    def _envelope(self, request: Request, kind: str) -> Json:
        return {
            "id": f"chatcmpl-{self.issuer.number()}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }


def _usage(request: Request, reply: Reply) -> Json:
    if reply.usage == {}:
        return {}
    usage = usage_of(request, reply)
    counts: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total,
    }
    if any(usage.cache_details.values()):
        counts["prompt_tokens_details"] = usage.cache_details
    return {"usage": counts}
