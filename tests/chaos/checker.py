"""Holds the evidence against the design's promises."""

import math
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from tests.chaos.evidence import ANSWER, MARK, STEP, USER, answer_in, user_of
from tests.chaos.faults import HOLDUPS, KILLS
from tests.chaos.model import MODEL_FAULTS, WAIT_SECONDS, children_of, orders_in
from tests.chaos.workload import KINDS, WAYS

_EFFECTS = ("mark", "slow", "write", "append", "guarded")
_A_MOMENT = 2
"""Seconds, on a busy machine."""


class Finding(NamedTuple):
    kind: str
    detail: str


class Deed(NamedTuple):
    """A tool call that a session has kept."""

    session: str
    ticket: str
    action: str
    take: int
    result: str

    @property
    def has_worked(self):
        return self.result.startswith("Wrote ") or self.result.endswith("[exit code 0]")


class Checker:
    """Making one fills `findings`, and `counts` with what was checked and what was excused."""

    def __init__(self, evidence):
        self.findings, self.counts, self._evidence = [], Counter(), evidence
        self._calls, self._call_of = defaultdict(list), {call.take: call for call in evidence.calls}
        for call in filter(lambda each: each.session, evidence.calls):
            self._calls[call.session].append(call)
        self._sent_at = {message.ticket: message.sent_at for message in evidence.messages}
        self._transcripts = {
            session: max((call.transcript for call in calls), key=len)
            for session, calls in self._calls.items()
        }
        self._deeds = [
            Deed(session, step["ticket"], step["action"], int(step["take"]), result)
            for session, transcript in self._transcripts.items()
            for (role, text), (_, result) in pairwise(transcript)
            if role == "assistant" and (step := STEP.match(text))
        ]
        self._marks = defaultdict(list)
        for text in evidence.files.values():
            for ticket, action, take in MARK.findall(text):
                self._marks[ticket, action].append(int(take))
        self._posts = {user: self._answers_in(posts) for user, posts in evidence.chats.items()}

        self._check_answers()
        self._check_effects()
        self._check_steps()
        self._check_subagents()
        self._check_approvals()
        self._check_jobs()
        self._check_waits()
        self._check_privacy()
        self._check_coverage()
        for violation in evidence.violations:
            self._find("malformed request", violation)
        if evidence.gave_up:
            self._find("stuck", "The run did not settle.")

    def _find(self, kind, detail):
        self.findings.append(Finding(kind, detail))

    # Every accepted message is answered once, and in order.

    def _check_answers(self):
        conversations, taken = defaultdict(list), Counter()
        for message in self._evidence.messages:
            conversations[message.conversation].append(message)
        for transcript in self._transcripts.values():
            taken.update(ticket for ticket, _ in _orders(transcript))
        for messages in conversations.values():
            first = messages[0]
            kept = _answers(self._transcripts.get(first.ticket, ()))
            posts = self._posts[user_of(first.ticket)] if first.way == "chat" else None
            for message in messages:
                self._check_answer(message, taken[message.ticket], kept, posts)
            for answers in (kept, posts or ()):
                answered = list(dict.fromkeys(each for answer in answers for each in _tickets(answer)))
                if answered != [each.ticket for each in messages if each.ticket in answered]:
                    self._find("out of order", " ".join(answered))
            # No message waits for the answer of a turn that a subagent woke.
            for answer in kept if posts is not None else ():
                if not _tickets(answer) and (times := posts.count(answer)) != 1:
                    self._find("answered twice" if times else "unanswered", f"{first.ticket}: {answer}")

    def _check_answer(self, message, times_taken, kept, posts):
        ticket, seen = message.ticket, [response.text for response in message.responses]
        in_chat, in_session = (
            [each for each in of if ticket in _tickets(each)] for of in (posts or (), kept)
        )
        self.counts["Last probes" if message.kind == "probe" else f"Messages by {message.way}"] += 1
        if times_taken > 1:
            self._find("taken twice", ticket)
        if not seen or (posts is not None and not in_chat):
            self._find("stuck" if message.kind == "probe" else "unanswered", ticket)
        elif any(ticket not in _tickets(text) for text in seen):
            self._find("wrong answer", f"{ticket}: {seen}")
        elif len(in_chat) > 1 or len(in_session) > 1 or len({*seen, *in_chat, *in_session}) > 1:
            self._find("answered twice", f"{ticket}: saw {seen}, posted {in_chat}, kept {in_session}")

    def _answers_in(self, posts):
        """Slack has no idempotency key. So a gateway that is frozen in the act of posting, for longer than
        its lease, posts when it wakes what its successor has posted meanwhile."""
        pauses = [each for each in self._evidence.faults if each.kind.startswith("pause gateway")]
        answers, first_posted = [], {}
        for post in posts:
            if answer := answer_in(post.text):
                first = first_posted.setdefault(answer[0], post.at)
                if first < post.at and any(each.began < first < each.ended < post.at for each in pauses):
                    self.counts["Posts repeated by a gateway that woke from a pause"] += 1
                    first_posted[answer[0]] = math.inf  # Once.
                else:
                    answers.append(answer[0])
        return answers

    # No side effect is repeated, and none is lost in silence.

    def _check_effects(self):
        deeds = {(deed.ticket, deed.action): deed for deed in self._deeds if deed.action in _EFFECTS}
        denied = {each.ticket for each in self._evidence.decisions if not each.approves}
        for (ticket, action), takes in self._marks.items():
            self.counts["Side effects"] += 1
            if len(takes) > 1:
                self._find("effect repeated", f"{ticket} {action}: takes {takes}")
            elif (ticket, action) not in deeds or deeds[ticket, action].take != takes[0]:
                self._find("effect of a discarded reply", f"{ticket} {action}: take {takes[0]}")
        for name, deed in deeds.items():
            if deed.has_worked and name not in self._marks:
                self._find("effect missing", f"{deed.ticket} {deed.action}: {deed.result}")
            elif deed.result.startswith("Error") and name in self._marks:  # The model would do it again.
                self._find("effect denied", f"{deed.ticket} {deed.action}: {deed.result}")
            elif not deed.has_worked and deed.ticket not in denied:
                told = "its outcome is unknown" if "outcome is unknown" in deed.result else "it failed"
                self.counts[f"Calls where the model was told that {told}"] += 1

    # A finished step is never asked for again, and never changes.

    def _check_steps(self):
        shown_at = defaultdict(dict)
        for message in self._evidence.messages:
            for at, text in message.responses:
                if (answer := ANSWER.fullmatch(text)) and (call := self._call_of.get(int(answer["take"]))):
                    shown_at[call.session].setdefault(call.step, at)
        for session, calls in self._calls.items():
            finished_at = shown_at[session]
            for call in calls:
                finished_at[call.step - 1] = min(call.at, finished_at.get(call.step - 1, math.inf))
            for call in calls:
                self.counts["Model calls"] += 1
                if call.transcript != self._transcripts[session][: len(call.transcript)]:
                    self._find("step changed", f"{session}: in the request of take {call.take}")
                if call.at <= finished_at.get(call.step, math.inf):
                    continue
                if self._was_overtaken(call, finished_at[call.step]):
                    self.counts["Model calls by an attempt that another had overtaken"] += 1
                else:
                    self._find("step asked again", f"{session}: step {call.step}, take {call.take}")

    def _was_overtaken(self, call, finished_at):
        """A missed heartbeat leaves two live attempts. One that has found its step due cannot know that the
        other finishes it before its own request is out: a moment later, or as its worker wakes."""
        earlier = [each.at for each in self._calls[call.session] if each.step < call.step]
        sent = [self._ordered_at(ticket) for ticket, _ in _orders(call.transcript)]
        due_after = max([0, *sent, *(at for at in earlier if at < finished_at)])
        meanwhile = [
            each for each in self._evidence.faults if each.began < finished_at and due_after < each.ended
        ]
        if any(each.kind.startswith("pause") and each.target == call.worker for each in meanwhile):
            return True
        has_missed_heartbeats = any(
            "pause worker" in each.kind or "temporal" in each.kind for each in meanwhile
        )
        return has_missed_heartbeats and call.at < finished_at + _A_MOMENT

    def _ordered_at(self, ticket):
        _, _, slot = ticket.partition("-s")
        return int(slot) if slot else self._sent_at[ticket.partition("-c")[0]]

    # Each subagent's result reaches its parent once.

    def _check_subagents(self):
        for deed in self._deeds:
            for child in children_of(deed.ticket, deed.action):
                self.counts["Subagents"] += 1
                told = [text for role, text in self._transcripts[deed.session] if role != "assistant"]
                told = (
                    told if deed.action == "detach" else [deed.result, *(t for t in told if t != deed.result)]
                )
                reports = [
                    each for text in told for each in ANSWER.finditer(text) if child in _tickets(each[0])
                ]
                if len(reports) != 1:
                    self._find("report repeated" if reports else "report missing", child)

    # No command runs without its approval.

    def _check_approvals(self):
        decisions = {decision.ticket: decision for decision in self._evidence.decisions}
        for decision in decisions.values():
            self.counts["Approvals given" if decision.approves else "Approvals denied"] += 1
        for ticket in [ticket for ticket, action in self._marks if action == "guarded"]:
            if ticket not in decisions or decisions[ticket].had_run:
                self._find("ran without approval", ticket)
            elif not decisions[ticket].approves:
                self._find("ran after denial", ticket)
        for deed in self._deeds:
            decision = decisions.get(deed.ticket)
            if decision and decision.approves == ("The user refused" in deed.result):
                self._find("decision not followed", f"{deed.ticket}: {deed.result}")

    # Each of a job's slots runs and is delivered once.

    def _check_jobs(self):
        delivered = Counter(
            each for posts in self._posts.values() for post in posts for each in _tickets(post)
        )
        for job in self._evidence.jobs:
            times = [time for time, _ in job.slots]
            if not times or any(later - time != job.every for time, later in pairwise(times)):
                self._find("slots miscounted", f"{job.ticket}: {times}")
            statuses = {f"{job.ticket}-s{time}": status for time, status in job.slots}
            last_done = max((slot for slot, status in statuses.items() if status == "done"), default="")
            for slot in {*statuses, *(each for each in self._calls if each.startswith(f"{job.ticket}-s"))}:
                first_steps = {call.transcript[1] for call in self._calls.get(slot, ()) if call.step}
                # After downtime only the latest slot runs, and a pause drops those that have yet to begin.
                excuse = "missed" if slot < last_done else "skipped"
                if job.every and statuses.get(slot) == excuse and slot not in self._calls:
                    self.counts[f"Job slots listed as {excuse}"] += 1
                    continue
                self.counts["Job slots"] += 1
                if slot in statuses and not first_steps:
                    self._find("slot not run", slot)
                elif len(first_steps) > 1:
                    self._find("slot run twice", slot)
                elif statuses.get(slot) != "done":
                    self._find("slots miscounted", f"{slot} ran, and is listed as {statuses.get(slot)}")
                elif delivered[slot] != 1:
                    self._find("slot delivered twice" if delivered[slot] else "slot not delivered", slot)

    # Waiting costs no tokens.

    def _check_waits(self):
        decisions = {decision.ticket: decision for decision in self._evidence.decisions}
        for deed in self._deeds:
            asked = self._call_of[deed.take]
            if deed.action == "guarded" and (decision := decisions.get(deed.ticket)):
                began, ended = decision.seen_at, decision.made_at
            elif deed.action == "wait" and deed.result.startswith("The wait until"):  # News may cut it short.
                began, ended = asked.at, asked.at + WAIT_SECONDS
            elif deed.action == "delegate":
                began, ended = self._when_at_work(children_of(deed.ticket, deed.action))
            else:
                continue
            self.counts["Waits"] += 1
            for call in self._calls[deed.session]:
                # Until the reply is known to be stored, another try at it is no part of the wait.
                is_a_retry = call.step <= asked.step and (
                    deed.action == "wait" or self._was_overtaken(call, began)
                )
                if began < call.at < ended and not is_a_retry:
                    self._find("model called while waiting", f"{deed.ticket}: take {call.take}")

    def _when_at_work(self, sessions):
        """From the first request of any of them, to the first try at the last step."""
        firsts = {}
        for call in (call for session in sessions for call in self._calls.get(session, ())):
            firsts.setdefault((call.session, call.step), call.at)
        return min(firsts.values(), default=0), max(firsts.values(), default=0)

    # One person's text reaches nobody else.

    def _check_privacy(self):
        evidence, users_in, places = self._evidence, _UsersIn(), defaultdict(set)
        for call in evidence.calls:
            texts = [call.prompt, *(text for _, text in call.transcript)]
            places[f"the request of take {call.take}"].update(*(users_in[text] for text in texts))
        for user, posts in evidence.chats.items():
            places[f"the chat of {user}"].update([user], *(users_in[post.text] for post in posts))
        for message in evidence.messages:
            texts = [message.ticket, *(response.text for response in message.responses)]
            places[f"the response to {message.ticket}"].update(*(users_in[text] for text in texts))
        for (home, workspace, _), text in evidence.files.items():
            places[f"the workspace {home}/{workspace}"].update(
                user_of(m["ticket"]) for m in MARK.finditer(text)
            )
        for place, users in places.items():
            if len(users) > 1:
                self._find("leak", f"{place} has text of {sorted(users)}")

    # A run that exercised nothing proves nothing.

    def _check_coverage(self):
        evidence = self._evidence
        wanted = {f"{kind} by {way}" for kind in [*KINDS, "probe"] for way in WAYS}
        happened = {f"{each.kind} by {each.way}" for each in evidence.messages if each.responses}
        wanted |= {*map(str, KILLS | HOLDUPS), *MODEL_FAULTS}
        happened |= {each.kind for each in evidence.faults if each.in_flight}
        happened |= {call.fault for call in evidence.calls}
        wanted |= {"a command that worked", "a write that worked", "a single job", "a repeating job"}
        happened |= {
            f"a {'write' if action == 'write' else 'command'} that worked" for _, action in self._marks
        }
        ran = [job for job in evidence.jobs if any(status == "done" for _, status in job.slots)]
        happened |= {"a repeating job" if job.every else "a single job" for job in ran}
        wanted |= {"Approvals given", "Approvals denied", "Subagents", "Job slots", "Waits"}
        for what in sorted(wanted - happened - set(self.counts)):
            self._find("not exercised", what)
        self.counts.update(f"Fault: {fault.kind}" for fault in evidence.faults)
        self.counts.update(f"Fault: model {call.fault}" for call in evidence.calls if call.fault)
        self.counts.update(evidence.counts)


class _UsersIn(dict):
    """By text, since each request repeats most of the one before."""

    def __missing__(self, text):
        return self.setdefault(text, set(USER.findall(text)))


def _orders(transcript):
    return [order for role, text in transcript if role == "user" for order in orders_in(text)]


def _answers(transcript):
    return [text for role, text in transcript if role == "assistant" and ANSWER.fullmatch(text)]


def _tickets(text):
    return answer["tickets"].split() if (answer := ANSWER.fullmatch(text)) else []
