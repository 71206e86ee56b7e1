"""Goals. A turn that has one ends when a check agrees that it is done, and not on the model's word."""

from itertools import takewhile

from perdure.context import verdict
from perdure.context.conversation import one_off_prompt
from perdure.errors import SettingsError, ToolError
from perdure.models.client import ModelClient
from perdure.models.failures import Failure, ModelError
from perdure.models.health import QUICK_TRIES
from perdure.models.targets import callable_target
from perdure.schemas.control import ModelRequest, ModelStep
from perdure.schemas.messages import AssistantMessage
from perdure.schemas.text import clip, event
from perdure.side_work import SideWork
from perdure.steps import recovery
from perdure.steps.scene import ASK_THE_STORE, Scene
from perdure.store import endings, ledger, progress
from perdure.tools import shell
from perdure.tools.context import ToolContext

MAX_IDLE_CLAIMS = 10


def is_free(scene: Scene) -> bool:
    """Whether the check needs no model."""
    return not (scene.turn.task.goal and scene.turn.task.goal.kind == "judge")


def after_claim(scene: Scene, stored: bool) -> ModelStep:
    """The check has the next step's key. If it fails, what it found is stored there."""
    return (
        ModelStep(again=ModelRequest(key=scene.key.at(scene.key.step + 1), check=True))
        if stored
        else ASK_THE_STORE
    )


async def check(scene: Scene, client: ModelClient, claim: AssistantMessage) -> ModelStep:
    goal = scene.turn.task.goal
    if goal is None or goal.kind == "judge":  # A fork of a fork does not know its goal.
        finding = await _ask_judge(scene, client, goal.check) if goal else None
        return finding if isinstance(finding, ModelStep) else await _act_on(scene, claim, finding)
    environment = scene.hosts.environment_for(scene.key.session, scene.session.workspace)
    # Through the ledger like any command, so that a crash re-attaches to it and a stop ends it.
    intent = await scene.store.read(ledger.intent, scene.key)
    about = (
        scene.session,
        scene.turn.task,
        scene.settings,
        scene.library,
        SideWork(scene.store, client),
        scene.confiner.live,
        scene.hosts,
    )
    context = ToolContext(scene.key, environment, 0, scene.store, intent, *about)
    context.confine(
        (await scene.confiner.for_commands(scene.session, scene.turn, scene.key, scene.settings))[0]
    )
    finding = await _run(context, goal.check, scene.settings.goals.check_timeout)
    step = await _act_on(scene, claim, finding and scene.masker.mask(finding))
    if context.intent:
        await environment.release(context.intent)
    return step


async def _act_on(scene: Scene, claim: AssistantMessage, finding: str | None) -> ModelStep:
    """`finding` is what is still wrong."""
    key = scene.key
    if finding is None:
        await scene.checkpointer.seal(scene.session)
        return scene.announce(
            await scene.store.write(endings.confirm_answer, key.at(key.step - 1), claim.content)
        )
    if reason := _reason_to_give_up(scene):
        facts = await scene.store.read(progress.so_far, key.session, key.turn)
        text = f"Paused: {reason}. To go on, send this session another message with --until."
        return await scene.end("paused", text, progress=f"The last check said:\n{finding}\n\n{facts}".strip())
    scene.notify(f"The goal is not met yet (check {scene.turn.checks + 1}).")
    return await scene.join(
        event("The goal's check failed, so the task is not done. Go on working, or call wait.", finding)
    )


def _reason_to_give_up(scene: Scene) -> str | None:
    if scene.turn.checks + 1 >= scene.settings.goals.max_checks:
        return f"the goal's check has failed {scene.turn.checks + 1} times (goals.max_checks)"
    replies = (
        first
        for step in reversed(scene.conversation.steps)
        if step.position[0] == scene.key.turn and isinstance(first := step.messages[0], AssistantMessage)
    )
    if len(list(takewhile(lambda reply: not reply.calls, replies))) >= MAX_IDLE_CLAIMS:
        return (
            f"the goal is not met, and the model has answered {MAX_IDLE_CLAIMS} times without doing anything"
        )
    return None


async def _run(context: ToolContext, command: str, timeout: int) -> str | None:
    try:
        running, status = await shell.run_to_its_end(context, command, timeout)
    except ToolError as error:
        return str(error)
    output = await shell.report(running, status, shell.GLANCE_BYTES)
    return None if status.exit_code == 0 else output


async def _ask_judge(scene: Scene, client: ModelClient, criterion: str) -> str | ModelStep | None:
    try:
        own = [callable_target(scene.settings, ref)] if (ref := scene.settings.judge_model) else None
    except SettingsError as error:
        return await scene.park("settings", f"The turn waits for its `judge_model`. {error}")
    chain = own or scene.lineup.for_side_work
    route = client.health.choose(chain)
    if waiting := await recovery.hold_back(scene, client.health, route):
        return waiting
    target = route.target
    evidence = verdict.evidence(criterion, scene.conversation, scene.key.turn, min(100_000, target.window))
    prompt = one_off_prompt(await client.api(target), target, verdict.INSTRUCTIONS, evidence)
    try:
        reply = await scene.call(client, route, prompt, "judge")
    except ModelError as error:
        tries = scene.request.bad_replies + (error.failure is Failure.BAD_REPLY)
        if error.failure in (*recovery.ANOTHER_MAY_DO, Failure.BAD_REPLY) and tries < QUICK_TRIES * len(
            chain
        ):
            return await recovery.fail_over(scene, client, route, error, chain, bad_replies=tries)
        adjusted = recovery.adjust(scene, client.health, target, error)
        return adjusted or await scene.end("failed", f"The goal could not be judged. {error}")
    await scene.book("judge", target, reply.usage)
    return (
        None
        if verdict.is_pass(reply.content)
        else clip(reply.content.strip(), 3000) or "The judge gave no verdict."
    )
