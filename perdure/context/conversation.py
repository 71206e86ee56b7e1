"""A session as the model sees it, kept in memory so that a step costs the same however long it gets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import to_json

from perdure.context import loops, view
from perdure.models.apis.base import Api, Json, Prompt
from perdure.models.targets import Target
from perdure.schemas.context import Context, Position, Step
from perdure.schemas.messages import AssistantMessage, UserMessage

# Tokens per byte. Chinese takes about a third and English a quarter, so a third is safe for both.
_CAUTIOUS_RATE = 1 / 3
_LOWEST_RATE = 1 / 5
PLAUSIBLE_RATE = 1 / 10
"""A count below this is not of the whole prompt."""
_IMAGE_WEIGHT = 5000


class Encoded(NamedTuple):
    items: bytes = b""
    weight: int = 0
    steps: int = 0


class Conversation:
    """Valid for one version of the session's context. Stored steps never change, so it only grows."""

    def __init__(self, session_id: str, system: str, context: Context, version: int) -> None:
        self.session_id = session_id
        self.context = context
        self.version = version
        self.steps: list[Step] = []
        """Those not yet summarised, as stored."""
        self.last: Step | None = None
        """Even if it has been summarised."""
        self.up_to: Position = (0, 0)
        self.loops = loops.LoopWatch()
        self._latest_reply_by: dict[str | None, tuple[AssistantMessage, Step]] = {}
        self.summary_failed_at_tokens = 0
        self.characters = 0
        self.system = system
        self._tools: Sequence[Json] = []
        self._fixed_weight = 0
        self._encoded: dict[object, Encoded] = {}

    def offer(self, tools: Sequence[Json]) -> None:
        if tools is not self._tools:
            self._tools, self._fixed_weight = tools, len(to_json([self.system, tools]))

    def extend(self, steps: Sequence[Step], up_to: Position, *, warn_of_loops: bool) -> None:
        for step in steps:
            if step.position < self.up_to or step.position[0] in self.context.dropped_turns:
                continue
            self.loops.see(step)
            self.last = step
            if step.position < self.context.summarised_before:
                continue
            warn = warn_of_loops and self.loops.length == loops.WARN_AT
            self.steps.append(loops.with_warning(step) if warn else step)
            first = step.messages[0]
            self.characters += sum(len(message.content) for message in step.messages)
            if isinstance(first, AssistantMessage):
                self._latest_reply_by[first.model] = first, step
                self.characters += len(first.reasoning) + sum(len(call.arguments) for call in first.calls)
            elif isinstance(first, UserMessage):
                self.characters += sum(map(len, (*first.images, *first.events)))
        self.up_to = max(self.up_to, up_to)

    def prompt(self, api: Api, target: Target) -> Prompt:
        form = target.api, target.ref, target.dialect
        done = self._encoded.get(form) or encode(
            api, target, self._preface(self.context, self.steps)
        )._replace(steps=0)
        new = encode(api, target, [view.shown(self.context, step) for step in self.steps[done.steps :]])
        done = self._encoded[form] = Encoded(
            b",".join(filter(None, [done.items, new.items])), done.weight + new.weight, len(self.steps)
        )
        system = "\n\n".join(filter(None, [self.system, target.guidance]))
        weight = self._fixed_weight + len(target.guidance) + done.weight
        return Prompt(system, self._tools, done.items, weight, self.tokens(target, weight), self.session_id)

    def prompt_with(self, api: Api, target: Target, aside: UserMessage) -> Prompt:
        """With one more message, which is not stored."""
        prompt, extra = self.prompt(api, target), encode(api, target, [Step((0, 0), (aside,), 0, 0)])
        weight = prompt.weight + extra.weight
        return replace(
            prompt, items=prompt.items + b"," + extra.items, weight=weight, tokens=self.tokens(target, weight)
        )

    @property
    def shows_images(self) -> bool:
        steps = [*self._preface(self.context, ()), *(view.shown(self.context, step) for step in self.steps)]
        return any(isinstance(first := step.messages[0], UserMessage) and first.images for step in steps)

    def tokens_under(self, context: Context, api: Api, target: Target) -> int:
        """What the prompt would come to with another context."""
        steps = [
            view.shown(context, step) for step in self.steps if step.position >= context.summarised_before
        ]
        weight = encode(api, target, [*self._preface(context, steps), *steps]).weight
        return self.tokens(target, self._fixed_weight + len(target.guidance) + weight)

    def tokens(self, target: Target, weight: int) -> int:
        """Scaled from the provider's own count of the last request, so that no tokeniser is needed."""
        reply, _ = self._latest_reply_by.get(target.ref, (None, None))
        rate = reply.usage.prompt_tokens / reply.request_bytes if reply and not reply.usage.estimated else 0
        if reply is None or rate < PLAUSIBLE_RATE:
            return int(weight * _CAUTIOUS_RATE)
        counted = min(weight, reply.request_bytes) if self.reply_being_extended(target) else 0
        return int(counted * max(rate, _LOWEST_RATE) + (weight - counted) * max(rate, _CAUTIOUS_RATE))

    def reply_being_extended(self, target: Target) -> tuple[AssistantMessage, Step] | None:
        """The target's latest reply, unless what led up to it has since been changed by a compaction."""
        latest = self._latest_reply_by.get(target.ref)
        return latest if latest and latest[1].position >= self.context.unsealed_before else None

    @staticmethod
    def _preface(context: Context, steps: Sequence[Step]) -> list[Step]:
        return view.preface(context, steps[0].messages[0] if steps else None)


def encode(api: Api, target: Target, steps: Sequence[Step]) -> Encoded:
    items = to_json([item for step in _bridged(target, steps) for item in api.encode(target, step)])[1:-1]
    inputs = [step.messages[0] for step in steps if target.dialect.images]
    images = [url for message in inputs if isinstance(message, UserMessage) for url in message.images]
    return Encoded(items, len(items) + sum(_IMAGE_WEIGHT - len(url) for url in images), len(steps))


def _bridged(target: Target, steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        first = step.messages[0]
        if target.dialect.strict_turns and isinstance(first, UserMessage) and first.interrupts:
            yield step._replace(messages=(AssistantMessage(content="(Working.)"),))
        yield step


def one_off_prompt(api: Api, target: Target, system: str, text: str) -> Prompt:
    encoded = encode(api, target, [Step((0, 0), (UserMessage(content=text),), 0, 0)])
    weight = len(system.encode()) + encoded.weight
    return Prompt(system, (), encoded.items, weight, int(weight * _CAUTIOUS_RATE), "one-off")
