"""One call to one model, by whichever API it speaks."""

import asyncio
import importlib
import os
from collections.abc import Awaitable, Callable

from pydantic_core import PydanticSerializationError, to_json

from perdure.models.apis.base import Api, Prompt
from perdure.models.apis.chat import ChatApi
from perdure.models.apis.responses import ResponsesApi
from perdure.models.draft import Draft, OnText
from perdure.models.failures import Failure, ModelError
from perdure.models.health import Health, Route
from perdure.models.markup import MarkupFilter
from perdure.models.targets import Target
from perdure.schemas.messages import AssistantMessage, Usage
from perdure.telemetry import observing

_BYTES_PER_TOKEN = 4
"""For a provider that reports no usage."""
_OUTAGES = (Failure.OUTAGE, Failure.UNREACHABLE)
_SDK_HEADER_VARIABLES = (
    "OPENAI_CUSTOM_HEADERS",
    "OPENAI_ORG_ID",
    "OPENAI_PROJECT_ID",
    "ANTHROPIC_CUSTOM_HEADERS",
)


class ModelClient:
    def __init__(self) -> None:
        # The SDKs would send these to every provider. `providers.NAME.headers` sends them to one.
        for name in _SDK_HEADER_VARIABLES:
            os.environ.pop(name, None)
        self.health = Health()
        self._apis: dict[str, Api] = {"chat": ChatApi()}

    async def api(self, target: Target) -> Api:
        if target.api == "anthropic" and target.api not in self._apis:
            # Importing the SDK takes a second, which the event loop cannot spare.
            module = await asyncio.to_thread(
                importlib.import_module, "perdure.models.apis.anthropic_messages"
            )
            if target.api not in self._apis:
                self._apis[target.api] = module.AnthropicApi()
        elif target.api not in self._apis:
            self._apis[target.api] = ResponsesApi()
        return self._apis[target.api]

    async def complete(
        self,
        route: Route,
        prompt: Prompt,
        *,
        purpose: str,
        max_output: int | None = None,
        on_text: OnText | None = None,
        on_waste: Callable[[Usage], Awaitable[None]] | None = None,
    ) -> AssistantMessage:
        """Raises ModelError. `on_waste` gets the usage of a reply that began and was of no use."""
        target = route.target
        with observing.model_call(target.provider, target.name, purpose) as span:

            async def wasted(used: Usage) -> None:
                observing.count_usage(span, target.name, used)
                if on_waste:
                    await on_waste(used)

            try:
                reply = await self._complete(route, prompt, purpose, max_output, on_text, wasted)
            except ModelError as error:
                span.error = error.failure.name.lower()
                raise
            observing.count_usage(span, target.name, reply.usage)
            return reply

    async def _complete(
        self,
        route: Route,
        prompt: Prompt,
        purpose: str,
        max_output: int | None,
        on_text: OnText | None,
        on_waste: Callable[[Usage], Awaitable[None]],
    ) -> AssistantMessage:
        target = route.target
        api = await self.api(target)
        body = api.body(target, prompt, max_output or target.listing.options.max_output_tokens)
        headers = target.headers | {"Content-Type": "application/json", "X-Perdure-Purpose": purpose}
        draft = Draft(
            MarkupFilter(unopened_thinking=target.dialect.unopened_thinking), on_text or (lambda *_: None)
        )
        try:
            try:
                await api.stream(route, body, headers, draft)
                reply = draft.finish()
                to_json(reply)  # What cannot be stored must fail here, where it can be asked for again.
            except (
                ValueError,
                TypeError,
                AttributeError,
                LookupError,
                RecursionError,
                PydanticSerializationError,
            ):
                raise ModelError(
                    Failure.BAD_REPLY, "The provider's reply is not in the form of its API."
                ) from None
        except (ModelError, asyncio.CancelledError) as error:
            if draft.usage.prompt_tokens or draft.output_bytes:
                await on_waste(_priced(target, prompt, draft))
            # Waiting out an outage is free. Asking again and again for a reply that breaks off is not.
            if isinstance(error, ModelError) and draft.output_bytes and error.failure in _OUTAGES:
                error.failure = Failure.BAD_REPLY
            raise
        self.health.succeeded(route)
        if draft.text.saw_stray_close:
            self.health.learn_dialect(target, {"unopened_thinking": True})
        elif target.dialect.unopened_thinking and not reply.reasoning:
            self.health.learn_dialect(target, {"unopened_thinking": False})
        facts = {"model": target.ref, "usage": _priced(target, prompt, draft), "request_bytes": prompt.weight}
        return reply.model_copy(update=facts)

    async def aclose(self) -> None:
        for api in self._apis.values():
            await api.aclose()


def _priced(target: Target, prompt: Prompt, draft: Draft) -> Usage:
    usage = draft.usage
    if not (usage.prompt_tokens and usage.completion_tokens):
        estimates = {
            "prompt_tokens": usage.prompt_tokens or prompt.weight // _BYTES_PER_TOKEN,
            "completion_tokens": usage.completion_tokens or -(-draft.output_bytes // _BYTES_PER_TOKEN),
        }
        usage = usage.model_copy(update=estimates | {"estimated": True})
    return usage if usage.cost is not None else usage.model_copy(update={"cost": target.listing.cost(usage)})
