"""The schema. A change here needs a migration; a test compares the two."""

from functools import lru_cache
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
    text,
)

from perdure.schemas.chat import Inbound, Place
from perdure.schemas.context import Context
from perdure.schemas.documents import Proposed, Source
from perdure.schemas.jobs import Job, Plan
from perdure.schemas.messages import Message, UserMessage
from perdure.schemas.parcels import Parcel, Progress, Target
from perdure.schemas.recall import Piece
from perdure.schemas.records import Intent, Outcome, Waiting, Workspace
from perdure.schemas.rights import Need
from perdure.schemas.tasks import Assignment, Policy, Task, Todo

T = TypeVar("T")


class Json(TypeDecorator[T], Generic[T]):
    """A value as JSON text. Escaping lets Postgres hold NUL, which `text` and `jsonb` reject."""

    impl = Text
    cache_ok = True

    def __init__(self, shape: Any, *, recurs: bool = False) -> None:
        """`recurs`: many rows hold the same small value, which is then parsed once."""
        super().__init__()
        self.shape = shape
        self._adapter: TypeAdapter[T] = TypeAdapter(shape)
        self._parse = lru_cache(1024)(self._adapter.validate_json) if recurs else self._adapter.validate_json

    def process_bind_param(self, value: T | None, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value).decode()

    def process_result_value(self, value: Any, dialect: Dialect) -> T | None:
        return None if value is None else self._parse(value)


def _session_id(*, primary_key: bool = True) -> Column[str]:
    parent = ForeignKey("sessions.id", ondelete="CASCADE")
    return Column("session_id", Text, parent, primary_key=primary_key, nullable=False)


def _step_key() -> list[Column[Any]]:
    return [_session_id(), *(Column(name, Integer, primary_key=True) for name in ("turn", "step", "call"))]


_SERIAL = BigInteger().with_variant(Integer, "sqlite")
# With `parent_id IS NULL`, SQLite would take that column's index and read every session.
UNINDEXED = text("unindexed_turn <= turns AND root_id = id")

metadata = MetaData()

installation = Table("installation", metadata, Column("id", Text, primary_key=True))

users = Table(
    "users",
    metadata,
    Column("name", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("disabled", Boolean, nullable=False),
    *(Column(name, Text) for name in ("key_hash", "link_code_hash")),
    Column("host", Text),  # Of their workspace, once they have one.
    Column("link_code_expires_at", Double),
    Index("users_by_key", "key_hash"),
)


def _user_name(*, primary_key: bool = False) -> Column[str]:
    return Column("user_name", Text, ForeignKey("users.name"), primary_key=primary_key, nullable=False)


accounts = Table(
    "accounts",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("channel", "account")),
    _user_name(),
    Column("is_paired", Boolean, nullable=False),
    Column("direct_chat", Json(Place)),
)

pairings = Table(
    "pairings",
    metadata,
    Column("code", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("channel", "account")),
    Column("name", Json(str), nullable=False),
    Column("place", Json(Place), nullable=False),
    Column("asked_at", Double, nullable=False),
)

credentials = Table(
    "credentials",
    metadata,
    _user_name(primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

hosts = Table(
    "hosts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("workspaces", Json(Workspace), nullable=False),
    Column("machine", Text, nullable=False),
    Column("seen_at", Double),
)

chores = Table(
    "chores",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("host", "kind")),
    Column("request", LargeBinary, nullable=False),
    Column("asked_at", Double, nullable=False),
    Column("answer", LargeBinary),
)

# The folders in which the owner has begun sessions, to be hidden from everyone else.
workspaces = Table("workspaces", metadata, Column("path", Text, primary_key=True))

# Times are seconds since the epoch.
sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, ForeignKey("users.name"), nullable=False),
    # Of its latest turn. In a group, which owns its sessions, that is one of the members.
    Column("requester", Text, ForeignKey("users.name"), nullable=False),
    Column("party", Text, nullable=False),  # Likewise.
    Column("name", Text, nullable=False),
    Column("profile", Text, nullable=False),
    Column("channel", Text, nullable=False),
    Column("workspace", Json(Workspace, recurs=True), nullable=False),
    Column("host", Text, nullable=False),  # The workspace's again, for SQL.
    Column("prompt", Json(str), nullable=False),
    Column("model", Text),
    Column("context", Json(Context), nullable=False),
    Column("context_version", Integer, nullable=False),
    Column("turns", Integer, nullable=False),
    Column("policy", Json(Policy, recurs=True), nullable=False),
    # The workflow run that last took the session up.
    Column("run_id", Text),
    # A subagent is a session too. The root of any other session is itself.
    Column("root_id", Text, nullable=False),
    Column("parent_id", Text),
    Column("assignment", Json(Assignment)),
    Column("duty", Text),
    Column("call", Text),  # The label of the assignment's call again, to find a call's subagents in SQL.
    Column("started_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    # The first step that the search index lacks.
    *(Column(f"unindexed_{name}", Integer, nullable=False, server_default="0") for name in ("turn", "step")),
    Index("sessions_to_index", "owner", "started_at", sqlite_where=UNINDEXED, postgresql_where=UNINDEXED),
    UniqueConstraint("owner", "name", name="sessions_by_name"),
    Index("sessions_by_recency", "owner", "updated_at"),
    Index("sessions_by_root", "root_id"),
    Index("sessions_by_parent", "parent_id", "duty"),
)

