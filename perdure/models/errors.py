"""Turns a provider's failure into one sentence, and a verdict on trying again."""

import email.utils
import re
import time
from contextlib import suppress

import openai

from perdure.settings import Settings

_WORTH_RETRYING = {408, 409, 425, 429}


class ModelError(Exception):
    def __init__(self, message: str, *, transient: bool, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.transient = transient
        self.retry_after = retry_after


def explain(error: openai.APIError, settings: Settings) -> ModelError:
    url = settings.openai_base_url
    provider = f"{url.scheme}://{url.host}:{url.port}{(url.path or '').rstrip('/')}"  # Without any password.
    if isinstance(error, openai.APIConnectionError):
        # Not by type: the aiohttp transport reports a refused connection as a timeout.
        cause = _one_line(str(error.__cause__ or "")) or "timed out"
        cause = re.sub(r"^Cannot connect to host .*? \[(.*)\]$", r"\1", cause)
        return ModelError(f"Cannot reach the provider at {provider} ({cause}).", transient=True)

    said = _provider_words(error.body) or error.message
    # Providers quote the key that they refuse.
    said = _one_line(said.replace(settings.openai_api_key, "[key]") if settings.openai_api_key else said)
    if not isinstance(error, openai.APIStatusError):
        return ModelError(f"The provider failed in mid-reply ({said}).", transient=True)
    status = error.status_code
    if status == 401:
        problem = (
            "refused the key in OPENAI_API_KEY"
            if settings.openai_api_key
            else "needs a key in OPENAI_API_KEY"
        )
        return ModelError(f"The provider at {provider} {problem} ({said}).", transient=False)
    if status == 404:
        problem = f"has no model {settings.model!r}, or OPENAI_BASE_URL is wrong"
        return ModelError(f"The provider at {provider} {problem} ({said}).", transient=False)
    return ModelError(
        f"The provider answered with HTTP {status} ({said}).",
        transient=(status in _WORTH_RETRYING or status >= 500) and error.code != "insufficient_quota",
        retry_after=_retry_after(error.response.headers.get("retry-after", "")),
    )


def _provider_words(body: object) -> str:
    if isinstance(body, list) and body:
        return _provider_words(body[0])
    if isinstance(body, dict):
        return _provider_words(body.get("error") or body.get("message") or body.get("detail"))
    return body if isinstance(body, str) else ""


def _one_line(text: str) -> str:
    return " ".join(text.split())[:300].rstrip(".")


def _retry_after(header: str) -> float | None:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0, float(header))
    with suppress(ValueError):
        return max(0, email.utils.parsedate_to_datetime(header).timestamp() - time.time())
    return None
