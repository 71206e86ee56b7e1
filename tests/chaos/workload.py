"""People at work: conversations over HTTP and on Slack, approvals, and scheduled jobs."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from tests.chaos.cluster import cancel, until
from tests.chaos.dealing import deal
from tests.chaos.evidence import Decision, Job, Message
from tests.chaos.model import children_of, order

KINDS = {
    "plain": 160,
    "command": 6,
    "commands": 3,
    "file": 3,
    "subagents": 2,
    "background": 3,
    "timer": 2,
    "approved": 3,
    "denied": 2,
}
WAYS = ("http", "chat")
JOB_SECONDS = 5

_VERDICTS = {"approved": True, "denied": False}
_TRICKLE = 2
"""Messages in flight while the work waits for the faults to catch up."""
_BETWEEN_SINGLE_JOBS = 10
_UNFINISHED = ("due", "running")


@dataclass
class Conversation:
    way: str
    user: str
    name: str
    children: set[str] = field(default_factory=set)
    """The tickets of its subagents in the background."""


class Workload:
    def __init__(self, api, chats, cluster, model, evidence, seed):
        self.sent = self.in_flight = 0
        self.progress = 0
        """Answers that bring the end nearer, which those to the trickle do not."""
        self.allowance = 0
        """How many messages may have been sent by now."""
        self._api, self._chats, self._cluster, self._model = api, chats, cluster, model
        self._evidence, self._seed, self._is_ending = evidence, seed, False
        self._keys, self._conversations, self._dealt = {}, [], Counter()
        self._kinds = {way: deal(random.Random(f"{seed} {way}"), KINDS) for way in WAYS}
        self._users, self._numbers = (f"user{n}" for n in itertools.count()), itertools.count(1)

    async def prepare(self, at_once):
        """Before any fault, since adding a user cannot be retried. Two conversations share each workspace."""
        self._at_once, self._admin = at_once, await self._add_user("admin")
        self._admins_chat = self._chats.open(self._admin)
        on_slack = max(3, at_once // 5)
        members = [await self._add_user("member") for _ in range((at_once - on_slack + 1) // 2)]
        self._seats = [None] * on_slack + (members * 2)[: at_once - on_slack]

    async def keep_busy(self):
        """Until `end`, and then until what was begun is over."""
        async with asyncio.TaskGroup() as people:
            for number, member in enumerate(self._seats):
                people.create_task(self._converse(member, random.Random(f"{self._seed} {number}")))
            people.create_task(self._keep_a_repeating_job())
            people.create_task(self._schedule_single_jobs())

    async def end(self, turns):
        await until(lambda: self.sent >= turns and all(self._dealt[way] >= len(KINDS) for way in WAYS))
        self._is_ending = True

    async def probe(self):
        """A last message to each session. Its request shows the model all that the session holds."""
        room = asyncio.Semaphore(self._at_once)

        async def probe(conversation):
            message = self._note(conversation, "probe")
            await until(lambda: conversation.children <= self._model.reports_heard)
            async with room:
                await self._send(conversation, message)

        await asyncio.gather(*map(probe, self._conversations))

    async def _add_user(self, role):
        user = await self._api.json("POST", "/api/users", {"name": next(self._users), "role": role})
        self._keys[user["name"]] = user["api_key"]
        return user["name"]

    # Conversations.

    async def _converse(self, member, rng):
        while await self._may_send(rng):
            conversation = self._begin(member)
            for _ in range(rng.randint(10, 30)):
                await self._take_a_turn(conversation, rng)
                if not await self._may_send(rng):
                    return

    async def _may_send(self, rng):
        while True:
            await asyncio.sleep(rng.uniform(0.1, 0.6))
            if self._is_ending or self.sent < self.allowance or self.in_flight < _TRICKLE:
                return not self._is_ending

    def _begin(self, member):
        if member is None:
            self._chats.open(user := next(self._users))
        name = f"talk{len(self._conversations)}"
        conversation = Conversation("http", member, name) if member else Conversation("chat", user, name)
        self._conversations.append(conversation)
        return conversation

    async def _take_a_turn(self, conversation, rng):
        kind = next(self._kinds[conversation.way])
        self._dealt[conversation.way] += 1
        message = self._note(conversation, kind)
        stream, repeat, hurry = (rng.random() < share for share in (0.3, 0.1, 0.3))
        if kind == "background":
            conversation.children.update(children_of(message.ticket, "detach"))
        sending = asyncio.create_task(self._send(conversation, message, stream=stream))
        if kind in _VERDICTS:
            deciding = asyncio.create_task(self._decide(conversation, message))
            await sending
            await cancel(deciding)
        elif conversation.way == "chat" and hurry:  # It joins the turn, or has the next.
            await asyncio.sleep(rng.uniform(0, 0.5))
            await self._send(conversation, self._note(conversation, "plain"))
        await sending
        if conversation.way == "http" and repeat:
            message.responses.append(await self._ask(conversation, message, stream=False))

    def _note(self, conversation, kind):
        ticket = f"{conversation.user}-{next(self._numbers)}"
        message = Message(ticket, kind, conversation.way, conversation.name, time.time())
        self._evidence.messages.append(message)
        self.sent += 1
        return message

    async def _send(self, conversation, message, *, stream=False):
        is_trickle = self.sent > self.allowance and not self._is_ending
        self.in_flight += 1
        if conversation.way == "http":
            message.responses.append(await self._ask(conversation, message, stream=stream))
        else:
            self._chats.say(conversation.user, order(message.ticket, message.kind))
            message.responses.append(await self._chats.answer(conversation.user, message.ticket))
        self.in_flight -= 1
        self.progress += not is_trickle

    async def _ask(self, conversation, message, *, stream):
        key, text = self._keys[conversation.user], order(message.ticket, message.kind)
        return await self._api.ask(key, conversation.name, message.ticket, text, stream=stream)

    # Approvals.

    async def _decide(self, conversation, message):
        ticket, approves = message.ticket, _VERDICTS[message.kind]
        if conversation.way == "chat":
            card = await self._chats.card(conversation.user, ticket)
            await self._think_over(ticket, approves)
            await self._chats.press(card, "Approve" if approves else "Deny")
        else:
            approval = await self._approval_of(ticket)
            await self._think_over(ticket, approves)
            path = f"/api/approvals/{approval}/{'approve' if approves else 'deny'}"
            await self._api.request("POST", path, {}, self._keys[conversation.user])

    async def _approval_of(self, ticket):
        while True:
            await asyncio.sleep(0.7)
            for approval in await self._api.json("GET", "/api/approvals"):
                if f"{ticket}:" in approval["need"]["subject"]:
                    return approval["id"]

    async def _think_over(self, ticket, approves):
        seen_at = time.time()
        await asyncio.sleep(1.5)
        had_run = any(f"{ticket}:" in text for text in self._cluster.files("all.marks").values())
        self._evidence.decisions.append(Decision(ticket, approves, seen_at, time.time(), had_run))

    # Jobs.

    async def _keep_a_repeating_job(self):
        job = await self._add_job(f"every {JOB_SECONDS}s", JOB_SECONDS)
        await until(lambda: self._is_ending)
        calm_since = max(fault.ended for fault in self._evidence.faults)
        await self._watch(
            job, lambda runs: any(_slot(run) > calm_since and run["started_at"] for run in runs)
        )
        await self._api.request("POST", f"/api/jobs/{job.ticket}/pause", key=self._keys[self._admin])
        await self._watch(job, _are_over)

    async def _schedule_single_jobs(self):
        while not self._is_ending:
            await self._watch(await self._add_job("in 2s", None), _are_over)
            with suppress(TimeoutError):
                await asyncio.wait_for(until(lambda: self._is_ending), _BETWEEN_SINGLE_JOBS)

    async def _add_job(self, schedule, every):
        self._evidence.jobs.append(job := Job(f"{self._admin}-{next(self._numbers)}", every))
        wishes = {"name": job.ticket, "schedule": schedule, "prompt": order(job.ticket, "command")}
        wishes |= {"overlap": "allow", "deliver": f"slack:{self._admins_chat}"}
        headers = {"Idempotency-Key": job.ticket}
        await self._api.json("POST", "/api/jobs", wishes, self._keys[self._admin], **headers)
        return job

    async def _watch(self, job, is_enough):
        while True:
            path = f"/api/jobs/{job.ticket}/runs?limit=1000000"
            runs = await self._api.json("GET", path, key=self._keys[self._admin])
            job.slots = sorted((_slot(run), run["status"]) for run in runs)
            if is_enough(runs):
                return
            await asyncio.sleep(1)


def _slot(run):
    return round(datetime.fromisoformat(run["due_at"]).timestamp())


def _are_over(runs):
    return runs and not any(run["status"] in _UNFINISHED or run["delivery"] == "pending" for run in runs)
