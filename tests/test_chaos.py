"""A short chaos run keeps every promise, and the checker notices each way of breaking one."""

import copy
from dataclasses import replace

import pytest

from tests.chaos.checker import Checker
from tests.chaos.evidence import ANSWER, MARK, STEP, Fault, Response, answer_in, user_of
from tests.chaos.model import order
from tests.chaos.run import run

pytestmark = pytest.mark.xdist_group("chaos")

CORRUPTIONS = []
STRANGER = "user999-1"


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    return run(tmp_path_factory.mktemp("chaos"), seed=1, turns=30, kills=4, at_once=10)


def test_every_promise_is_kept_amid_faults(evidence):
    assert Checker(evidence).findings == []


def causes(kind):
    def register(corrupt):
        CORRUPTIONS.append(pytest.param(corrupt, kind, id=corrupt.__name__))

    return register


def message_of(evidence, kind, way="http"):
    return next(each for each in evidence.messages if (each.kind, each.way) == (kind, way))


def last_call_about(evidence, ticket):
    """It has the whole session."""
    about = [call for call in evidence.calls if call.session and f"Do {ticket} " in str(call.transcript)]
    return max(about, key=lambda call: len(call.transcript))


def step_of(evidence, ticket):
    """The request that led to the ticket's first tool call."""
    steps = (STEP.match(text) for _, text in last_call_about(evidence, ticket).transcript)
    take = next(int(step["take"]) for step in steps if step and step["ticket"] == ticket)
    return next(call for call in evidence.calls if call.take == take)


def rewrite(evidence, change):
    """In every request alike, so that no step seems to have changed."""
    for call in evidence.calls:
        call.transcript = tuple((role, change(role, text)) for role, text in call.transcript)


def post_of(evidence, ticket):
    """The chat, and the place in it of the ticket's answer."""
    posts = evidence.chats[user_of(ticket)]
    answers = (answer_in(post.text) for post in posts)
    return posts, next(
        n for n, answer in enumerate(answers) if answer and ticket in answer["tickets"].split()
    )


def add_mark(evidence, mark):
    evidence.files["home-0", "another", "all.marks"] = mark


def decision_to(evidence, *, approve):
    return next(each for each in evidence.decisions if each.approves == approve)


def slot_of(evidence):
    return next(f"{job.ticket}-s{time}" for job in evidence.jobs for time, is_ in job.slots if is_ == "done")


def repeat_post(evidence, ticket):
    posts, place = post_of(evidence, ticket)
    posts.insert(place, posts[place])


@causes("unanswered")
def no_response(evidence):
    message_of(evidence, "plain").responses.clear()


@causes("unanswered")
def post_gone(evidence):
    posts, place = post_of(evidence, message_of(evidence, "plain", "chat").ticket)
    del posts[place]


@causes("wrong answer")
def turn_failed(evidence):
    message_of(evidence, "plain").responses[0] = Response(0, '{"error": "The task failed."}')


@causes("answered twice")
def repeat_of_a_key_gets_another_answer(evidence):
    message = message_of(evidence, "plain")
    message.responses.append(Response(0, f"Done {message.ticket}, take 0."))


@causes("answered twice")
def post_repeated(evidence):
    repeat_post(evidence, message_of(evidence, "plain", "chat").ticket)


@causes("taken twice")
def message_in_its_session_twice(evidence):
    text = order(message_of(evidence, "plain").ticket, "plain")
    rewrite(evidence, lambda _, old: old.replace(text, text * 2))


@causes("out of order")
def posts_reversed(evidence):
    evidence.chats[user_of(message_of(evidence, "plain", "chat").ticket)].reverse()


@causes("stuck")
def probe_unanswered(evidence):
    message_of(evidence, "probe").responses.clear()


@causes("stuck")
def never_settled(evidence):
    evidence.gave_up = True


@causes("effect repeated")
def mark_doubled(evidence):
    add_mark(evidence, MARK.search("".join(evidence.files.values()))[0])


@causes("effect missing")
def marks_gone(evidence):
    evidence.files.clear()


@causes("effect denied")
def told_of_an_error_though_it_ran(evidence):
    rewrite(evidence, lambda role, text: "Error: No space left on device." if role == "tool" else text)


@causes("effect of a discarded reply")
def marks_of_other_takes(evidence):
    evidence.files = {name: text.replace(":end", "000:end") for name, text in evidence.files.items()}


@causes("step asked again")
def request_repeated_after_the_next(evidence):
    asked = step_of(evidence, message_of(evidence, "command").ticket)
    evidence.faults.clear()
    evidence.calls.append(replace(asked, at=evidence.calls[-1].at + 60, take=0))


@causes("step asked again")
def request_repeated_after_its_answer(evidence):
    probe = message_of(evidence, "probe")
    evidence.calls.append(
        replace(last_call_about(evidence, probe.ticket), at=probe.responses[0].at + 1, take=0)
    )


@causes("step asked again")
def request_repeated_with_only_another_worker_paused(evidence):
    asked = step_of(evidence, message_of(evidence, "command").ticket)
    evidence.faults = [Fault("pause worker", "worker-9", 0, evidence.calls[-1].at, 1)]
    evidence.calls.append(replace(asked, at=evidence.calls[-1].at + 60, take=0))


@causes("step changed")
def history_differs(evidence):
    asked = step_of(evidence, message_of(evidence, "command").ticket)
    asked.transcript = (*asked.transcript[:-1], ("user", "Something else."))