inbox = Table(
    "inbox",
    metadata,
    Column("position", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False),
    _session_id(primary_key=False),
    Column("sender", Text, ForeignKey("users.name"), nullable=False),
    Column("idempotency_key", Text),
    Column("kind", Text, nullable=False),
    Column("subject", Text),
    Column("task", Json(Task), nullable=False),
    Column("party", Text, nullable=False),  # The task's again, for SQL.
    Column("fingerprint", Text, nullable=False),
    Column("stop_requested", Boolean, nullable=False),
    Column("received_at", Double, nullable=False),
    # When a turn takes the message, the text moves to the transcript and `turn` is set.
    Column("message", Json(UserMessage)),
    Column("turn", Integer),
    UniqueConstraint("id", name="inbox_by_id"),
    UniqueConstraint("sender", "idempotency_key", name="inbox_by_idempotency_key"),
    Index("inbox_by_session", "session_id", "turn"),
    Index("inbox_by_turn", "turn", "kind"),
)

turns = Table(
    "turns",
    metadata,
    _session_id(),
    Column("number", Integer, primary_key=True),
    Column("message_id", Text, nullable=False),
    Column("status", Text, nullable=False),
    *(Column(name, Integer, nullable=False) for name in ("step", "replies", "checks")),
    Column("stop_requested", Boolean, nullable=False),
    Column("task", Json(Task), nullable=False),
    Column("deadline", Double),
    Column("waiting", Json(Waiting)),
    # The wait's reason and end again, so that the reconciler can pass over waiting turns in SQL.
    Column("parked", Text),
    Column("due_at", Double),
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

# One owner's sessions, or one scope's documents. Each has its own statistics, and its row is the lock.
search_corpora = Table(
    "search_corpora",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("name", Text, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("next_number", "chunks", "length")),
    UniqueConstraint("name", name="search_corpora_by_name"),
)

# A few pages of one session or document (the source). `terms` has a line for each piece.
search_chunks = Table(
    "search_chunks",
    metadata,
    *(Column(name, BigInteger, primary_key=True) for name in ("corpus", "number")),
    *(Column(name, Text, nullable=False) for name in ("source", "terms")),
    Column("pieces", Json(tuple[Piece, ...]), nullable=False),
    Index("search_chunks_by_source", "source", "corpus", "number"),
)

search_postings = Table(
    "search_postings",
    metadata,
    *(Column(name, BigInteger, primary_key=True) for name in ("corpus", "shelf", "term", "block")),
    *(Column(name, BigInteger, nullable=False) for name in ("present", "repeated")),
    sqlite_with_rowid=False,
)

effects = Table("effects", metadata, *_step_key(), Column("intent", Json(Intent), nullable=False))

blobs = Table(
    "blobs",
    metadata,
    _session_id(),
    Column("name", Text, primary_key=True),
    Column("gzipped", LargeBinary, nullable=False),
)

todos = Table("todos", metadata, *_step_key(), Column("list", Json(tuple[Todo, ...]), nullable=False))

# What is to wake a session while no tool call waits for it.
watches = Table(
    "watches",
    metadata,
    _session_id(),
    Column("subject", Text, primary_key=True),
    Column("turn", Integer, nullable=False),
    Column("task", Json(Task), nullable=False),
    Column("due_at", Double),
)

subscriptions = Table(
    "subscriptions",
    metadata,
    _session_id(),
    Column("message_id", Text, primary_key=True),
    Column("target", Json(Target), nullable=False),
    Column("times_told", Integer, nullable=False),
)

outbox = Table(
    "outbox",
    metadata,
    Column("position", _SERIAL, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("id", "lane", "status")),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    Column("channel", Text),
    # Set while a card has buttons: the id of its approval, or of its question's session.
    Column("subject", Text),
    Column("progress", Json(Progress), nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("error", Json(str)),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("parcel", Json(Parcel)),
    Column("file", LargeBinary),
    UniqueConstraint("id", name="outbox_by_id"),
    Index("outbox_by_status", "status", "due_at"),
    Index("outbox_by_lane", "lane", "status", "position"),
    *(Index(f"outbox_by_{name}", name) for name in ("session_id", "subject")),
)

arrivals = Table(
    "arrivals",
    metadata,
    Column("position", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False),
    Column("received_at", Double, nullable=False),
    # Its conversation, and the message itself, until it has been dealt with.
    Column("waits_in", Text),
    Column("message", Json(Inbound)),
    UniqueConstraint("id", name="arrivals_by_id"),
    Index("arrivals_by_conversation", "waits_in", "position"),
)

chats = Table(
    "chats",
    metadata,
    Column("id", Text, primary_key=True),
    Column("fresh_starts", Integer, nullable=False),
    *(Column(name, Double, nullable=False) for name in ("heard_until", "told_until")),
    Column("language", Text),
)

# Not bound to its session, since a draft has to be closed even if that is deleted.
drafts = Table(
    "drafts",
    metadata,
    Column("message_id", Text, primary_key=True),
    Column("place", Json(Place), nullable=False),
    Column("conversation", Text, nullable=False),
    Column("sent", Text),
    Column("opened_at", Double, nullable=False),
)

leases = Table(
    "leases",
    metadata,
    Column("channel", Text, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("beat", BigInteger, nullable=False),
    Column("trouble", Json(str)),
    Column("renewed_at", Double, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, ForeignKey("users.name"), nullable=False),
    *(Column(name, Text, nullable=False) for name in ("name", "state")),
    Column("definition", Json(Job), nullable=False),
    *(Column(name, Integer, nullable=False) for name in ("failures", "version")),
    Column("state_is_new", Boolean, nullable=False),
    Column("changed_at", Double, nullable=False),
    *(Column(name, Double) for name in ("next_at", "synced_at")),
    *(Column(name, Json(str)) for name in ("note", "last_result")),
    Column("check_digest", Text),
    UniqueConstraint("owner", "name", name="jobs_by_name"),
    Index("jobs_by_state", "state", "next_at"),
    Index("jobs_by_sync", "synced_at"),
)

job_runs = Table(
    "job_runs",
    metadata,
    Column("position", _SERIAL, primary_key=True),
    Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    # The key is the slot's time, or what tells one request from another.
    *(Column(name, Text, nullable=False) for name in ("id", "trigger", "key", "status")),
    *(Column(name, Boolean, nullable=False) for name in ("late", "may_overlap")),
    Column("due_at", Double, nullable=False),
    *(Column(name, Double) for name in ("started_at", "ended_at")),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="SET NULL")),
    *(Column(name, Text) for name in ("check_digest", "delivery", "chat")),
    *(Column(name, Json(str)) for name in ("result", "delivery_error")),
    Column("plan", Json(Plan)),
    UniqueConstraint("id", name="job_runs_by_id"),
    UniqueConstraint("job_id", "trigger", "key", name="job_runs_by_key"),
    Index("job_runs_by_job", "job_id", "position"),
    Index("job_runs_by_status", "status", "job_id"),
    Index("job_runs_by_chat", "chat", "ended_at"),
    Index("job_runs_by_session", "session_id"),
)

# Its one row is also the lock for changing documents.
library = Table("library", metadata, Column("generation", BigInteger, nullable=False))

documents = Table(
    "documents",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("path", "kind", "scope", "author", "state")),
    Column("version", Integer, nullable=False),
    *(Column(name, Boolean, nullable=False) for name in ("is_executable", "is_pinned")),
    Column("changed_at", Double, nullable=False),
    Column("digest", Text),
    UniqueConstraint("path", name="documents_by_path"),
    Index("documents_by_kind", "kind", "scope"),
)


