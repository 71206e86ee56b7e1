"""Sessions, the inbox, turns, the transcript, the effect ledger and usage."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _in_session(table: str, key: list[str], *columns: Any) -> None:
    op.create_table(
        table,
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="CASCADE"), nullable=False),
        *columns,
        sa.PrimaryKeyConstraint(*key),
    )


def upgrade() -> None:
    installation = op.create_table("installation", sa.Column("id", sa.Text, primary_key=True))
    op.bulk_insert(installation, [{"id": secrets.token_hex(4)}])

    users = op.create_table("users", sa.Column("name", sa.Text, primary_key=True))
    op.bulk_insert(users, [{"name": "owner"}])

    op.create_table(
        "sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        *_required(sa.Text, "name", "profile", "channel", "workspace", "prompt", "context"),
        sa.Column("model", sa.Text),
        *_required(sa.Integer, "turns", "context_version"),
        *_required(sa.Double, "started_at", "updated_at"),
        sa.UniqueConstraint("owner", "name", name="sessions_by_name"),
    )
    op.create_index("sessions_by_recency", "sessions", ["owner", "updated_at"])

    _in_session(
        "inbox",
        ["position"],
        *_required(sa.BigInteger().with_variant(sa.Integer, "sqlite"), "position"),
        *_required(sa.Text, "id", "fingerprint"),
        sa.Column("sender", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        sa.Column("origin", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        *_required(sa.Boolean, "stop_requested"),
        *_required(sa.Double, "received_at"),
        sa.Column("turn", sa.Integer),
        sa.Column("message", sa.Text),
        sa.UniqueConstraint("id", name="inbox_by_id"),
        sa.UniqueConstraint("sender", "idempotency_key", name="inbox_by_idempotency_key"),
    )
    op.create_index("inbox_by_session", "inbox", ["session_id", "turn"])
    op.create_index("inbox_by_turn", "inbox", ["turn"])

    _in_session(
        "turns",
        ["session_id", "number"],
        *_required(sa.Integer, "number", "step"),
        *_required(sa.Text, "message_id", "status", "run_id"),
        *_required(sa.Boolean, "stop_requested"),
        sa.Column("origin", sa.Text),
        sa.Column("waiting", sa.Text),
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

    op.create_table(
        "usage",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("session_id", sa.Text, sa.ForeignKey("sessions.id", ondelete="SET NULL")),
        sa.Column("user_name", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        *_required(sa.Text, "day", "purpose", "model", "endpoint"),
        *_required(sa.Integer, "turn", "step"),
        *_required(
            sa.BigInteger, "prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens"
        ),
        sa.Column("cost", sa.Double),
        *_required(sa.Boolean, "estimated"),
    )
    op.create_index("usage_by_turn", "usage", ["session_id", "turn"])
    op.create_index(
        "usage_by_day", "usage", ["day", "user_name", "cost", "prompt_tokens", "completion_tokens"]
    )
