"""Runs one attempt at a model step under its key."""

from perdure.bus import Bus
from perdure.errors import SettingsError
from perdure.models.client import ModelClient
from perdure.models.targets import lineup
from perdure.models.tool_schemas import portable
from perdure.schemas.control import ModelRequest, ModelStep
from perdure.schemas.messages import AssistantMessage
from perdure.settings.live import LiveSettings
from perdure.steps import budgets, compacting, replying
from perdure.steps.scene import ASK_THE_STORE, Conversations, Scene
from perdure.store import turns
from perdure.store.database import Store
from perdure.tools.registry import Registry


class StepRunner:
    def __init__(
        self, store: Store, registry: Registry, settings: LiveSettings, bus: Bus, client: ModelClient
    ) -> None:
        self._store = store
        self._registry = registry
        self._settings = settings
        self._bus = bus
        self._client = client
        tools = [tool | {"parameters": portable(tool["parameters"])} for tool in registry.definitions]
        self._conversations = Conversations(store, tools)

    async def run(self, request: ModelRequest) -> ModelStep:
        outcome = await self._attempt(request)
        if isinstance(outcome, AssistantMessage):
            return ModelStep(calls=tuple(map(self._registry.plan, outcome.calls)), model=outcome.model)
        return outcome

    async def _attempt(self, request: ModelRequest) -> ModelStep | AssistantMessage:
        key = request.key
        found = await self._conversations.look_up(key)
        if not isinstance(found, tuple):
            return found or ASK_THE_STORE
        due, conversation = found
        scene = Scene(
            request, due.turn, due.session, conversation, self._settings.last_valid, self._store, self._bus
        )
        try:
            scene.settings = self._settings.for_turn(due.turn)
            lineup(scene.settings, due.session.model)
        except SettingsError as error:
            # They were sound when the message was accepted. A half-saved file, or a restart from a
            # shell without the key, must not cost the user the work done so far.
            return await scene.park("settings", f"The turn waits for its settings. {error}")
        if not self._conversations.advance(key, due, conversation, scene.settings):
            return ASK_THE_STORE

        limits = scene.settings.budgets
        if budgets.limits(limits) and (
            spent := await self._store.read(budgets.exhausted, limits, key, due.session.owner)
        ):
            return await scene.park("budget", spent)
        if due.turn.waiting and due.turn.waiting.needs_a_person:
            await self._store.write(turns.set_waiting, due.turn, None)
            scene.turn = due.turn.model_copy(update={"waiting": None})
        return await (compacting.compact if request.compact else replying.reply)(scene, self._client)
