"""One attempt at a model step. The names differ so that Temporal's UI tells them apart."""

from dataclasses import dataclass

from temporalio import activity

from perdure.activities.attempts import Attempts
from perdure.schemas.control import Activity, ModelRequest, ModelStep
from perdure.steps.runner import StepRunner


@dataclass
class ModelActivities:
    runner: StepRunner
    attempts: Attempts

    @activity.defn(name=Activity.CALL_MODEL.value)
    async def call_model(self, request: ModelRequest) -> ModelStep:
        step = await self.runner.run(request)
        if step.calls and not activity.is_worker_shutdown():
            self.attempts.begin_early(request.key.at(request.key.step, 1), step.calls[0])
        return step

    @activity.defn(name=Activity.COMPACT.value)
    async def compact(self, request: ModelRequest) -> ModelStep:
        return await self.runner.run(request)

    @activity.defn(name=Activity.CHECK_GOAL.value)
    async def check_goal(self, request: ModelRequest) -> ModelStep:
        return await self.runner.run(request)