def _document_id() -> Column[str]:
    return Column("document_id", Text, ForeignKey("documents.id"), primary_key=True)


versions = Table(
    "versions",
    metadata,
    _document_id(),
    Column("number", Integer, primary_key=True),
    Column("source", Json(Source), nullable=False),
    Column("change", Text, nullable=False),  # The source's again, for SQL.
    Column("at", Double, nullable=False),
    Column("gzipped", LargeBinary),
    Index("versions_by_change", "change"),
)

copies = Table(
    "copies",
    metadata,
    _document_id(),
    Column("host", Text, primary_key=True),
    *(Column(name, Text) for name in ("digest", "stamp")),
    Column("at", Double, nullable=False),
)

notes = Table(
    "notes",
    metadata,
    _document_id(),
    Column("entry", Text, primary_key=True),
    Column("source", Json(Source), nullable=False),
)

skill_uses = Table(
    "skill_uses",
    metadata,
    _document_id(),
    Column("task_id", Text, primary_key=True),
    Column("version", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("at", Double, nullable=False),
    Index("skill_uses_by_task", "task_id"),
)

proposals = Table(
    "proposals",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("path", "scope", "why", "status")),
    Column("base_version", Integer, nullable=False),
    Column("proposed", Json(Proposed), nullable=False),
    Column("source", Json(Source), nullable=False),
    Column("created_at", Double, nullable=False),
)

