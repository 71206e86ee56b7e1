"""Messages, in the order of their step keys. Rows are only ever added."""

import time
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, insert, select, tuple_

from perdure.schemas.control import StepKey
from perdure.schemas.messages import Message
from perdure.store.tables import messages

# Statements on the path of every step are built once: building one costs as much as running it.
_c = messages.c
_INSERT = insert(messages)
_BETWEEN = (
    select(_c.body)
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


def append(db: Connection, first: StepKey, bodies: Sequence[Message]) -> None:
    """Store messages under consecutive call numbers."""
    row = key_columns(first) | {"created_at": time.time()}
    if bodies:
        db.execute(
            _INSERT, [row | {"call": call, "body": body} for call, body in enumerate(bodies, first.call)]
        )


def between(db: Connection, start: StepKey, end: StepKey) -> list[Message]:
    """The messages of the steps from `start` up to, and without, `end`."""
    bounds = {"from_turn": start.turn, "from_step": start.step, "to_turn": end.turn, "to_step": end.step}
    return list(db.scalars(_BETWEEN, {"session": start.session, **bounds}))


def reply_and_result(db: Connection, key: StepKey) -> list[Message]:
    """The step's model reply and then the result of the key's call, as far as they are stored."""
    return list(db.scalars(_OF_CALL, key.model_dump()))


def answered_calls(db: Connection, key: StepKey) -> set[int]:
    step = (_c.session_id == key.session, _c.turn == key.turn, _c.step == key.step)
    return set(db.scalars(select(_c.call).where(*step)))


def whole(db: Connection, session_id: str) -> list[Message]:
    return list(
        db.scalars(select(_c.body).where(_c.session_id == session_id).order_by(*messages.primary_key))
    )
