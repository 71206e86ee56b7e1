"""Serves a script as an OpenAI-compatible provider, on loopback, from a thread of its own."""

import asyncio
import inspect
import itertools
import json
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

from aiohttp import web

from perdure.testing.rules import violation
from perdure.testing.script import Reply, Request, Script

_PIECE = 24


class ScriptedModel:
    """Use it as a context manager. `script` may be replaced at any time."""

    def __init__(
        self,
        script: Script = (),
        *,
        name: str = "scripted-model",
        key: str | None = "scripted-key",
        record: bool = True,
    ) -> None:
        self.script = script
        self.name = name
        self.key = key
        """None admits anyone."""
        self.requests: list[Request] = []
        """Those that reached the script, unless `record` is off."""
        self.violations: list[str] = []
        """Why requests were refused as malformed."""
        self.record = record
        self._ids = itertools.count(1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scripted model", daemon=True)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point Perdure at this model."""
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": self.key or "", "PERDURE_MODEL": self.name}

    def __enter__(self) -> Self:
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self) -> None:
        app = web.Application(client_max_size=1 << 28)
        app.add_routes(
            [web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)]
        )
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": self.name, "object": "model"}]})

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        raw = await http.read()
        received_at = time.perf_counter()
        request = Request(json.loads(raw), http.headers, len(raw), received_at)
        given_key = http.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.key is not None and given_key != self.key:
            return _error(401, f"Incorrect API key provided: {given_key}", "invalid_api_key")
        if request.body.get("model") != self.name:
            return _error(404, f"The model `{request.body.get('model')}` does not exist", "model_not_found")
        if problem := violation(request.body):
            self.violations.append(problem)
            return _error(400, problem)
        if self.record:
            self.requests.append(request)
        reply = await self._reply_to(request)
        await asyncio.sleep(reply.delay)
        if reply.status != 200:
            return _error(reply.status, reply.text, headers=reply.headers)
        if request.body.get("stream"):
            return await self._stream(http, request, reply)
        message = {
            "role": "assistant",
            "content": reply.text or None,
            "tool_calls": self._calls(reply) or None,
        }
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
        return web.json_response(
            self._envelope("chat.completion") | {"choices": [choice], "usage": _usage(request, reply)}
        )

    async def _reply_to(self, request: Request) -> Reply:
        if callable(self.script):
            entry: Any = self.script
        elif request.step <= len(self.script):
            entry = self.script[request.step - 1]
        else:
            entry = Reply(f"The script has no step {request.step}.", status=400)
        reply = entry(request) if callable(entry) else entry
        resolved: Reply = await reply if inspect.isawaitable(reply) else reply
        return resolved

    async def _stream(self, http: web.Request, request: Request, reply: Reply) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **reply.headers})
        try:
            await response.prepare(http)
            for chunk in self._chunks(request, reply) if reply.chunks is None else reply.chunks:
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
                if reply.chunk_delay:
                    await asyncio.sleep(reply.chunk_delay)
            await response.write_eof(b"" if reply.hang_up else b"data: [DONE]\n\n")
        except ConnectionError:
            pass  # Tests kill the caller.
        return response

    def _chunks(self, request: Request, reply: Reply) -> Iterator[Mapping[str, Any]]:
        envelope = self._envelope("chat.completion.chunk")

        def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
            return envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

        yield chunk({"role": "assistant"})
        for piece in _pieces(reply.text):
            yield chunk({"content": piece})
        for index, call in enumerate(self._calls(reply)):
            function = call["function"]
            yield chunk({"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]})
            for piece in _pieces(function["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        if not reply.hang_up:
            yield chunk({}, _finish_reason(reply))
            if (request.body.get("stream_options") or {}).get("include_usage"):
                yield envelope | {"choices": [], "usage": _usage(request, reply)}

    def _calls(self, reply: Reply) -> list[dict[str, Any]]:
        return [
            {
                "id": f"call_{next(self._ids)}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for name, arguments in reply.calls
        ]

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{next(self._ids)}",
            "object": kind,
            "created": int(time.time()),
            "model": self.name,
        }


def _pieces(text: str) -> list[str]:
    size = max(_PIECE, len(text) // 200)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _finish_reason(reply: Reply) -> str:
    return reply.finish_reason or ("tool_calls" if reply.calls else "stop")


def _usage(request: Request, reply: Reply) -> dict[str, int]:
    """At four bytes a token."""
    prompt, completion = request.size // 4, 1 + len(reply.text + "".join(a for _, a in reply.calls)) // 4
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _error(
    status: int, message: str, code: str | None = None, headers: Mapping[str, str] | None = None
) -> web.Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return web.json_response(body, status=status, headers=headers)
