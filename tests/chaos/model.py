"""The model: it works through the orders that it is shown, fails now and then, and notes every request."""

import itertools
import re
import sys
import time
from collections import Counter
from dataclasses import replace
from datetime import datetime

from perdure.testing import Reply, call
from perdure.testing.views import text_of
from tests.chaos.dealing import deal
from tests.chaos.evidence import ANSWER, ORDER, STEP, ModelCall

ACTIONS = {
    "plain": (),
    "probe": (),
    "command": ("mark",),
    "commands": ("mark", "slow"),
    "file": ("write", "append"),  # A second write would wipe out what was appended.
    "subagents": ("delegate",),
    "background": ("detach",),
    "timer": ("wait",),
    "approved": ("guarded",),
    "denied": ("guarded",),
}
"""The steps of each kind of order."""
CHILDREN = {"delegate": ("command", "plain"), "detach": ("command",)}
WAIT_SECONDS = 2
MODEL_FAULTS = {"error": 2, "rate limit": 0.1, "stall": 1, "broken stream": 2}
"""In a hundred requests."""

_STALL_SECONDS = 5
"""Longer than the heartbeat timeout."""
_MOST_FAULTS_IN_A_STEP = 2
"""A third broken reply would rightly fail the turn."""
_DUE_AT = re.compile(r"\[Event: This is the job .*, due at (\S+)\.\]")


class Model:
    def __init__(self, evidence, rng):
        self.is_faulty = True
        self.reports_heard = set()
        """The tickets of subagents whose answers have come back."""
        self._calls, self._rng, self._takes = evidence.calls, rng, itertools.count(1)
        self._faults = deal(rng, MODEL_FAULTS | {None: 100 - sum(MODEL_FAULTS.values())})
        self._faults_in_step = Counter()

    def __call__(self, request):
        # Interned, since each request repeats most of the one before.
        prompt, *transcript = [(each["role"], sys.intern(_in_full(each))) for each in request.messages]
        noted = ModelCall(time.time(), request.key, prompt[1], tuple(transcript), next(self._takes), None)
        self._calls.append(noted)
        if request.purpose != "turn":
            return Reply("{}")
        noted.session = orders_in(transcript[0][1])[0][0]
        reply = replace(self._next_move(transcript, noted.take), delay=self._rng.uniform(0, 0.3))
        if self.is_faulty and self._faults_in_step[noted.session, noted.step] < _MOST_FAULTS_IN_A_STEP:
            noted.fault = next(self._faults)
            self._faults_in_step[noted.session, noted.step] += bool(noted.fault)
        return _spoilt(reply, noted.fault)

    def _next_move(self, transcript, take):
        """Messages may join a turn, so one answer is for all the orders since the last."""
        orders, done = [], set()
        for role, text in transcript:
            if role == "user":
                orders += orders_in(text)
                self.reports_heard.update(*(each["tickets"].split() for each in ANSWER.finditer(text)))
            elif role == "assistant" and (step := STEP.match(text)):
                done.add((step["ticket"], step["action"]))
            elif role == "assistant":
                orders = []
        for ticket, kind in orders:
            for action in ACTIONS[kind]:
                if (ticket, action) not in done:
                    return replace(_act(ticket, action, take), text=f"Step {ticket} {action}, take {take}.")
        return Reply(f"Done{''.join(f' {ticket}' for ticket, _ in orders)}, take {take}.")


def order(ticket, kind):
    return f"Do {ticket} as {kind}."


def orders_in(text):
    """Tickets and kinds. A job's order is the same at each slot, so its ticket gets the slot's time."""
    slot = f"-s{datetime.fromisoformat(due[1]).timestamp():.0f}" if (due := _DUE_AT.search(text)) else ""
    return [(ticket + slot, kind) for ticket, kind in ORDER.findall(text)]


def children_of(ticket, action):
    return {f"{ticket}-c{number}": kind for number, kind in enumerate(CHILDREN.get(action, ()), 1)}


def _in_full(message):
    arguments = [each["function"]["arguments"] for each in message.get("tool_calls", ())]
    return "\n".join([text_of(message["content"]), *arguments])


def _act(ticket, action, take):
    mark = f"{ticket}:{action}:{take}:end"
    if action == "write":
        return call("write_file", path=f"{ticket}.marks", content=f"{mark}\n")
    if action == "wait":
        return call("wait", seconds=WAIT_SECONDS)
    if children := children_of(ticket, action):
        tasks = [{"goal": order(*child)} for child in children.items()]
        return call("delegate_task", tasks=tasks, background=action == "detach")
    commands = {
        "mark": f"echo {mark} >> all.marks",
        "slow": f"echo {mark} >> all.marks && sleep 1",  # So that kills fall between effect and result.
        "append": f"echo {mark} >> {ticket}.marks",
        "guarded": f"rm -rf scratch; echo {mark} >> all.marks",
    }
    return call("terminal", command=commands[action])


def _spoilt(reply, fault):
    match fault:
        case "error":
            return Reply("The server had an error.", status=500)
        case "rate limit":
            return Reply("Rate limit reached.", status=429, headers={"Retry-After": "1"})
        case "stall":
            return replace(reply, chunk_delay=_STALL_SECONDS / 4)
        case "broken stream":
            return replace(reply, hang_up=True)
    return reply
