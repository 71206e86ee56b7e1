"""Who is calling, and whether they may call now."""

import hashlib
import hmac
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from perdure.errors import SettingsError
from perdure.gateway.http.wire import CALLER, USER, error_response, is_signed
from perdure.gateway.inbox import Inbox
from perdure.schemas.rights import User
from perdure.store import users
from perdure.store.sessions import OWNER

POST_EVENT = "post_event"

_THE_OWNER = User(name=OWNER, role="admin", disabled=False)


def event_token(api_key: str, user: str, session: str, event: str) -> str:
    """Good for posting one event to one session, so that a build server need not hold a key."""
    scope = f"event\0{user}\0{session}\0{event.lower()}".encode(errors="replace")
    return f"event-{hmac.new(api_key.encode(), scope, hashlib.sha256).hexdigest()[:40]}.{user}"


@dataclass
class Admission:
    inbox: Inbox
    command_token: str
    last_request: float = field(default_factory=time.monotonic)
    _rested_at: dict[str, float] = field(default_factory=dict)
    """For each user, when their allowance of requests will be whole again."""

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or is_signed(request):
            return await handler(request)
        with suppress(SettingsError):  # Whoever gets past this is told what is wrong.
            self.inbox.settings.current()
        if self._is_from_a_foreign_page(request):
            return error_response(403, "Requests from other sites' pages are refused.", "foreign_origin")
        if not (user := await self._identify(request)):
            return error_response(401, "The API key is missing or wrong.", "invalid_api_key")
        if user is not _THE_OWNER and (wait := self._wait_for(user.name)):
            limit = self.inbox.settings.last_valid.requests_per_minute
            response = error_response(429, f"The limit is {limit} requests a minute.", "rate_limit_exceeded")
            response.headers["Retry-After"] = str(math.ceil(wait))
            return response
        request[CALLER], request[USER], self.last_request = user.name, user, time.monotonic()
        return await handler(request)

    async def _identify(self, request: web.Request) -> User | None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        given, owners_key, route = given.strip(), self.inbox.api_key(), request.match_info
        if scheme.lower() != "bearer" or not given:
            return None
        if any(_is_same(given, key) for key in (owners_key, self.command_token)):
            return _THE_OWNER
        name = given.partition(".")[2]
        if name and owners_key and route.route.name == POST_EVENT:
            is_valid = _is_same(given, event_token(owners_key, name, route["name"], route["event"]))
            user = await self.inbox.store.read(users.find, name) if is_valid else None
            return None if user is None or user.disabled else user
        return await self.inbox.store.glance(users.with_key, given)

    def _is_from_a_foreign_page(self, request: web.Request) -> bool:
        """Not judged by the Host header, which a page can choose by rebinding its own name."""
        if (origin := request.headers.get("Origin")) is None:
            return False
        public = urlsplit(str(self.inbox.settings.last_valid.public_url or ""))
        port = request.get_extra_info("sockname", ("", 0))[1]
        own = [f"http://{host}:{port}" for host in ("127.0.0.1", "localhost", "[::1]")]
        return origin not in (*own, f"{public.scheme}://{public.netloc}")

    def _wait_for(self, user: str) -> float:
        now, cost = time.monotonic(), 60 / self.inbox.settings.last_valid.requests_per_minute
        rested_at = max(now, self._rested_at.get(user, now)) + cost
        if rested_at - now <= 60.001:
            self._rested_at[user] = rested_at
            return 0
        return rested_at - now - 60


def _is_same(given: str, key: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), key.encode(errors="replace"))
