"""Notices a turn that goes round in circles: the same calls, getting the same results."""

import re
from collections import deque

from perdure.schemas.context import Step
from perdure.schemas.messages import AssistantMessage

WARN_AT = 6
STOP_AT = 12
"""Steps spent in a cycle."""
_LONGEST_CYCLE = 3
_DELIBERATE_WAIT_SECONDS = 20

# These differ on every call without meaning anything.
_LABELS = re.compile(r"(output:|with id )\d+\.\d+\.\d+(-\w+)?")

WARNING = (
    "\n\n[You are repeating the same calls and getting the same results. Try another way, or tell the user "
    "what is in the way. The turn will be stopped if this goes on.]"
)


class LoopWatch:
    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=_LONGEST_CYCLE)
        self._repeats = [0] * _LONGEST_CYCLE

    @property
    def length(self) -> int:
        """How many of the latest steps form a cycle that has come round at least twice."""
        return max((n + period for period, n in enumerate(self._repeats, 1) if n >= period), default=0)

    def see(self, step: Step) -> None:
        reply, *results = step.messages
        # A step that took its time was waiting for something outside, which costs little and may yet come.
        if not (isinstance(reply, AssistantMessage) and results) or step.seconds >= _DELIBERATE_WAIT_SECONDS:
            self._recent.clear()
            self._repeats = [0] * _LONGEST_CYCLE
            return
        calls = tuple((call.name, call.arguments) for call in reply.calls)
        mark = hash((calls, tuple(_LABELS.sub("", result.content) for result in results)))
        for back in range(_LONGEST_CYCLE):
            same = back < len(self._recent) and self._recent[-1 - back] == mark
            self._repeats[back] = self._repeats[back] + 1 if same else 0
        self._recent.append(mark)


def with_warning(step: Step) -> Step:
    *earlier, last = step.messages
    return step._replace(messages=(*earlier, last.model_copy(update={"content": last.content + WARNING})))
