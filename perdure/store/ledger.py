"""The effect ledger: for each tool call, the intent that was declared and the result. First wins."""

from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, insert, select

from perdure.schemas.control import StepKey
from perdure.schemas.messages import AssistantMessage, ToolResult
from perdure.schemas.records import Intent, Turn
from perdure.store import audit, sessions, transcript, turns, watches
from perdure.store.tables import blobs, effects, messages
from perdure.store.tables import sessions as session_table

_c = effects.c
_OF_TURN = select(_c.intent).where(_c.session_id == bindparam("session"), _c.turn == bindparam("turn"))
_OF_CALL = _OF_TURN.where(_c.step == bindparam("step"), _c.call == bindparam("call"))
_INSERT = insert(effects)
_m = messages.c
_of_result = messages.alias().c
_RESULT = select(_of_result.body).where(
    *(_of_result[name] == _m[name] for name in ("session_id", "turn", "step")),
    _of_result.call == bindparam("call"),
)
_CALL = (
    select(
        _m.body.label("reply"),
        _RESULT.scalar_subquery(),
        _OF_CALL.scalar_subquery(),
        session_table.c.requester,
    )
    .join_from(messages, session_table)
    .where(
        _m.session_id == bindparam("session"),
        _m.turn == bindparam("turn"),
        _m.step == bindparam("step"),
        _m.call == 0,
    )
)


class _Call(NamedTuple):
    reply: AssistantMessage
    result: ToolResult | None
    intent: Intent | None
    requester: str


class CallState(NamedTuple):
    turn: Turn
    session: sessions.Standing
    reply: AssistantMessage
    result: ToolResult | None
    intent: Intent | None


def call_state(db: Connection, key: StepKey) -> CallState | None:
    """None unless the model really asked for this call: a key alone authorises nothing."""
    turn, session = turns.with_session(db, key) or (None, None)
    call = _call(db, key)
    return (
        CallState(turn, session, call.reply, call.result, call.intent) if turn and session and call else None
    )


def _call(db: Connection, key: StepKey) -> _Call | None:
    row = db.execute(_CALL, key.model_dump()).first()
    is_asked_for = row and isinstance(row.reply, AssistantMessage) and 1 <= key.call <= len(row.reply.calls)
    return _Call(*row) if row and is_asked_for else None


def intent(db: Connection, key: StepKey) -> Intent | None:
    found: Intent | None = db.scalar(_OF_CALL, key.model_dump())
    return found


def claim(db: Connection, key: StepKey, mine: Intent) -> Intent | None:
    """The intent that holds the key, which is `mine` only if it came first. None if the call is over."""
    if not turns.hold(db, key):
        return None
    call = _call(db, key)  # None for the command that checks a goal, whose step has no reply.
    if call.result if call else len(transcript.reply_and_result(db, key)) > 1:
        return None
    if earlier := call.intent if call else intent(db, key):
        return earlier
    db.execute(_INSERT, transcript.key_columns(key) | {"intent": mine})
    if mine.kind != "wait":  # Before the effect, so that one which never ends is on record too.
        _audit(db, key, call, "started")
    return mine


def record_result(
    db: Connection, key: StepKey, result: ToolResult, blob: tuple[str, bytes] | None, watch: str | None = None
) -> None:
    """Fails with a conflict if another attempt's result is there. `watch` is a command that runs on."""
    if watch:
        sessions.lock(db, key.session)
    if turns.hold(db, key, even_if_stopping=True):
        transcript.append(db, key, result)
        _audit(db, key, _call(db, key), "failed" if result.failed else "done")
        if blob:
            db.execute(insert(blobs).values(session_id=key.session, name=blob[0], gzipped=blob[1]))
        if watch and (turn := turns.find(db, key.session, key.turn)) and turn.may_go_on:
            watches.add(db, turn, watches.COMMAND + watch)


def _audit(db: Connection, key: StepKey, asked: _Call | None, outcome: str) -> None:
    if asked:
        call = asked.reply.calls[key.call - 1]
        name = call.name if call.name.isidentifier() and len(call.name) <= 64 else "unknown"
        audit.record(db, asked.requester, "tool", name, outcome, key.session, call.arguments)


def unsettled(db: Connection, key: StepKey) -> list[Intent]:
    """The turn's intents that have no result yet."""
    answered = exists().where(*(messages.c[column.name] == column for column in effects.primary_key))
    return list(db.scalars(_OF_TURN.where(~answered), {"session": key.session, "turn": key.turn}))


def background_commands(db: Connection, session_id: str) -> list[str]:
    intents = db.scalars(select(_c.intent).where(_c.session_id == session_id))
    return [intent.handle for intent in intents if intent.kind == "process"]


def blob(db: Connection, session_id: str, name: str) -> bytes | None:
    found: bytes | None = db.scalar(
        select(blobs.c.gzipped).where(blobs.c.session_id == session_id, blobs.c.name == name)
    )
    return found
