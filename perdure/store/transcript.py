"""Messages, in the order of their step keys. Rows are only ever added."""

import time
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from sqlalchemy import Connection, bindparam, insert, select, tuple_

from perdure.schemas.context import Position, Step
from perdure.schemas.control import StepKey
from perdure.schemas.messages import Message
from perdure.store.tables import messages

_THE_END = (2**31 - 1, 0)

# Statements on the path of every step are built once: building one costs as much as running it.
_c = messages.c
_INSERT = insert(messages)
_BETWEEN = (
    select(_c.turn, _c.step, _c.body, _c.created_at)
    .where(
        _c.session_id == bindparam("session"),
        tuple_(_c.turn, _c.step) >= tuple_(bindparam("from_turn"), bindparam("from_step")),
        tuple_(_c.turn, _c.step) < tuple_(bindparam("to_turn"), bindparam("to_step")),
    )
    .order_by(_c.turn, _c.step, _c.call)
)
_OF_CALL = (
    select(_c.body)
    .where(
        _c.session_id == bindparam("session"),
        _c.turn == bindparam("turn"),
        _c.step == bindparam("step"),
        _c.call.in_([0, bindparam("call")]),
    )
    .order_by(_c.call)
)


def key_columns(key: StepKey) -> dict[str, str | int]:
    return {"session_id": key.session, "turn": key.turn, "step": key.step, "call": key.call}


def append(db: Connection, key: StepKey, message: Message) -> None:
    db.execute(_INSERT, key_columns(key) | {"body": message, "created_at": time.time()})


def begin_with(db: Connection, session_id: str, history: Sequence[Message]) -> None:
    row = {"session_id": session_id, "turn": 0, "call": 0, "created_at": time.time()}
    if history:
        db.execute(_INSERT, [row | {"step": step, "body": body} for step, body in enumerate(history)])


def steps(db: Connection, session_id: str, start: Position = (0, 0), end: Position = _THE_END) -> list[Step]:
    """From `start` up to, and without, `end`."""
    bounds = {"from_turn": start[0], "from_step": start[1], "to_turn": end[0], "to_step": end[1]}
    found = []
    for position, group in groupby(db.execute(_BETWEEN, {"session": session_id, **bounds}), itemgetter(0, 1)):
        _, _, bodies, times = zip(*group, strict=True)
        found.append(Step(position, bodies, stored_at=times[0], seconds=max(times) - times[0]))
    return found


def reply_and_result(db: Connection, key: StepKey) -> list[Message]:
    """The step's model reply and then the result of the key's call, as far as they are stored."""
    return list(db.scalars(_OF_CALL, key.model_dump()))


def answered_calls(db: Connection, key: StepKey) -> set[int]:
    step = (_c.session_id == key.session, _c.turn == key.turn, _c.step == key.step)
    return set(db.scalars(select(_c.call).where(*step)))
