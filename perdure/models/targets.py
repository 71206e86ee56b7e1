"""From a model's name in the settings to everything needed to call it."""

import difflib
import re
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from pydantic import HttpUrl

from perdure.errors import SettingsError
from perdure.models.catalogue import Listing
from perdure.models.presets import Dialect, Preset, presets
from perdure.settings.options import Api, ModelOptions, ProviderOptions, Settings

ASSUMED_WINDOW = 128_000
_DEFAULT = "default"
"""The provider that OPENAI_BASE_URL names."""


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    provider: str
    is_on_usual_provider: bool
    api: Api
    url: HttpUrl = field(repr=False)
    keys: tuple[str, ...] = field(repr=False)
    key_setting: str
    """Where a user would put its key."""
    dialect: Dialect
    guidance: str
    listing: Listing
    declared_window: int | None
    headers: dict[str, str] = field(repr=False)
    extra_body: dict[str, Any]
    cache_seconds: float
    timeout: float
    learnt_window: int | None = None

    @property
    def ref(self) -> str:
        return self.name if self.is_on_usual_provider else f"{self.name}@{self.provider}"

    @property
    def endpoint(self) -> str:
        """The address, without any password or query."""
        return f"{self.url.scheme}://{self.url.host}:{self.url.port}{(self.url.path or '').rstrip('/')}"

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.endpoint, self.api, self.name

    @property
    def known_window(self) -> int | None:
        return min(filter(None, [self.declared_window, self.learnt_window]), default=None)

    @property
    def window(self) -> int:
        return self.known_window or ASSUMED_WINDOW


class Lineup(NamedTuple):
    main: Target
    cheap: Target | None
    fallbacks: tuple[Target, ...]

    @property
    def for_turns(self) -> list[Target]:
        return [self.main, *self.fallbacks]

    @property
    def for_side_work(self) -> list[Target]:
        return [*filter(None, [self.cheap]), *self.for_turns]


@lru_cache(128)
def lineup(settings: Settings, session_model: str | None = None) -> Lineup:
    """Raises SettingsError unless every model in it can be called."""
    if not (main := session_model or settings.model):
        raise SettingsError("No model is set: run `perdure model NAME`, or set PERDURE_MODEL.")
    cheap = callable_target(settings, settings.cheap_model) if settings.cheap_model else None
    fallbacks = tuple(callable_target(settings, ref) for ref in settings.fallback_models)
    return Lineup(callable_target(settings, main), cheap, fallbacks)


def callable_target(settings: Settings, ref: str) -> Target:
    target = resolve(settings, ref)
    if not target.keys and (vendor := _preset_at(target.url)) and not vendor.local:
        other = ", and OPENAI_BASE_URL for a provider other than OpenAI" * (
            target.key_setting == "OPENAI_API_KEY"
        )
        raise SettingsError(f"No API key is set for {target.name}: set {target.key_setting}{other}.")
    if target.api == "anthropic" and find_spec("anthropic") is None:
        raise SettingsError(
            f"{target.ref} needs an extra: in Perdure's folder, run pip install '.[anthropic]'."
        )
    return target


@lru_cache(256)
def resolve(settings: Settings, ref: str) -> Target:
    name, provider = _split(settings, ref)
    own = settings.providers.get(provider, ProviderOptions())
    named = presets().providers.get(provider)
    url = own.base_url or (settings.openai_base_url if provider == _DEFAULT else None)
    if own.preset and own.preset not in presets().providers:
        raise SettingsError(f"`providers.{provider}.preset` must be one of {', '.join(presets().providers)}.")
    preset = presets().providers.get(own.preset or provider) or (_preset_at(url) if url else None)
    if not (url := url or (preset.base_url if preset else None)):
        raise SettingsError(f"The provider `{provider}` needs a `base_url` or a `preset`.")

    # A vendor's key goes only to the provider of that name, never to one that borrows its preset.
    key_setting = "OPENAI_API_KEY" if provider == _DEFAULT else named and named.key_variable
    keys = own.api_key or tuple(settings.vendor_keys.get(key_setting or "", "").replace(",", " ").split())
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise SettingsError(f"{key_setting} is not valid: a key holds no non-ASCII characters.")

    options = settings.models.get(ref.lower()) or settings.models.get(name.lower()) or ModelOptions()
    listing = Listing.look_up(
        name, preset.catalogue if preset else None, options, local=bool(preset and preset.local)
    )
    is_main = settings.model is not None and _split(settings, settings.model) == (name, provider)
    windows = [options.context_window, settings.context_window if is_main else None]
    families = [family for family in presets().families if re.search(family.match, name, re.IGNORECASE)]
    # OPENAI_BASE_URL promises OpenAI's API, even at a host that has one of its own.
    api = own.api or (preset.api if preset and (provider, preset.api) != (_DEFAULT, "anthropic") else "chat")
    dialects = [
        {"cache_control": api == "anthropic"},
        *(f.dialect for f in families),
        preset.dialect if preset else {},
    ]
    return Target(
        name=name,
        provider=provider,
        is_on_usual_provider=provider == _DEFAULT and not settings.provider,
        api=api,
        url=url,
        keys=keys,
        key_setting=key_setting if key_setting and not own.api_key else f"`providers.{provider}.api_key`",
        dialect=Dialect(**{key: value for dialect in dialects for key, value in dialect.items()}),
        guidance=" ".join(family.guidance for family in families if family.guidance),
        listing=listing,
        declared_window=next(filter(None, [*windows, listing.context_window, settings.context_window]), None),
        headers=own.headers,
        extra_body=own.extra_body | options.extra_body,
        cache_seconds=preset.cache_seconds if preset else 300,
        timeout=settings.model_timeout,
    )


def _split(settings: Settings, ref: str) -> tuple[str, str]:
    """`@` parts a name from its provider, since names have slashes and colons of their own."""
    if not (ref.strip() and ref.isprintable() and len(ref) <= 200):
        raise SettingsError("A model's name must be 1 to 200 printable characters.")
    name, _, provider = ref.rpartition("@")
    if not (name and provider[:1].isalpha()):  # Some names end in @ and a date.
        name, provider = ref, settings.provider or (_DEFAULT if settings.openai_base_url else "openai")
    provider, known = provider.lower(), [*settings.providers, *presets().providers]
    if provider not in known and not (provider == _DEFAULT and settings.openai_base_url):
        close = difflib.get_close_matches(provider, known, 1)
        hint = f": did you mean `{close[0]}`?" if close else f"; the providers are {', '.join(known)}."
        raise SettingsError(f"There is no provider `{provider}`{hint}")
    # With OPENAI_BASE_URL set, OPENAI_API_KEY is that server's key and must not go to OpenAI.
    own = settings.providers.get(provider)
    if provider == "openai" and settings.openai_base_url and not (own and (own.api_key or own.base_url)):
        provider = _DEFAULT
    return name, provider


def _preset_at(url: HttpUrl) -> Preset | None:
    """vLLM's port is anybody's, so of the local servers only Ollama is known by its address."""
    if url.port == presets().providers["ollama"].base_url.port:
        return presets().providers["ollama"]
    return next(
        (p for p in presets().providers.values() if p.base_url.host == url.host and not p.local), None
    )
