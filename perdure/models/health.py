"""What this process has learnt of each model and key, and so which to try next.

It is only advice. The waits themselves are the workflow's timers, and a restart costs one more probe.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from perdure.models.failures import Failure, ModelError
from perdure.models.targets import Target

QUICK_TRIES = 3
"""Failures in a row at which a model gives way to the next."""
_SHUN_SECONDS = {Failure.QUOTA: 600, Failure.BAD_KEY: 600, Failure.BAD_MODEL: 600, Failure.RATE_LIMIT: 10}
_OUTAGE_SHUN_SECONDS = 60
_OF_THE_KEY = (Failure.RATE_LIMIT, Failure.QUOTA, Failure.BAD_KEY)
_PERMANENT = (Failure.BAD_KEY, Failure.BAD_MODEL)


class Route(NamedTuple):
    target: Target
    key: str | None


@dataclass(frozen=True)
class Trouble:
    error: ModelError
    at: float
    in_a_row: int

    @property
    def is_permanent(self) -> bool:
        return self.error.failure in _PERMANENT

    @property
    def allowed_at(self) -> float:
        return self.at + self.error.retry_after

    @property
    def is_shunned(self) -> bool:
        usual = _SHUN_SECONDS.get(self.error.failure, _OUTAGE_SHUN_SECONDS * (self.in_a_row >= QUICK_TRIES))
        return time.time() < self.at + (self.error.retry_after or usual)


class Health:
    def __init__(self) -> None:
        self._troubles: LRUCache[tuple[object, str | None], Trouble] = LRUCache(1000)
        self._lessons: dict[object, dict[str, Any]] = {}
        self._windows: dict[object, int] = {}

    def choose(self, chain: Sequence[Target]) -> Route:
        """The first route in good standing, or else the one likeliest to have recovered."""
        ranked = [(self.trouble(route), route) for route in self.routes(chain)]
        for trouble, route in ranked:
            if trouble is None or not trouble.is_shunned:
                return route
        return min(ranked, key=lambda pair: (pair[0].is_permanent, pair[0].allowed_at) if pair[0] else ())[1]

    def trouble(self, route: Route) -> Trouble | None:
        identity = route.target.identity
        found = filter(
            None, [self._troubles.get((identity, None)), self._troubles.get((identity, route.key))]
        )
        return max(found, key=lambda trouble: (trouble.is_shunned, trouble.at), default=None)

    def failed(self, route: Route, error: ModelError) -> None:
        subject = route.target.identity, route.key if error.failure in _OF_THE_KEY else None
        earlier = self._troubles.get(subject)
        self._troubles[subject] = Trouble(error, time.time(), earlier.in_a_row + 1 if earlier else 1)

    def succeeded(self, route: Route) -> None:
        for key in (None, route.key):
            self._troubles.pop((route.target.identity, key), None)

    def learn_dialect(self, target: Target, correction: dict[str, Any]) -> None:
        self._lessons.setdefault(target.identity, {}).update(correction)

    def learn(self, target: Target, error: ModelError) -> None:
        self.learn_dialect(target, error.correction)
        if error.failure is Failure.OVERFLOW and error.limit:
            # Under the declared window too, so that a new setting starts afresh.
            self._windows[target.identity, target.declared_window] = max(error.limit, 2048)

    def as_learnt(self, target: Target) -> Target:
        if lessons := self._lessons.get(target.identity):
            target = replace(target, dialect=target.dialect.model_copy(update=lessons))
        if window := self._windows.get((target.identity, target.declared_window)):
            target = replace(target, learnt_window=window)
        return target

    def routes(self, chain: Sequence[Target]) -> list[Route]:
        return [Route(target, key) for target in map(self.as_learnt, chain) for key in target.keys or [None]]