def repeat_reports(evidence, kind, times):
    child = f"{message_of(evidence, kind).ticket}-c1"

    def repeat(answer):
        return answer[0] * (times if child in answer["tickets"].split() else 1)

    rewrite(evidence, lambda role, text: text if role == "assistant" else ANSWER.sub(repeat, text))


@causes("report missing")
def result_without_a_report(evidence):
    repeat_reports(evidence, "subagents", 0)


@causes("report missing")
def no_news_from_the_background(evidence):
    repeat_reports(evidence, "background", 0)


@causes("report repeated")
def news_from_the_background_twice(evidence):
    repeat_reports(evidence, "background", 2)


@causes("ran without approval")
def ran_unasked(evidence):
    add_mark(evidence, f"{message_of(evidence, 'plain').ticket}:guarded:1:end")


@causes("ran without approval")
def ran_before_the_decision(evidence):
    decision = decision_to(evidence, approve=True)
    decision.had_run = True
    add_mark(evidence, f"{decision.ticket}:guarded:1:end")  # A full disk may have refused the real one.


@causes("ran after denial")
def mark_of_a_denied_command(evidence):
    add_mark(evidence, f"{decision_to(evidence, approve=False).ticket}:guarded:1:end")


@causes("decision not followed")
def refused_though_approved(evidence):
    decision_to(evidence, approve=False).approves = True


@causes("slots miscounted")
def slot_listed_twice(evidence):
    job = next(job for job in evidence.jobs if job.every)
    job.slots.append(job.slots[-1])


@causes("slots miscounted")
def slot_not_listed(evidence):
    job = next(job for job in evidence.jobs if job.every)
    job.slots.remove(next(slot for slot in job.slots if slot[1] == "done"))


@causes("slot not run")
def slot_missed_with_none_run_in_its_place(evidence):
    job = next(job for job in evidence.jobs if job.every)
    job.slots.append((job.slots[-1][0] + job.every, "missed"))


@causes("slot not run")
def no_request_for_a_slot(evidence):
    slot = slot_of(evidence)
    evidence.calls = [call for call in evidence.calls if call.session != slot]


@causes("slot run twice")
def second_session_for_a_slot(evidence):
    slot = slot_of(evidence)
    call = next(call for call in evidence.calls if call.session == slot and call.step)
    another = (call.transcript[0], ("assistant", f"Step {slot} mark, take 0."), *call.transcript[2:])
    evidence.calls.append(replace(call, transcript=another, take=0))


@causes("slot not delivered")
def result_not_posted(evidence):
    posts, place = post_of(evidence, slot_of(evidence))
    del posts[place]


@causes("slot delivered twice")
def result_posted_twice(evidence):
    repeat_post(evidence, slot_of(evidence))


@causes("model called while waiting")
def request_before_a_decision(evidence):
    decision = decision_to(evidence, approve=True)
    evidence.faults.clear()
    evidence.calls.append(replace(step_of(evidence, decision.ticket), at=decision.made_at - 0.1, take=0))


@causes("model called while waiting")
def request_before_a_timer_ends(evidence):
    asked = step_of(evidence, message_of(evidence, "timer").ticket)
    following = next(
        call for call in evidence.calls if (call.session, call.step) == (asked.session, asked.step + 1)
    )
    following.at = asked.at + 0.1
    rewrite(evidence, lambda role, text: "The wait until now is over." if role == "tool" else text)


@causes("model called while waiting")
def request_while_subagents_work(evidence):
    ticket = message_of(evidence, "subagents").ticket
    of_child = next(call for call in evidence.calls if call.session == f"{ticket}-c1")
    evidence.faults.clear()
    evidence.calls.append(replace(step_of(evidence, ticket), at=of_child.at + 0.001, take=0))


@causes("leak")
def stranger_in_a_prompt(evidence):
    step_of(evidence, message_of(evidence, "command").ticket).prompt += STRANGER


@causes("leak")
def stranger_in_a_result(evidence):
    rewrite(evidence, lambda role, text: STRANGER + text if role == "tool" else text)


@causes("leak")
def stranger_in_a_chat(evidence):
    next(iter(evidence.chats.values())).append(Response(0, STRANGER))


@causes("leak")
def stranger_in_a_response(evidence):
    message_of(evidence, "plain").responses.append(Response(0, STRANGER))


@causes("leak")
def stranger_in_a_workspace(evidence):
    name = next(name for name, text in evidence.files.items() if MARK.search(text))
    evidence.files[name] += f"\n{STRANGER}:mark:1:end"


@causes("malformed request")
def slack_refused_a_call(evidence):
    evidence.violations.append("chat.postMessage was refused: no_text.")


@causes("not exercised")
def a_fault_with_nothing_in_flight(evidence):
    next(fault for fault in evidence.faults if fault.kind == "kill postgres").in_flight = 0


@causes("not exercised")
def a_model_that_never_stalled(evidence):
    evidence.calls = [replace(call, fault=None) if call.fault == "stall" else call for call in evidence.calls]


@causes("not exercised")
def no_subagents_in_chat(evidence):
    for message in evidence.messages:
        if (message.kind, message.way) == ("subagents", "chat"):
            message.kind = "plain"


@causes("not exercised")
def no_jobs(evidence):
    evidence.jobs.clear()


@pytest.mark.parametrize(("corrupt", "kind"), CORRUPTIONS)
def test_the_checker_notices(evidence, corrupt, kind):
    corrupt(corrupted := copy.deepcopy(evidence))
    new = set(Checker(corrupted).findings) - set(Checker(evidence).findings)
    assert kind in {finding.kind for finding in new}
