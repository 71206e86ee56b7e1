"""Speaks Anthropic's Messages API."""

from collections.abc import Iterator, Mapping

from perdure.testing.anthropic_rules import check_request
from perdure.testing.rules import require
from perdure.testing.script import Reply, Request
from perdure.testing.tokens import usage_of
from perdure.testing.views import Json
from perdure.testing.wire import Wire, finish_reason, pieces

_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class AnthropicWire(Wire):
    api = "anthropic"
    path = "/v1/messages"
    limit_fields = ("max_tokens",)

    def key(self, headers: Mapping[str, str]) -> str:
        # Anthropic's SDK sends the key as a bearer token; other clients use this header.
        return headers.get("x-api-key") or super().key(headers)

    def check(self, request: Request) -> None:
        require(request.headers.get("anthropic-version"), "anthropic-version", "header is required")
        check_request(request.body, self.issuer)

    def error(self, status: int, message: str, code: str | None = None) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {
            "type": "error",
            "error": {"type": kind, "message": message},
            "request_id": f"req_{self.issuer.number()}",
        }

    def overflow(self, request: Request, prompt: int, output: int, window: int) -> Reply:
        if prompt > window:
            return self.failure(400, f"prompt is too long: {prompt} tokens > {window} maximum")
        return self.failure(
            400,
            f"input length and `max_tokens` exceed context limit: {prompt} + {output} > {window}, "
            "decrease input length or `max_tokens` and try again",
        )

    def events(self, request: Request, reply: Reply) -> Iterator[Json]:
        usage = usage_of(request, reply)
        inputs = {
            # Unlike OpenAI's, this count leaves out what the cache read or wrote.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
        }
        message: Json = {
            "id": f"msg_{self.issuer.number()}",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": inputs | {"output_tokens": 1},
        }
        yield {"type": "message_start", "message": message}
        yield {"type": "ping"}
        for index, (block, deltas) in enumerate(self._blocks(reply)):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        if not reply.hang_up:
            reason = finish_reason(reply)
            yield {
                "type": "message_delta",
                "delta": {"stop_reason": _STOP_REASONS.get(reason, reason), "stop_sequence": None},
                "usage": inputs | {"output_tokens": usage.completion_tokens},
            }
            yield {"type": "message_stop"}

    def _blocks(self, reply: Reply) -> Iterator[tuple[Json, list[Json]]]:
        """Each block as it starts, with its deltas."""
        if reply.reasoning:
            signature = {"type": "signature_delta", "signature": self.issuer.sign(reply.reasoning)}
            thoughts = _deltas("thinking_delta", "thinking", reply.reasoning)
            yield {"type": "thinking", "thinking": "", "signature": ""}, [*thoughts, signature]
        if reply.text:
            yield {"type": "text", "text": ""}, _deltas("text_delta", "text", reply.text)
        for name, arguments in reply.calls:
            block = {"type": "tool_use", "id": f"toolu_{self.issuer.number()}", "name": name, "input": {}}
            yield block, _deltas("input_json_delta", "partial_json", arguments)


def _deltas(kind: str, name: str, text: str) -> list[Json]:
    return [{"type": kind, name: piece} for piece in pieces(text)]
