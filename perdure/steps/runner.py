"""Runs one attempt at a model step under its key."""

from functools import lru_cache

from perdure.bus import Bus
from perdure.checkpoints import Checkpointer
from perdure.errors import SettingsError
from perdure.hosts.directory import Hosts
from perdure.library.shelf import Library
from perdure.models.apis.base import Json
from perdure.models.client import ModelClient
from perdure.models.targets import lineup
from perdure.models.tool_schemas import portable
from perdure.schemas.control import ModelRequest, ModelStep
from perdure.schemas.messages import AssistantMessage, ToolResult
from perdure.settings.live import LiveSettings
from perdure.steps import budgets, checking, compacting, furnishing, goals, recalling, replying
from perdure.steps.conversations import Conversations
from perdure.steps.scene import ASK_THE_STORE, Scene
from perdure.store import turns
from perdure.telemetry import observing
from perdure.tools.confining import Confiner
from perdure.tools.registry import Registry


class StepRunner:
    def __init__(
        self,
        hosts: Hosts,
        registry: Registry,
        settings: LiveSettings,
        bus: Bus,
        client: ModelClient,
        confiner: Confiner,
        library: Library,
    ) -> None:
        self._library = library
        self._hosts = hosts
        self._store = store = hosts.store
        self._registry = registry
        self._settings = settings
        self._bus = bus
        self._client = client
        self._confiner = confiner
        self._checkpointer = Checkpointer(store, hosts.environment_for)
        self._conversations = Conversations(store)

    async def run(self, request: ModelRequest) -> ModelStep:
        observing.enter_turn(request.key)
        outcome = await self._attempt(request)
        if isinstance(outcome, AssistantMessage):
            return ModelStep(calls=tuple(map(self._registry.plan, outcome.calls)), model=outcome.model)
        return outcome

    async def _attempt(self, request: ModelRequest) -> ModelStep | AssistantMessage:
        found = await self._conversations.look_up(request.key)
        if not isinstance(found, tuple):
            return found or ASK_THE_STORE
        due, conversation = found
        if not self._hosts.has(due.session.workspace):
            return ASK_THE_STORE
        parts = self._settings.last_valid, self._store, self._bus, self._checkpointer, self._confiner
        scene = Scene(request, due.turn, due.session, conversation, *parts, self._library, self._hosts)
        if furnishing.is_needed(conversation):
            return await furnishing.furnish(scene)
        try:
            scene.settings = self._settings.for_turn(due.turn)
            lineup(scene.settings, due.session.model)
        except SettingsError as error:
            # They were sound when the message was accepted. A half-saved file, or a restart from a
            # shell without the key, must not cost the user the work done so far.
            return await scene.park("settings", f"The turn waits for its settings. {error}")
        if not self._conversations.advance(request.key, due, conversation, scene.settings):
            return ASK_THE_STORE
        conversation.offer(_offered(self._registry, scene.policy.blocked_tools))
        return await self._decide(scene)

    async def _decide(self, scene: Scene) -> ModelStep | AssistantMessage:
        last, request = scene.last_reply, scene.request
        claim = last if last and not last.calls else None
        for result in scene.conversation.last.messages if last and scene.conversation.last else ():
            if isinstance(result, ToolResult) and result.ends_turn:
                return await scene.end("paused", result.ends_turn)
        if first := await checking.before_the_model(scene) or await recalling.before_the_model(scene):
            return first
        task = scene.turn.task
        if (
            task.job
            and task.job.budget
            and (over := await self._store.read(budgets.exhausted_by_run, task.job.budget, task.id))
        ):
            return await scene.end("failed", over)
        if claim and not request.check:
            return scene.again(check=True)
        if last and last.calls and scene.session.has_mail and not scene.is_at_step_cap:
            return await scene.join()
        if not (claim and goals.is_free(scene)) and (spent := await self._exhausted_budget(scene)):
            return await scene.park("budget", spent)
        if scene.turn.waiting and scene.turn.waiting.needs_a_person:
            await self._store.write(turns.set_waiting, scene.turn, None)
            scene.turn = scene.turn.model_copy(update={"waiting": None})
        if claim:
            return await goals.check(scene, self._client, claim)
        return await (compacting.compact if request.compact else replying.reply)(scene, self._client)

    async def _exhausted_budget(self, scene: Scene) -> str | None:
        limits = scene.settings.budgets
        if by_role := scene.settings.roles.of(scene.session.role).budget:
            limits = limits.model_copy(update={"user": by_role})
        if not budgets.limits(limits):
            return None
        return await self._store.read(budgets.exhausted, limits, scene.turn.task.id, scene.session.requester)


@lru_cache(64)
def _offered(registry: Registry, blocked: frozenset[str]) -> list[Json]:
    allowed = [tool for tool in registry.definitions if tool["name"] not in blocked]
    return [tool | {"parameters": portable(tool["parameters"])} for tool in allowed]
