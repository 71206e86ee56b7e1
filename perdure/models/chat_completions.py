"""One streamed request to an OpenAI-compatible provider."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, cast

import aiohttp
import openai
from cachetools import LRUCache
from pydantic_core import to_json

from perdure.models.assembly import ReplyBuilder
from perdure.models.conversation import Conversation
from perdure.models.errors import ModelError, explain
from perdure.schemas.messages import AssistantMessage
from perdure.settings import Settings

_CONNECT_SECONDS = 10


class _Chunks(openai.AsyncStream[object]):
    """The library hides whether a stream ended with [DONE] or merely stopped."""

    said_done = False

    async def _iter_events(self) -> AsyncIterator[Any]:
        async for event in super()._iter_events():
            self.said_done = event.data.startswith("[DONE]")
            yield event


class ChatCompletions:
    def __init__(self, tools: Sequence[dict[str, Any]]) -> None:
        self._tools = to_json([{"type": "function", "function": tool} for tool in tools])
        self._http = openai.DefaultAioHttpClient()
        self._clients: LRUCache[tuple[str, str | None], openai.AsyncOpenAI] = LRUCache(32)

    async def complete(
        self, settings: Settings, conversation: Conversation, on_text: Callable[[int, str], None]
    ) -> AssistantMessage:
        """Raises ModelError. `on_text` gets each piece of text with its offset in the reply."""
        model = settings.require_model()
        builder, offset = ReplyBuilder(), 0
        try:
            async with await self._request(settings, model, conversation) as stream:
                async for chunk in stream:
                    if text := builder.add(cast(dict[str, Any], chunk)):
                        on_text(offset, text)
                        offset += len(text)
            if builder.is_finished or stream.said_done:
                return builder.build(model)
        except openai.APIError as error:
            raise explain(error, settings) from None
        except (ValueError, TypeError, AttributeError, LookupError, aiohttp.ClientError):
            raise ModelError(
                "The provider's reply is not a Chat Completions stream.", transient=True
            ) from None
        if "event-stream" not in (kind := stream.response.headers.get("content-type", "nothing")):
            raise ModelError(
                f"The provider sent {kind}, not a stream: check OPENAI_BASE_URL.", transient=False
            )
        raise ModelError("The provider's reply ended before it was complete.", transient=True)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _request(self, settings: Settings, model: str, conversation: Conversation) -> _Chunks:
        # Ready-made bytes: the typed method would walk the whole transcript again at every step.
        body = (
            b'{"model":%b,"stream":true,"stream_options":{"include_usage":true},"tools":%b,"messages":[%b]}'
        )
        headers: dict[str, Any] = {"X-Perdure-Purpose": "turn", "Content-Type": "application/json"}
        if not settings.openai_api_key:
            headers["Authorization"] = openai.omit
        return await self._client(settings).post(
            "/chat/completions",
            content=body % (to_json(model), self._tools, conversation.encoded),
            options={
                "headers": headers,
                "timeout": openai.Timeout(settings.model_timeout, connect=_CONNECT_SECONDS),
            },
            cast_to=object,
            stream=True,
            stream_cls=_Chunks,
        )

    def _client(self, settings: Settings) -> openai.AsyncOpenAI:
        url, key = provider = str(settings.openai_base_url), settings.openai_api_key
        if provider not in self._clients:
            # With no key given, the client would take one from this process's own environment.
            # Retries belong to the workflow, where the waits are durable and visible.
            self._clients[provider] = openai.AsyncOpenAI(
                base_url=url, api_key=key or "none", max_retries=0, http_client=self._http
            )
        return self._clients[provider]