lessons = Table(
    "lessons",
    metadata,
    _session_id(),
    Column("turn", Integer, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("trigger", Text),
    Column("is_urgent", Boolean, nullable=False),
    *(Column(name, Double, nullable=False) for name in ("ended_at", "not_before")),
    Index("lessons_by_trigger", "trigger", "ended_at"),
)

passes = Table(
    "passes",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("name", "scope")),
    *(Column(name, Double, nullable=False) for name in ("at", "read_until")),
    Column("outcome", Json(str), nullable=False),
)

provider_calls = Table(
    "provider_calls",
    metadata,
    Column("position", _SERIAL, primary_key=True),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    Column("hook", Text, nullable=False),
    Column("arguments", Json(tuple[str, ...]), nullable=False),
    *(Column(name, Double, nullable=False) for name in ("created_at", "due_at")),
    Index("provider_calls_by_session", "session_id"),
)

# A spell in which a session or one of its subagents (the actor) could change files, as two snapshots
# of the workspace. It is filed under the root session, at the steps that it belongs to there.
checkpoints = Table(
    "checkpoints",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    _session_id(primary_key=False),
    *(Column(name, Integer, nullable=False) for name in ("turn", "first_step", "last_step")),
    *(Column(name, Text, nullable=False) for name in ("actor", "workspace")),
    Column("before", Integer, nullable=False),
    Column("after", Integer),
    Column("undone_at", Double),
    Column("created_at", Double, nullable=False),
    Index("checkpoints_by_session", "session_id", "turn"),
    Index("checkpoints_by_actor", "actor", "after"),
)

approvals = Table(
    "approvals",
    metadata,
    Column("id", Text, primary_key=True),
    _session_id(primary_key=False),
    *(Column(name, Integer, nullable=False) for name in ("turn", "step", "call")),
    *(Column(name, Text, nullable=False) for name in ("task_id", "digest", "status")),
    _user_name(),
    Column("need", Json(Need), nullable=False),
    *(Column(name, Double, nullable=False) for name in ("created_at", "expires_at")),
    *(Index(f"approvals_by_{name}", name) for name in ("session_id", "task_id", "status")),
)

grants = Table(
    "grants",
    metadata,
    Column("id", Text, primary_key=True),
    _user_name(),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    Column("pattern", Json(str), nullable=False),
    Index("grants_by_user", "user_name"),
)

audit = Table(
    "audit",
    metadata,
    Column("number", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("user_name", "action", "target", "outcome")),
    Column("session_id", Text),
)

audit_details = Table(
    "audit_details",
    metadata,
    _session_id(),
    Column("number", BigInteger, primary_key=True),
    Column("detail", Json(str), nullable=False),
)

# One row per paid model call. What was spent stays on the books when its session is deleted.
usage = Table(
    "usage",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="SET NULL")),
    _user_name(),
    *(Column(name, Text, nullable=False) for name in ("task_id", "day", "purpose", "model", "endpoint")),
    *(Column(name, Integer, nullable=False) for name in ("turn", "step")),
    *(
        Column(f"{kind}_tokens", BigInteger, nullable=False)
        for kind in ("prompt", "completion", "cached", "cache_write")
    ),
    Column("cost", Double),
    Column("estimated", Boolean, nullable=False),
    Index("usage_by_turn", "session_id", "turn"),
    Index("usage_by_task", "task_id"),
    Index("usage_by_day", "day", "user_name", "cost", "prompt_tokens", "completion_tokens"),
)
