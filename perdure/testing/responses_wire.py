"""Speaks OpenAI's Responses API."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perdure.testing.responses_rules import check_request
from perdure.testing.script import Reply, Request
from perdure.testing.tokens import usage_of
from perdure.testing.views import Json
from perdure.testing.wire import Wire, finish_reason, openai_error, pieces

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _Output(NamedTuple):
    opening: Json
    """The item as it is announced."""
    events: Iterable[Json]
    content: Json
    """What the finished item adds."""


class ResponsesWire(Wire):
    api = "responses"
    path = "/v1/responses"
    limit_fields = ("max_output_tokens",)

    def check(self, request: Request) -> None:
        check_request(request.body, self.issuer)

    def overflow(self, request: Request, prompt: int, output: int, window: int) -> Reply:
        """A streaming caller gets a 200, and learns of the overflow from the stream."""
        code = "context_length_exceeded"
        message = (
            "Your input exceeds the context window of this model. Please adjust your input and try again."
        )
        response = self._response(request)
        failed = response | {"status": "failed", "error": {"code": code, "message": message}}
        events = [
            *_opening(response),
            {"type": "error", "error": openai_error(400, message, code) | {"param": "input"}},
            _event("failed", response=failed),
        ]
        return Reply(chunks=list(_numbered(events)))

    def events(self, request: Request, reply: Reply) -> Iterator[Json]:
        return _numbered(self._events(request, reply))

    def _events(self, request: Request, reply: Reply) -> Iterator[Json]:
        response = self._response(request)
        yield from _opening(response)
        reason = _INCOMPLETE.get(finish_reason(reply))
        status = "incomplete" if reason else "completed"
        outputs = list(self._outputs(request, reply))
        items = []
        for index, (opening, events, content) in enumerate(outputs):
            item = opening | content
            if "status" in item:
                item["status"] = status if index == len(outputs) - 1 else "completed"
            items.append(item)
            yield _event("output_item.added", output_index=index, item=opening)
            for event in events:
                yield event | {"output_index": index, "item_id": item["id"]}
            yield _event("output_item.done", output_index=index, item=item)
        if not reply.hang_up:
            ending = {
                "status": status,
                "output": items,
                "incomplete_details": {"reason": reason} if reason else None,
                "usage": _usage(request, reply),
            }
            yield _event(status, response=response | ending)

    def _outputs(self, request: Request, reply: Reply) -> Iterator[_Output]:
        if reply.reasoning:
            item_id = f"rs_{self.issuer.number()}"
            part: Json = {"type": "summary_text", "text": reply.reasoning}
            content: Json = {"summary": [part]}
            if "reasoning.encrypted_content" in (request.body.get("include") or ()):
                content["encrypted_content"] = self.issuer.sign(item_id)
            events = _part_events(part, "reasoning_summary_part", "reasoning_summary_text", summary_index=0)
            yield _Output({"id": item_id, "type": "reasoning", "summary": []}, events, content)
        if reply.text:
            part = {"type": "output_text", "text": reply.text, "annotations": []}
            opening = self._item("msg", type="message", role="assistant", content=[])
            events = _part_events(part, "content_part", "output_text", content_index=0, logprobs=[])
            yield _Output(opening, events, {"content": [part]})
        for name, arguments in reply.calls:
            call_id = f"call_{self.issuer.number()}"
            opening = self._item("fc", type="function_call", call_id=call_id, name=name, arguments="")
            events = _deltas("function_call_arguments", "arguments", arguments)
            yield _Output(opening, events, {"arguments": arguments})

    def _item(self, prefix: str, **fields: object) -> Json:
        return {"id": f"{prefix}_{self.issuer.number()}", "status": "in_progress", **fields}

    def _response(self, request: Request) -> Json:
        return self._item(
            "resp",
            object="response",
            created_at=int(time.time()),
            model=request.model,
            output=[],
            error=None,
            incomplete_details=None,
            usage=None,
            parallel_tool_calls=request.body.get("parallel_tool_calls", True),
            tool_choice=request.body.get("tool_choice", "auto"),
            tools=request.body.get("tools") or [],
        )


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _opening(response: Json) -> list[Json]:
    return [_event("created", response=response), _event("in_progress", response=response)]


def _numbered(events: Iterable[Json]) -> Iterator[Json]:
    return (event | {"sequence_number": number} for number, event in enumerate(events))


def _deltas(kind: str, name: str, text: str, **fields: object) -> Iterator[Json]:
    for piece in pieces(text):
        yield _event(f"{kind}.delta", delta=piece, **fields)
    yield _event(f"{kind}.done", **{name: text}, **fields)


def _part_events(part: Json, part_kind: str, text_kind: str, **fields: object) -> Iterator[Json]:
    yield _event(f"{part_kind}.added", part=part | {"text": ""}, **fields)
    yield from _deltas(text_kind, "text", part["text"], **fields)
    yield _event(f"{part_kind}.done", part=part, **fields)


def _usage(request: Request, reply: Reply) -> Json:
    usage = usage_of(request, reply)
    reasoning = min(len(reply.reasoning) // 4, usage.completion_tokens)
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": usage.cache_details,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage.total,
    }
