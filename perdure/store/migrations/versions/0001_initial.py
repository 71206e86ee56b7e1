"""The whole schema."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _in_session(table: str, key: list[str], *columns: Any) -> None:
    op.create_table(
        table,
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="CASCADE"), nullable=False),
        *columns,
        sa.PrimaryKeyConstraint(*key),
    )


def _user_name() -> sa.Column[str]:
    return sa.Column("user_name", sa.Text, sa.ForeignKey("users.name"), nullable=False)


def _of_a_document(table: str, key: list[str], *columns: Any) -> None:
    parent = sa.Column("document_id", sa.Text, sa.ForeignKey("documents.id"), nullable=False)
    op.create_table(table, parent, *columns, sa.PrimaryKeyConstraint("document_id", *key))


def _create_hosts() -> None:
    op.create_table(
        "hosts",
        sa.Column("name", sa.Text, primary_key=True),
        *_required(sa.Text, "workspaces", "machine"),
        sa.Column("seen_at", sa.Double),
    )
    op.create_table(
        "chores",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(sa.Text, "host", "kind"),
        *_required(sa.LargeBinary, "request"),
        sa.Column("answer", sa.LargeBinary),
        *_required(sa.Double, "asked_at"),
    )


def _create_library() -> None:
    op.bulk_insert(op.create_table("library", *_required(sa.BigInteger, "generation")), [{"generation": 0}])
    op.create_table(
        "documents",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(sa.Text, "path", "kind", "scope", "author", "state"),
        *_required(sa.Integer, "version"),
        *_required(sa.Boolean, "is_executable", "is_pinned"),
        *_required(sa.Double, "changed_at"),
        sa.Column("digest", sa.Text),
        sa.UniqueConstraint("path", name="documents_by_path"),
    )
    op.create_index("documents_by_kind", "documents", ["kind", "scope"])
    _of_a_document(
        "versions",
        ["number"],
        *_required(sa.Integer, "number"),
        *_required(sa.Text, "source", "change"),
        *_required(sa.Double, "at"),
        sa.Column("gzipped", sa.LargeBinary),
    )
    op.create_index("versions_by_change", "versions", ["change"])
    held = (sa.Column(name, sa.Text) for name in ("digest", "stamp"))
    _of_a_document("copies", ["host"], *_required(sa.Text, "host"), *held, *_required(sa.Double, "at"))
    _of_a_document("notes", ["entry"], *_required(sa.Text, "entry", "source"))
    _of_a_document(
        "skill_uses",
        ["task_id"],
        *_required(sa.Text, "task_id", "outcome"),
        *_required(sa.Integer, "version"),
        *_required(sa.Double, "at"),
    )
    op.create_index("skill_uses_by_task", "skill_uses", ["task_id"])
    op.create_table(
        "proposals",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(sa.Text, "path", "scope", "why", "status", "proposed", "source"),
        *_required(sa.Integer, "base_version"),
        *_required(sa.Double, "created_at"),
    )


def _create_learning() -> None:
    _in_session(
        "lessons",
        ["session_id", "turn"],
        *_required(sa.Integer, "turn"),
        *_required(sa.Text, "scope"),
        sa.Column("trigger", sa.Text),
        *_required(sa.Boolean, "is_urgent"),
        *_required(sa.Double, "ended_at", "not_before"),
    )
    op.create_index("lessons_by_trigger", "lessons", ["trigger", "ended_at"])
    op.create_table(
        "passes",
        *_required(sa.Text, "name", "scope", "outcome"),
        *_required(sa.Double, "at", "read_until"),
        sa.PrimaryKeyConstraint("name", "scope"),
    )
    op.create_table(
        "provider_calls",
        sa.Column("position", _SERIAL, primary_key=True),
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="CASCADE")),
        *_required(sa.Text, "hook", "arguments"),
        *_required(sa.Double, "created_at", "due_at"),
    )
    op.create_index("provider_calls_by_session", "provider_calls", ["session_id"])


def _create_users() -> None:
    users = op.create_table(
        "users",
        sa.Column("name", sa.Text, primary_key=True),
        *_required(sa.Text, "role"),
        *_required(sa.Boolean, "disabled"),
        *(sa.Column(name, sa.Text) for name in ("key_hash", "link_code_hash", "host")),
        sa.Column("link_code_expires_at", sa.Double),
    )
    op.create_index("users_by_key", "users", ["key_hash"])
    op.bulk_insert(users, [{"name": "owner", "role": "admin", "disabled": False}])
    op.create_table(
        "accounts",
        *_required(sa.Text, "channel", "account"),
        _user_name(),
        *_required(sa.Boolean, "is_paired"),
        sa.Column("direct_chat", sa.Text),
        sa.PrimaryKeyConstraint("channel", "account"),
    )
    op.create_table(
        "credentials",
        _user_name(),
        *_required(sa.Text, "name", "value"),
        sa.PrimaryKeyConstraint("user_name", "name"),
    )
    op.create_table("workspaces", sa.Column("path", sa.Text, primary_key=True))


def _create_search() -> None:
    for name in ("unindexed_turn", "unindexed_step"):
        op.add_column("sessions", sa.Column(name, sa.Integer, nullable=False, server_default="0"))
    due = sa.text("unindexed_turn <= turns AND root_id = id")
    op.create_index(
        "sessions_to_index", "sessions", ["owner", "started_at"], sqlite_where=due, postgresql_where=due
    )
    op.create_table(
        "search_corpora",
        sa.Column("id", _SERIAL, primary_key=True),
        *_required(sa.Text, "name"),
        *_required(sa.BigInteger, "next_number", "chunks", "length"),
        sa.UniqueConstraint("name", name="search_corpora_by_name"),
    )
    op.create_table(
        "search_chunks",
        *_required(sa.BigInteger, "corpus", "number"),
        *_required(sa.Text, "source", "terms", "pieces"),
        sa.PrimaryKeyConstraint("corpus", "number"),
    )
    op.create_index("search_chunks_by_source", "search_chunks", ["source", "corpus", "number"])
    op.create_table(
        "search_postings",
        *_required(sa.BigInteger, "corpus", "shelf", "term", "block", "present", "repeated"),
        sa.PrimaryKeyConstraint("corpus", "shelf", "term", "block"),
        sqlite_with_rowid=False,
    )


def _create_approvals_and_audit() -> None:
    _in_session(
        "approvals",
        ["id"],
        *_required(sa.Text, "id", "task_id", "digest", "status", "need"),
        _user_name(),
        *_required(sa.Integer, "turn", "step", "call"),
        *_required(sa.Double, "created_at", "expires_at"),
    )
    for name in ("session_id", "task_id", "status"):
        op.create_index(f"approvals_by_{name}", "approvals", [name])
    op.create_table(
        "grants",
        sa.Column("id", sa.Text, primary_key=True),
        _user_name(),
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="CASCADE")),
        *_required(sa.Text, "pattern"),
    )
    op.create_index("grants_by_user", "grants", ["user_name"])
    op.create_table(
        "audit",
        sa.Column("number", _SERIAL, primary_key=True),
        *_required(sa.Double, "at"),
        *_required(sa.Text, "user_name", "action", "target", "outcome"),
        sa.Column("session_id", sa.Text),
    )
    _in_session(
        "audit_details",
        ["session_id", "number"],
        *_required(sa.BigInteger, "number"),
        *_required(sa.Text, "detail"),
    )
    refusal = "'The audit log is append-only'"
    if op.get_bind().dialect.name == "sqlite":
        for verb in ("UPDATE", "DELETE"):
            body = f"BEGIN SELECT RAISE(ABORT, {refusal}); END"
            op.execute(f"CREATE TRIGGER no_{verb} BEFORE {verb} ON audit {body}")
    else:
        op.execute(
            f"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE {refusal}; END $$"
        )
        verbs = "UPDATE OR DELETE OR TRUNCATE"
        op.execute(f"CREATE TRIGGER append_only BEFORE {verbs} ON audit EXECUTE FUNCTION refuse()")


def _create_outbox_and_chat() -> None:
    op.create_table(
        "outbox",
        sa.Column("position", _SERIAL, primary_key=True),
        *_required(sa.Text, "id", "lane", "status", "progress"),
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="CASCADE")),
        *_required(sa.Integer, "attempts"),
        *_required(sa.Double, "created_at", "due_at"),
        *(sa.Column(name, sa.Text) for name in ("channel", "subject", "error", "parcel")),
        sa.Column("file", sa.LargeBinary),
        sa.UniqueConstraint("id", name="outbox_by_id"),
    )
    op.create_index("outbox_by_status", "outbox", ["status", "due_at"])
    op.create_index("outbox_by_lane", "outbox", ["lane", "status", "position"])
    for name in ("session_id", "subject"):
        op.create_index(f"outbox_by_{name}", "outbox", [name])
    op.create_table(
        "arrivals",
        sa.Column("position", _SERIAL, primary_key=True),
        *_required(sa.Text, "id"),
        *_required(sa.Double, "received_at"),
        *(sa.Column(name, sa.Text) for name in ("waits_in", "message")),
        sa.UniqueConstraint("id", name="arrivals_by_id"),
    )
    op.create_index("arrivals_by_conversation", "arrivals", ["waits_in", "position"])
    op.create_table(
        "chats",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(sa.Integer, "fresh_starts"),
        *_required(sa.Double, "heard_until", "told_until"),
        sa.Column("language", sa.Text),
    )
    op.create_table(
        "drafts",
        sa.Column("message_id", sa.Text, primary_key=True),
        *_required(sa.Text, "place", "conversation"),
        sa.Column("sent", sa.Text),
        *_required(sa.Double, "opened_at"),
    )
    op.create_table(
        "pairings",
        sa.Column("code", sa.Text, primary_key=True),
        *_required(sa.Text, "channel", "account", "name", "place"),
        *_required(sa.Double, "asked_at"),
    )
    op.create_table(
        "leases",
        sa.Column("channel", sa.Text, primary_key=True),
        *_required(sa.Text, "holder"),
        *_required(sa.BigInteger, "beat"),
        sa.Column("trouble", sa.Text),
        *_required(sa.Double, "renewed_at"),
    )


def _create_jobs() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        *_required(sa.Text, "name", "state", "definition"),
        *_required(sa.Integer, "failures", "version"),
        *_required(sa.Boolean, "state_is_new"),
        *_required(sa.Double, "changed_at"),
        *(sa.Column(name, sa.Double) for name in ("next_at", "synced_at")),
        *(sa.Column(name, sa.Text) for name in ("note", "last_result", "check_digest")),
        sa.UniqueConstraint("owner", "name", name="jobs_by_name"),
    )
    op.create_index("jobs_by_state", "jobs", ["state", "next_at"])
    op.create_index("jobs_by_sync", "jobs", ["synced_at"])
    op.create_table(
        "job_runs",
        sa.Column("position", _SERIAL, primary_key=True),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="SET NULL")),
        *_required(sa.Text, "id", "trigger", "key", "status"),
        *_required(sa.Boolean, "late", "may_overlap"),
        *_required(sa.Double, "due_at"),
        *(sa.Column(name, sa.Double) for name in ("started_at", "ended_at")),
        *(
            sa.Column(name, sa.Text)
            for name in ("check_digest", "delivery", "chat", "delivery_error", "result", "plan")
        ),
        sa.UniqueConstraint("id", name="job_runs_by_id"),
        sa.UniqueConstraint("job_id", "trigger", "key", name="job_runs_by_key"),
    )
    op.create_index("job_runs_by_job", "job_runs", ["job_id", "position"])
    op.create_index("job_runs_by_status", "job_runs", ["status", "job_id"])
    op.create_index("job_runs_by_chat", "job_runs", ["chat", "ended_at"])
    op.create_index("job_runs_by_session", "job_runs", ["session_id"])


def upgrade() -> None:
    installation = op.create_table("installation", sa.Column("id", sa.Text, primary_key=True))
    op.bulk_insert(installation, [{"id": secrets.token_hex(4)}])

    _create_users()

    op.create_table(
        "sessions",
        sa.Column("id", sa.Text, primary_key=True),
        *(
            sa.Column(name, sa.Text, sa.ForeignKey("users.name"), nullable=False)
            for name in ("owner", "requester")
        ),
        *_required(sa.Text, "name", "profile", "channel", "workspace", "prompt", "context"),
        *_required(sa.Text, "policy", "root_id", "party", "host"),
        *(
            sa.Column(name, sa.Text)
            for name in ("model", "run_id", "parent_id", "assignment", "duty", "call")
        ),
        *_required(sa.Integer, "turns", "context_version"),
        *_required(sa.Double, "started_at", "updated_at"),
        sa.UniqueConstraint("owner", "name", name="sessions_by_name"),
    )
    op.create_index("sessions_by_recency", "sessions", ["owner", "updated_at"])
    op.create_index("sessions_by_root", "sessions", ["root_id"])
    op.create_index("sessions_by_parent", "sessions", ["parent_id", "duty"])

    _in_session(
        "inbox",
        ["position"],
        *_required(_SERIAL, "position"),
        *_required(sa.Text, "id", "fingerprint", "kind", "task", "party"),
        sa.Column("sender", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        sa.Column("subject", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        *_required(sa.Boolean, "stop_requested"),
        *_required(sa.Double, "received_at"),
        sa.Column("turn", sa.Integer),
        sa.Column("message", sa.Text),
        sa.UniqueConstraint("id", name="inbox_by_id"),
        sa.UniqueConstraint("sender", "idempotency_key", name="inbox_by_idempotency_key"),
    )
    op.create_index("inbox_by_session", "inbox", ["session_id", "turn"])
    op.create_index("inbox_by_turn", "inbox", ["turn", "kind"])

    _in_session(
        "turns",
        ["session_id", "number"],
        *_required(sa.Integer, "number", "step", "replies", "checks"),
        *_required(sa.Text, "message_id", "status", "task"),
        *_required(sa.Boolean, "stop_requested"),
        *(sa.Column(name, sa.Text) for name in ("waiting", "parked")),
        *(sa.Column(name, sa.Double) for name in ("deadline", "due_at")),
        *_required(sa.Double, "started_at", "updated_at"),
        sa.Column("outcome", sa.Text),
    )
    op.create_index("turns_by_status", "turns", ["status", "session_id"])

    step = ["turn", "step", "call"]
    _in_session(
        "messages",
        ["session_id", *step],
        *_required(sa.Integer, *step),
        *_required(sa.Double, "created_at"),
        *_required(sa.Text, "body"),
    )
    _in_session(
        "effects", ["session_id", *step], *_required(sa.Integer, *step), *_required(sa.Text, "intent")
    )
    _in_session(
        "blobs", ["session_id", "name"], *_required(sa.Text, "name"), *_required(sa.LargeBinary, "gzipped")
    )

    _in_session("todos", ["session_id", *step], *_required(sa.Integer, *step), *_required(sa.Text, "list"))
    _in_session(
        "watches",
        ["session_id", "subject"],
        *_required(sa.Text, "subject", "task"),
        *_required(sa.Integer, "turn"),
        sa.Column("due_at", sa.Double),
    )
    _in_session(
        "subscriptions",
        ["session_id", "message_id"],
        *_required(sa.Text, "message_id", "target"),
        *_required(sa.Integer, "times_told"),
    )
    _in_session(
        "checkpoints",
        ["id"],
        *_required(_SERIAL, "id"),
        *_required(sa.Integer, "turn", "first_step", "last_step", "before"),
        *_required(sa.Text, "actor", "workspace"),
        sa.Column("after", sa.Integer),
        sa.Column("undone_at", sa.Double),
        *_required(sa.Double, "created_at"),
    )
    op.create_index("checkpoints_by_session", "checkpoints", ["session_id", "turn"])
    op.create_index("checkpoints_by_actor", "checkpoints", ["actor", "after"])

    op.create_table(
        "usage",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="SET NULL")),
        _user_name(),
        *_required(sa.Text, "task_id", "day", "purpose", "model", "endpoint"),
        *_required(sa.Integer, "turn", "step"),
        *_required(
            sa.BigInteger, "prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens"
        ),
        sa.Column("cost", sa.Double),
        *_required(sa.Boolean, "estimated"),
    )
    op.create_index("usage_by_turn", "usage", ["session_id", "turn"])
    op.create_index("usage_by_task", "usage", ["task_id"])
    op.create_index(
        "usage_by_day", "usage", ["day", "user_name", "cost", "prompt_tokens", "completion_tokens"]
    )
    _create_search()
    _create_approvals_and_audit()
    _create_hosts()
    _create_library()
    _create_learning()
    _create_outbox_and_chat()
    _create_jobs()
