"""An open turn: moving it on a step, and parking it.

Every write within a turn begins by updating the turn's row on condition that it is open. That
puts writers in line, and shuts out an attempt that wakes after the turn has moved on.
"""

import time
from typing import Any, get_args

from sqlalchemy import Connection, Row, bindparam, insert, select, update

from perdure.schemas.control import StepKey, ToolWait
from perdure.schemas.messages import AssistantMessage, UserMessage
from perdure.schemas.records import Outcome, SessionRef, Turn, Waiting
from perdure.store import sessions, summons, transcript
from perdure.store.sessions import Standing, one_of
from perdure.store.tables import turns

ROUSED = "roused"
"""In `parked`: a waiting tool call has something new to look at, and has yet to."""

_c = turns.c
_OPEN = (_c.session_id == bindparam("session"), _c.status == "open")
_FIND = select(turns).where(_c.session_id == bindparam("session"), _c.number == bindparam("turn"))
_WITH_SESSION = sessions.STANDING.add_columns(turns).join(turns).where(_c.number == bindparam("turn"))
_FIND_OPEN = select(turns).where(*_OPEN)
_LAST_MOVE = (
    select(_c.status, _c.updated_at)
    .where(_c.session_id == bindparam("session"))
    .order_by(_c.number.desc())
    .limit(1)
)
_UPDATE_OPEN = update(turns).where(*_OPEN, _c.number == bindparam("turn"))
_HOLD = _UPDATE_OPEN.where(~_c.stop_requested)
_ADVANCE = _HOLD.where(_c.step == bindparam("previous"))
_REPLY = _ADVANCE.values(replies=_c.replies + 1)
_ROUSE = update(turns).where(*_OPEN, one_of(_c.parked, *get_args(ToolWait)))
_ROUSE_BY_NEWS = _ROUSE.where(~one_of(_c.parked, "question", "approval"))
_CLOSE = _UPDATE_OPEN.returning(turns)
_INSERT = insert(turns)
_NOT_WAITING = {"waiting": None, "parked": None, "due_at": None}


def from_row(row: Row[*tuple[Any, ...]]) -> Turn:
    return Turn(session=row.session_id, **row._asdict())


def _stamp(session_id: str, number: int) -> dict[str, Any]:
    return {"session": session_id, "turn": number, "updated_at": time.time()}


def find(db: Connection, session_id: str, number: int) -> Turn | None:
    row = db.execute(_FIND, {"session": session_id, "turn": number}).first()
    return from_row(row) if row else None


def open_turn(db: Connection, session_id: str) -> Turn | None:
    row = db.execute(_FIND_OPEN, {"session": session_id}).first()
    return from_row(row) if row else None


def with_session(db: Connection, key: StepKey) -> tuple[Turn, Standing] | None:
    """In one statement, since every step needs both."""
    row = db.execute(_WITH_SESSION, {"session": key.session, "turn": key.turn}).first()
    return (from_row(row), sessions.standing_in(row)) if row else None


def latest(db: Connection, session_id: str) -> Turn | None:
    row = db.execute(
        select(turns).where(_c.session_id == session_id).order_by(_c.number.desc()).limit(1)
    ).first()
    return from_row(row) if row else None


def last_moved_at(db: Connection, session_id: str) -> float:
    """Now, if a turn is open."""
    row = db.execute(_LAST_MOVE, {"session": session_id}).first()
    return 0 if row is None else time.time() if row.status == "open" else float(row.updated_at)


def add(db: Connection, turn: Turn) -> None:
    row = {name: value for name, value in turn if name != "session"}
    db.execute(_INSERT, row | {"session_id": turn.session, "status": "open", "updated_at": time.time()})


def next_step(db: Connection, turn: Turn) -> int:
    """The last stored step again if some of its tool calls are unanswered, else the one after."""
    if turn.step == 0:
        return 1
    [last] = transcript.steps(db, turn.session, (turn.number, turn.step), (turn.number, turn.step + 1))
    return turn.step + last.is_complete


def request_stop(db: Connection, turn: Turn) -> None:
    db.execute(_UPDATE_OPEN, _stamp(turn.session, turn.number) | {"stop_requested": True} | _NOT_WAITING)


def set_waiting(db: Connection, turn: Turn, waiting: Waiting | None) -> bool:
    state = {"waiting": waiting, "parked": waiting.reason, "due_at": waiting.until} if waiting else None
    return db.execute(_HOLD, _stamp(turn.session, turn.number) | (state or _NOT_WAITING)).rowcount == 1


def rouse(db: Connection, session: SessionRef, *, answered: bool = False) -> None:
    """Have the session look at what is new, whether it is idle or in a waiting tool call."""
    roused = _NOT_WAITING | {"parked": ROUSED, "updated_at": time.time()}
    db.execute(_ROUSE if answered else _ROUSE_BY_NEWS, {"session": session.id} | roused)
    summons.issue(db, summons.Wake(session))


def hold(db: Connection, key: StepKey, *, even_if_stopping: bool = False) -> bool:
    """Lock the turn for this transaction. False if it takes no more work."""
    statement = _UPDATE_OPEN if even_if_stopping else _HOLD
    return db.execute(statement, _stamp(key.session, key.turn)).rowcount == 1


def record_reply(db: Connection, key: StepKey, reply: AssistantMessage) -> bool:
    """Store the model's reply for a step. False if another attempt was first, or the turn is over."""
    return _record(db, _REPLY, key, reply, {})


def record_input(db: Connection, key: StepKey, message: UserMessage, **counts: int) -> bool:
    """Likewise for a message that joins the turn as a step of its own."""
    return _record(db, _ADVANCE, key, message, counts)


def _record(
    db: Connection, move: Any, key: StepKey, message: AssistantMessage | UserMessage, counts: dict[str, int]
) -> bool:
    steps = {"previous": key.step - 1, "step": key.step}
    if db.execute(move, _stamp(key.session, key.turn) | steps | _NOT_WAITING | counts).rowcount == 0:
        return False
    transcript.append(db, key, message)
    return True


def close(db: Connection, key: StepKey, outcome: Outcome) -> Turn:
    ending = {"status": outcome.status, "outcome": outcome} | _NOT_WAITING
    return from_row(db.execute(_CLOSE, _stamp(key.session, key.turn) | ending).one())
