"""The routes behind `perdure model` and `perdure usage`."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field

from perdure.errors import SettingsError, UsageError
from perdure.gateway.http.wire import CALLER, json_response, parse_body, parse_query, require_owner
from perdure.gateway.inbox import Inbox
from perdure.gateway.submissions import check_name
from perdure.models import catalogue
from perdure.models.presets import presets
from perdure.models.targets import Target, callable_target, resolve
from perdure.settings.editing import set_in_config
from perdure.store import sessions, usage


class _Listing(BaseModel):
    settings: dict[str, str]
    search: str | None = None


class _Switch(BaseModel):
    settings: dict[str, str]
    model: str
    session: str | None = None


class _UsageQuery(BaseModel):
    by: usage.Grouping = "day"
    days: int = Field(30, ge=1, le=36_500)
    session: str | None = None


@dataclass
class ModelRoutes:
    inbox: Inbox

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/models", self.models),
            web.put("/api/model", self.switch),
            web.get("/api/usage", self.usage),
        ]

    async def models(self, request: web.Request) -> web.Response:
        require_owner(request)
        body = await parse_body(request, _Listing)
        settings = self.inbox.settings.for_shell(body.settings)
        if body.search is None:
            roles = [("main", settings.model), ("cheap", settings.cheap_model)]
            roles += [("fallback", ref) for ref in settings.fallback_models]
            return json_response([_describe(resolve(settings, ref), role) for role, ref in roles if ref])
        vendors = {name: preset.catalogue for name, preset in presets().providers.items() if preset.catalogue}
        refs = [
            f"{name}@{provider}"
            for provider, vendor in vendors.items()
            for name in catalogue.names_at(vendor)
        ]
        found = []
        for ref in refs:
            if body.search.lower() in ref.lower():
                with suppress(SettingsError):
                    found.append(_describe(resolve(settings, ref), None) | {"model": ref})
        return json_response(found)

    async def switch(self, request: web.Request) -> web.Response:
        require_owner(request)
        body, store = await parse_body(request, _Switch), self.inbox.store
        target = callable_target(self.inbox.settings.for_shell(body.settings), body.model)
        if body.session is None:
            set_in_config(self.inbox.home, "model", body.model)
            if self.inbox.settings.for_shell(body.settings).model != body.model:
                raise SettingsError(
                    "config.yaml now has that model, but PERDURE_MODEL overrides it: unset that."
                )
        else:
            session = await store.read(
                sessions.get, request[CALLER], check_name("session name", body.session)
            )
            await store.write(sessions.set_model, session.id, body.model)
            await self.inbox.look_again(session.id)
        return json_response(_describe(target, "main"))

    async def usage(self, request: web.Request) -> web.Response:
        query, store, user = parse_query(request, _UsageQuery), self.inbox.store, request[CALLER]
        if query.by == "step" and query.session is None:
            raise UsageError("Usage by step needs a session.")
        name = query.session and check_name("session name", query.session)
        session_id = (await store.read(sessions.get, user, name)).id if name else None
        since = (date.today() - timedelta(days=query.days - 1)).isoformat()
        totals = await store.read_at_length(usage.totals, user, query.by, since, session_id)
        return json_response(
            [{query.by: total.group, **total.model_dump(exclude={"group"})} for total in totals]
        )


def _describe(target: Target, role: str | None) -> dict[str, Any]:
    facts = {
        "model": target.ref,
        "role": role,
        "provider": target.provider,
        "api": target.api,
        "url": target.endpoint,
    }
    return facts | {"context_window": target.known_window} | target.listing.prices()
