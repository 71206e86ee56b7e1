"""Serves a script as a model provider, on loopback, from a thread of its own."""

import asyncio
import inspect
import json
import threading
import time
from collections.abc import Collection
from functools import partial
from typing import Any, Self

from aiohttp import web

from perdure.testing.anthropic_wire import AnthropicWire
from perdure.testing.chat_wire import ChatWire
from perdure.testing.issuer import Issuer
from perdure.testing.responses_wire import ResponsesWire
from perdure.testing.script import Reply, Request, Script
from perdure.testing.tokens import prompt_tokens
from perdure.testing.vendors import VendorName
from perdure.testing.views import Json
from perdure.testing.wire import Wire


class ScriptedModel:
    """Use it as a context manager. `script`, `window` and `vendor` may be replaced at any time."""

    def __init__(
        self,
        script: Script = (),
        *,
        name: str | Collection[str] = "scripted-model",
        key: str | Collection[str] | None = "scripted-key",
        record: bool = True,
        window: int | None = None,
        vendor: VendorName = "openai",
    ) -> None:
        self.script = script
        self.name = name
        self.key = key
        """None admits anyone."""
        self.window = window
        """The most tokens that a prompt and its output limit may add up to."""
        self.vendor = vendor
        """Whose dialect of Chat Completions to speak."""
        self.overflows = 0
        """How many requests were refused for exceeding `window`."""
        self.requests: list[Request] = []
        """Those that reached the script, unless `record` is off."""
        self.violations: list[str] = []
        """Why requests were refused as malformed."""
        self.record = record
        self._issuer = Issuer()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scripted model", daemon=True)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point Perdure at this model."""
        key, name = _accepted(self.key or "")[0], _accepted(self.name)[0]
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": key, "PERDURE_MODEL": name}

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
        app.router.add_get("/v1/models", self._models)
        for kind in (ChatWire, ResponsesWire, AnthropicWire):
            app.router.add_post(kind.path, partial(self._complete, kind))
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()

    async def _models(self, _: web.Request) -> web.Response:
        models = [{"id": name, "object": "model"} for name in _accepted(self.name)]
        return web.json_response({"object": "list", "data": models})

    async def _complete(self, kind: type[Wire], http: web.Request) -> web.StreamResponse:
        raw = await http.read()
        received_at = time.perf_counter()
        wire = ChatWire(self._issuer, self.vendor) if kind is ChatWire else kind(self._issuer)
        request = Request(
            _parse(raw), http.headers, len(raw), received_at, raw, wire.api, wire.key(http.headers)
        )
        reply = self._refusal(wire, request)
        if reply is None:
            if self.record:
                self.requests.append(request)
            reply = await self._reply_to(request)
        await asyncio.sleep(reply.delay)
        if reply.status != 200:
            body = wire.error(reply.status, reply.text) if reply.body is None else reply.body
            return web.json_response(body, status=reply.status, headers=reply.headers)
        if isinstance(wire, ChatWire) and not request.body.get("stream"):
            return web.json_response(wire.completion(request, reply))
        return await _stream(http, wire, request, reply)

    def _refusal(self, wire: Wire, request: Request) -> Reply | None:
        if self.key is not None and request.key not in _accepted(self.key):
            return wire.failure(401, f"Incorrect API key provided: {request.key}", "invalid_api_key")
        if request.model and request.model not in _accepted(self.name):
            return wire.failure(404, f"The model `{request.model}` does not exist", "model_not_found")
        if violation := wire.violation(request):
            self.violations.append(str(violation))
            return wire.refusal(violation)
        if self.window is not None:
            prompt, output = prompt_tokens(request), wire.output_limit(request)
            if prompt + output > self.window:
                self.overflows += 1
                return wire.overflow(request, prompt, output, self.window)
        return None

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


def _accepted(values: str | Collection[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _parse(raw: bytes) -> Json:
    """Anything but a JSON object is refused later, as an empty one."""
    try:
        body = json.loads(raw)
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


async def _stream(http: web.Request, wire: Wire, request: Request, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **reply.headers})
    try:
        await response.prepare(http)
        for event in wire.events(request, reply) if reply.chunks is None else reply.chunks:
            await response.write(wire.frame(event))
            if reply.chunk_delay:
                await asyncio.sleep(reply.chunk_delay)
        await response.write_eof(b"" if reply.hang_up else wire.end)
    except ConnectionError:
        pass  # Tests kill the caller.
    return response
