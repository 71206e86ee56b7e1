"""A transaction's request that a workflow be told of it, which is sent once it has committed.

A summons may be lost. Its cause is in the store, where the reconciler finds it.
"""

from typing import NamedTuple

from sqlalchemy import Connection

from perdure.schemas.records import SessionRef


class Wake(NamedTuple):
    session: SessionRef


class Interrupt(NamedTuple):
    session: SessionRef
    turn: int


class EnsureRunning(NamedTuple):
    """Adds nothing to the history of a workflow that is running."""

    session: SessionRef


class Begin(NamedTuple):
    """A new session has no workflow to signal, and a plain start can skip the task queue."""

    session: SessionRef


class Deliver(NamedTuple):
    lane: str
    channel: str | None
    """None for a webhook."""
    is_news: bool = True
    """If not, it adds nothing to the history of a workflow that is running."""


Summons = Wake | Interrupt | EnsureRunning | Begin | Deliver


def collect(db: Connection) -> list[Summons]:
    """The list that this transaction's summonses will go to."""
    issued: list[Summons] = []
    db.info["summons"] = issued
    return issued


def issue(db: Connection, summons: Summons) -> None:
    db.info["summons"].append(summons)
