"""Prices and context windows, from the data that ships inside genai-prices. Nothing is fetched."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, Provider

from perdure.schemas.messages import Usage
from perdure.settings.options import ModelOptions

_PRICES = ("input_price", "output_price", "cached_price", "cache_write_price")


@dataclass(frozen=True)
class Listing:
    """What is known of one model: the user's word where they gave it, else the catalogue's."""

    options: ModelOptions
    found: tuple[Provider, ModelInfo] | None
    free: bool = False

    @classmethod
    def look_up(cls, name: str, vendor: str | None, options: ModelOptions, *, local: bool) -> Self:
        # Behind an unknown proxy the name is all there is to go by. `vendor/name` is OpenRouter's form.
        for vendor_id in [] if local else [vendor] if vendor else [None, "openrouter"]:
            try:
                return cls(options, get_snapshot().find_provider_model(name, None, vendor_id, None))
            except LookupError:
                continue
        return cls(options, None, free=local)

    @property
    def context_window(self) -> int | None:
        return self.options.context_window or (self.found[1].context_window if self.found else None)

    def cost(self, usage: Usage) -> float | None:
        cached = min(usage.cached_tokens, usage.prompt_tokens)
        written = min(usage.cache_write_tokens, usage.prompt_tokens - cached)
        if any(getattr(self.options, name) is not None for name in _PRICES):
            counts = (usage.prompt_tokens - cached - written, usage.completion_tokens, cached, written)
            return (
                sum(count * price for count, price in zip(counts, self._overridden_prices(), strict=True))
                / 1e6
            )
        if self.found is None:
            return 0 if self.free else None
        provider, model = self.found
        counted = genai_prices.Usage(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            cache_read_tokens=cached,
            cache_write_tokens=written,
        )
        return float(
            model.calc_price(counted, provider, genai_request_timestamp=datetime.now(UTC)).total_price
        )

    def prices(self) -> dict[str, float | None]:
        """Per million tokens, for a short request."""
        samples = (
            Usage(prompt_tokens=1000),
            Usage(completion_tokens=1000),
            Usage(prompt_tokens=1000, cached_tokens=1000),
            Usage(prompt_tokens=1000, cache_write_tokens=1000),
        )
        costs = map(self.cost, samples)
        return {name: cost and round(cost * 1000, 6) for name, cost in zip(_PRICES, costs, strict=True)}

    def _overridden_prices(self) -> list[float]:
        own = self.options
        listed = Listing(ModelOptions(), self.found).prices()
        if own.input_price is not None:  # The catalogue's discounts were on another price.
            listed |= dict.fromkeys(("cached_price", "cache_write_price"), own.input_price)
        return [(listed[name] or 0) if (price := getattr(own, name)) is None else price for name in _PRICES]


def names_at(vendor: str) -> list[str]:
    return [
        model.id for model in get_snapshot().find_provider(None, vendor, None).models if not model.deprecated
    ]
