"""Streams a request through the `openai` client, for both of its APIs."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import openai
from cachetools import LRUCache

from perdure.models.apis.base import CONNECT_SECONDS, Json, while_it_flows
from perdure.models.failures import Failure, ModelError, classify, unreachable
from perdure.models.health import Route


class _Events(openai.AsyncStream[object]):
    """The library hides whether a stream ended with [DONE] or merely stopped."""

    said_done = False

    async def _iter_events(self) -> AsyncIterator[Any]:
        async for event in super()._iter_events():
            self.said_done = event.data.startswith("[DONE]")
            if event.data.strip():
                yield event


class OpenAITransport:
    def __init__(self) -> None:
        self._http = openai.DefaultAioHttpClient()
        self._clients: LRUCache[tuple[str, str | None], openai.AsyncOpenAI] = LRUCache(64)

    async def stream(
        self, route: Route, path: str, body: bytes, headers: dict[str, str], on_event: Callable[[Json], None]
    ) -> bool:
        """Whether the stream ended with [DONE]."""
        target, count = route.target, 0
        options: openai.RequestOptions = {
            "headers": headers if route.key else {**headers, "Authorization": openai.omit},
            "timeout": openai.Timeout(target.timeout, connect=CONNECT_SECONDS),
        }
        try:
            async with await self._client(route).post(
                path, content=body, options=options, cast_to=object, stream=True, stream_cls=_Events
            ) as events:
                async for event in while_it_flows(events, target):
                    count += 1
                    on_event(event)
        except openai.APIStatusError as error:
            raise classify(target, error.status_code, error.body, error.response.headers) from None
        except (openai.APIConnectionError, aiohttp.ClientError) as error:
            raise unreachable(target, error.__cause__) from None
        except openai.APIError as error:
            raise classify(target, None, error.body, {}) from None
        kind = events.response.headers.get("content-type", "nothing")
        if count == 0 and "event-stream" not in kind:
            raise ModelError(
                Failure.BAD_MODEL, f"{target.endpoint} sent {kind}, not a stream: check the address."
            )
        return events.said_done

    async def aclose(self) -> None:
        await self._http.aclose()

    def _client(self, route: Route) -> openai.AsyncOpenAI:
        url, key = account = str(route.target.url), route.key
        if account not in self._clients:
            # With no key given, the client would take one from this process's own environment.
            # Retries belong to the workflow, where the waits are durable and visible.
            self._clients[account] = openai.AsyncOpenAI(
                base_url=url, api_key=key or "none", max_retries=0, http_client=self._http
            )
        return self._clients[account]
