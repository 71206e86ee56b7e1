"""Turns: opening one from the inbox, moving it on a step, and closing it.

Every write within a turn begins by updating the turn's row on condition that it is open. That
puts writers in line, and shuts out an attempt that wakes after the turn has moved on.
"""

import time
from typing import Any

from sqlalchemy import Connection, Row, bindparam, insert, select, update

from perdure.schemas.control import StepKey
from perdure.schemas.messages import AssistantMessage, ToolResult
from perdure.schemas.records import Outcome, Turn, Waiting
from perdure.store import sessions as session_rows
from perdure.store import transcript, usage
from perdure.store.tables import inbox, sessions, turns

_c = turns.c
_OPEN = (_c.session_id == bindparam("session"), _c.status == "open")
_FIND = select(turns).where(_c.session_id == bindparam("session"), _c.number == bindparam("turn"))
_FIND_OPEN = select(turns).where(*_OPEN)
_UPDATE_OPEN = update(turns).where(*_OPEN, _c.number == bindparam("turn"))
_HOLD = _UPDATE_OPEN.where(~_c.stop_requested)
_ADVANCE = _HOLD.where(_c.step == bindparam("previous"))
_CLOSE = _UPDATE_OPEN.returning(turns)
_INSERT = insert(turns)
_NEXT_MESSAGE = (
    select(inbox.c.id, inbox.c.message, inbox.c.origin, inbox.c.stop_requested)
    .where(inbox.c.session_id == bindparam("session"), inbox.c.turn.is_(None))
    .order_by(inbox.c.position)
    .limit(1)
)
_TAKE_MESSAGE = update(inbox).where(inbox.c.id == bindparam("message_id"))
_COUNT_TURN = (
    update(sessions)
    .where(sessions.c.id == bindparam("session"))
    .values(turns=sessions.c.turns + 1)
    .returning(sessions.c.turns)
)


def _turn(row: Row[*tuple[Any, ...]]) -> Turn:
    return Turn(session=row.session_id, **row._asdict())


def _stamp(session_id: str, number: int) -> dict[str, Any]:
    return {"session": session_id, "turn": number, "updated_at": time.time()}


def find(db: Connection, session_id: str, number: int) -> Turn | None:
    row = db.execute(_FIND, {"session": session_id, "turn": number}).first()
    return _turn(row) if row else None


def open_turn(db: Connection, session_id: str) -> Turn | None:
    row = db.execute(_FIND_OPEN, {"session": session_id}).first()
    return _turn(row) if row else None


def open_or_next(db: Connection, session_id: str, run_id: str) -> Turn | None:
    """The session's open turn, or else a new one for the oldest waiting message."""
    if not session_rows.lock(db, session_id):
        return None
    if turn := open_turn(db, session_id):
        return turn
    waiting = db.execute(_NEXT_MESSAGE, {"session": session_id}).first()
    if waiting is None:
        return None
    turn = Turn(
        session=session_id,
        number=db.execute(_COUNT_TURN, {"session": session_id}).scalar_one(),
        message_id=waiting.id,
        step=0,
        stop_requested=waiting.stop_requested,
        run_id=run_id,
        origin=waiting.origin,
        waiting=None,
        outcome=None,
    )
    now = time.time()
    row = turn.model_dump(exclude={"session"})
    db.execute(
        _INSERT, row | {"session_id": session_id, "status": "open", "started_at": now, "updated_at": now}
    )
    db.execute(_TAKE_MESSAGE, {"message_id": waiting.id, "turn": turn.number, "message": None})
    transcript.append(db, StepKey(session=session_id, turn=turn.number, step=0), waiting.message)
    return turn


def hand_to(db: Connection, turn: Turn, run_id: str) -> None:
    db.execute(_UPDATE_OPEN, _stamp(turn.session, turn.number) | {"run_id": run_id})


def request_stop(db: Connection, turn: Turn) -> None:
    db.execute(_UPDATE_OPEN, _stamp(turn.session, turn.number) | {"stop_requested": True})


def set_waiting(db: Connection, turn: Turn, waiting: Waiting | None) -> None:
    db.execute(_UPDATE_OPEN, _stamp(turn.session, turn.number) | {"waiting": waiting})


def hold(db: Connection, key: StepKey, *, even_if_stopping: bool = False) -> bool:
    """Lock the turn for this transaction. False if it takes no more work."""
    statement = _UPDATE_OPEN if even_if_stopping else _HOLD
    return db.execute(statement, _stamp(key.session, key.turn)).rowcount == 1


def record_reply(db: Connection, key: StepKey, reply: AssistantMessage) -> bool:
    """Store the model's reply for a step. False if another attempt was first, or the turn is over."""
    move = {"previous": key.step - 1, "step": key.step, "waiting": None}
    if db.execute(_ADVANCE, _stamp(key.session, key.turn) | move).rowcount == 0:
        return False
    transcript.append(db, key, reply)
    return True


def record_answer(db: Connection, key: StepKey, reply: AssistantMessage) -> Turn | None:
    """Store a last reply and close the turn with it, as one step."""
    if not record_reply(db, key, reply):
        return None
    return _close(db, key, Outcome(status="answered", text=reply.content))


def abandon(db: Connection, key: StepKey, outcome: Outcome, *, if_at_step: int | None = None) -> Turn | None:
    """Close a turn that has no answer, leaving a transcript that a provider will accept."""
    turn = find(db, key.session, key.turn) if hold(db, key, even_if_stopping=True) else None
    if turn is None or if_at_step not in (None, turn.step):
        return None
    assert outcome.status != "answered"
    last = key.at(turn.step)
    reply, *_ = transcript.reply_and_result(db, last)
    answered = transcript.answered_calls(db, last)
    for number, call in enumerate(reply.calls if isinstance(reply, AssistantMessage) else (), 1):
        if number not in answered:
            text = f"The turn ended ({outcome.status}) before this call did. It may have had some effect."
            result = ToolResult(call_id=call.id, name=call.name, content=text, failed=True)
            transcript.append(db, key.at(turn.step, number), result)
    # Without this, the model takes up the abandoned request along with the next one.
    note = AssistantMessage(
        content=f"[This turn ended unfinished: {outcome.status}.]", stands_for=outcome.status
    )
    transcript.append(db, key.at(turn.step + 1), note)
    return _close(db, key, outcome)


def _close(db: Connection, key: StepKey, outcome: Outcome) -> Turn:
    outcome = outcome.model_copy(update={"usage": usage.of_turn(db, key)})
    ending = {"status": outcome.status, "outcome": outcome, "waiting": None}
    return _turn(db.execute(_CLOSE, _stamp(key.session, key.turn) | ending).one())
