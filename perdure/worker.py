"""Wiring: builds the parts that do the work, and polls the task queues."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from datetime import timedelta
from functools import partial

from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from perdure import __version__, webhooks
from perdure.activities.attempts import Attempts
from perdure.activities.boundary import HEARTBEAT_SECONDS, ActivityBoundary
from perdure.activities.chores import ChoreActivities
from perdure.activities.delivery import DeliveryActivities
from perdure.activities.dispatch import DispatchActivities
from perdure.activities.learning import LearningActivities
from perdure.activities.model import ModelActivities
from perdure.activities.tools import ToolActivities
from perdure.activities.turns import TurnActivities
from perdure.bus import Bus
from perdure.hosts import presence
from perdure.hosts.directory import Hosts
from perdure.learning.learner import Learner
from perdure.library.shelf import Library
from perdure.memory_providers.outside import OutsideMemory
from perdure.models.client import ModelClient
from perdure.sandbox.launch import Sandboxes
from perdure.scheduling.dispatching import Dispatcher
from perdure.schemas.control import Activity
from perdure.settings.live import LiveSettings
from perdure.side_work import SideWork
from perdure.steps.runner import StepRunner
from perdure.steps.second_opinion import CheapReviewer
from perdure.store import backlog
from perdure.temporal import runs
from perdure.temporal.connection import TemporalConnection
from perdure.tools.builtin import BUILTIN_TOOLS
from perdure.tools.confining import Confiner
from perdure.tools.gate import Gate
from perdure.tools.registry import Registry
from perdure.tools.runner import ToolRunner
from perdure.workflows.chore import ChoreWorkflow
from perdure.workflows.delivery import DeliveryWorkflow
from perdure.workflows.dispatch import DispatchWorkflow
from perdure.workflows.learning import LearningWorkflow
from perdure.workflows.session import SessionWorkflow
from perdure.workflows.tools import MAX_SIDE_BY_SIDE

_ONLY_WATCHING = {f"{Activity.TOOL_PREFIX}{name}" for name in ("terminal", "process")}
"""Their commands run on, and the next worker attaches to them."""


class Workers:
    def __init__(self, boundary: ActivityBoundary, *workers: Worker) -> None:
        self._boundary = boundary
        self._workers = workers

    async def run(self) -> None:
        """Until it has been drained. If it is cancelled, no step is waited for."""
        running = asyncio.gather(*(worker.run() for worker in self._workers))
        try:
            await asyncio.shield(running)
        finally:
            running.cancel()
            self._boundary.interrupt()
            await asyncio.gather(running, return_exceptions=True)

    async def drain(self) -> None:
        """Take no more steps, and see those in hand to their end, so that no model call is paid twice."""
        hand_over = asyncio.get_running_loop().call_later(1, self._boundary.interrupt, _ONLY_WATCHING)
        await asyncio.gather(*(worker.shutdown() for worker in self._workers))
        hand_over.cancel()


@asynccontextmanager
async def build_workers(
    hosts: Hosts,
    library: Library,
    settings: LiveSettings,
    outside: OutsideMemory,
    bus: Bus,
    temporal: TemporalConnection,
) -> AsyncIterator[Workers]:
    home, store = hosts.home, hosts.store
    if settings.at_start.sandbox.enabled:
        Sandboxes.begin_search()
    await presence.join(home, store)
    registry, boundary = Registry(BUILTIN_TOOLS), ActivityBoundary()
    worker = partial(
        Worker,
        temporal.client,
        interceptors=[boundary],
        # The sandbox slows the start of every run. The replay tests use it instead.
        workflow_runner=UnsandboxedWorkflowRunner(),
        # Despite its name, this runs workflow code on the event loop, and saves two threads' hand-overs
        # for each activation. That code only decides, so it needs no deadlock detector.
        debug_mode=True,
        build_id=__version__,  # The default hashes every loaded module.
        # Few enough that a cold worker's replays all end within the workflow task timeout.
        max_concurrent_workflow_tasks=32,
        # How long a dead worker's own queue holds a session up.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        graceful_shutdown_timeout=timedelta(days=1),  # Whoever drains it keeps the time.
    )
    async with AsyncExitStack() as stack:
        # Whichever worker had a step in hand is then dead. Temporal would take seconds to find that out.
        if stack.enter_context(presence.among_workers(home)):
            cut = await store.read(backlog.in_a_step, home.host)
            await runs.free_from_dead_workers(temporal.client, [each.workflow_id for each in cut])
        client = await stack.enter_async_context(aclosing(ModelClient()))
        side_work = SideWork(store, client)
        confiner, gate = Confiner(home, store, settings), Gate(store, CheapReviewer(side_work))
        turns = TurnActivities(hosts, settings, bus)
        attempts = Attempts(ToolRunner(hosts, registry, settings, bus, confiner, gate, library, side_work))
        stack.callback(attempts.abandon)
        model = ModelActivities(
            StepRunner(hosts, registry, settings, bus, client, confiner, library), attempts
        )
        hooks = DeliveryActivities(store, webhooks.post, webhooks.LONGEST_BACKOFF, webhooks.GIVE_UP_AFTER)
        slots = DispatchActivities(Dispatcher(hosts, library, settings))
        learning = LearningActivities(Learner(library, settings, side_work, outside))
        of_this_host = worker(
            task_queue=temporal.queue_of_host(home.host),
            workflows=[SessionWorkflow, ChoreWorkflow],
            activities=[
                *(turns.next_turn, turns.end_turn, model.call_model, model.compact, model.check_goal),
                *(ToolActivities(attempts).run_tool, ChoreActivities(hosts).do_chore),
            ],
            # So that the slow calls of one reply all come back to the worker that has begun them.
            max_eager_activity_reservations_per_workflow_task=MAX_SIDE_BY_SIDE,
            max_concurrent_activities=settings.at_start.steps_at_once,
            # With the default's one poller for new workflows, a burst of them holds up everyone's.
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(12),
            nonsticky_to_sticky_poll_ratio=0.5,
        )
        of_any_host = worker(
            task_queue=temporal.task_queue,
            workflows=[DeliveryWorkflow, DispatchWorkflow, LearningWorkflow],
            activities=[hooks.deliver, slots.dispatch, learning.learn],
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(6),
            nonsticky_to_sticky_poll_ratio=0.5,
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        )
        yield Workers(boundary, of_this_host, of_any_host)
