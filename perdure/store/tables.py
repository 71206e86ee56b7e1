"""The schema. A change here needs a migration; a test compares the two."""

from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

from perdure.schemas.context import Context
from perdure.schemas.messages import Message, UserMessage
from perdure.schemas.records import Intent, Outcome, Waiting, Workspace

T = TypeVar("T")


class Json(TypeDecorator[T], Generic[T]):
    """A value as JSON text. Escaping lets Postgres hold NUL, which `text` and `jsonb` reject."""

    impl = Text
    cache_ok = True

    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.shape = shape
        self._adapter: TypeAdapter[T] = TypeAdapter(shape)

    def process_bind_param(self, value: T | None, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value).decode()

    def process_result_value(self, value: Any, dialect: Dialect) -> T | None:
        return None if value is None else self._adapter.validate_json(value)


def _session_id(*, primary_key: bool = True) -> Column[str]:
    parent = ForeignKey("sessions.id", ondelete="CASCADE")
    return Column("session_id", Text, parent, primary_key=primary_key, nullable=False)


def _step_key() -> list[Column[Any]]:
    return [_session_id(), *(Column(name, Integer, primary_key=True) for name in ("turn", "step", "call"))]


_SERIAL = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

installation = Table("installation", metadata, Column("id", Text, primary_key=True))

users = Table("users", metadata, Column("name", Text, primary_key=True))

# Times are seconds since the epoch.
sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, ForeignKey("users.name"), nullable=False),
    Column("name", Text, nullable=False),
    Column("profile", Text, nullable=False),
    Column("channel", Text, nullable=False),
    Column("workspace", Json(Workspace), nullable=False),
    Column("prompt", Json(str), nullable=False),
    Column("model", Text),
    Column("context", Json(Context), nullable=False),
    Column("context_version", Integer, nullable=False),
    Column("turns", Integer, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    UniqueConstraint("owner", "name", name="sessions_by_name"),
    Index("sessions_by_recency", "owner", "updated_at"),
)

inbox = Table(
    "inbox",
    metadata,
    Column("position", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False),
    _session_id(primary_key=False),
    Column("sender", Text, ForeignKey("users.name"), nullable=False),
    Column("idempotency_key", Text),
    Column("origin", Text),
    Column("fingerprint", Text, nullable=False),
    Column("stop_requested", Boolean, nullable=False),
    Column("received_at", Double, nullable=False),
    # When a turn takes the message, the text moves to the transcript and `turn` is set.
    Column("message", Json(UserMessage)),
    Column("turn", Integer),
    UniqueConstraint("id", name="inbox_by_id"),
    UniqueConstraint("sender", "idempotency_key", name="inbox_by_idempotency_key"),
    Index("inbox_by_session", "session_id", "turn"),
    Index("inbox_by_turn", "turn"),
)

turns = Table(
    "turns",
    metadata,
    _session_id(),
    Column("number", Integer, primary_key=True),
    Column("message_id", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("step", Integer, nullable=False),
    Column("stop_requested", Boolean, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("origin", Text),
    Column("waiting", Json(Waiting)),
    Column("outcome", Json(Outcome)),
    Column("started_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Index("turns_by_status", "status", "session_id"),
)

messages = Table(
    "messages",
    metadata,
    *_step_key(),
    Column("body", Json(Message), nullable=False),
    Column("created_at", Double, nullable=False),
)

effects = Table("effects", metadata, *_step_key(), Column("intent", Json(Intent), nullable=False))

blobs = Table(
    "blobs",
    metadata,
    _session_id(),
    Column("name", Text, primary_key=True),
    Column("gzipped", LargeBinary, nullable=False),
)

# One row per paid model call. What was spent stays on the books when its session is deleted.
usage = Table(
    "usage",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="SET NULL")),
    Column("user_name", Text, ForeignKey("users.name"), nullable=False),
    *(Column(name, Text, nullable=False) for name in ("day", "purpose", "model", "endpoint")),
    *(Column(name, Integer, nullable=False) for name in ("turn", "step")),
    *(
        Column(f"{kind}_tokens", BigInteger, nullable=False)
        for kind in ("prompt", "completion", "cached", "cache_write")
    ),
    Column("cost", Double),
    Column("estimated", Boolean, nullable=False),
    Index("usage_by_turn", "session_id", "turn"),
    Index("usage_by_day", "day", "user_name", "cost", "prompt_tokens", "completion_tokens"),
)
