"""What each home's file of a document was, when that home last read or wrote it."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from perdure.schemas.documents import Kind
from perdure.store import documents
from perdure.store.documents import Document
from perdure.store.tables import copies
from perdure.store.tables import documents as document_table

_c, _d = copies.c, document_table.c


class Copy(NamedTuple):
    digest: str | None = None
    """None if there was no file."""
    stamp: str | None = None
    """Its size and times."""


class Round(NamedTuple):
    """A moment at which a home recorded something. The home keeps its latest, too."""

    host: str
    at: float


def latest_round(db: Connection, host: str) -> float:
    written_back = _c.host == host, _d.kind != "knowledge"
    return db.scalar(select(func.max(_c.at)).join(document_table).where(*written_back)) or 0


def of_kinds(db: Connection, host: str, kinds: Collection[Kind]) -> dict[str, Copy]:
    """By path."""
    query = select(_d.path, _c.digest, _c.stamp).join(copies).where(_c.host == host, _d.kind.in_(kinds))
    return {path: Copy(*copy) for path, *copy in db.execute(query)}


def of(db: Connection, host: str, document: Document) -> Copy | None:
    query = select(_c.digest, _c.stamp).where(_c.host == host, _c.document_id == document.id)
    row = db.execute(query).first()
    return Copy(*row) if row else None


def record(db: Connection, by: Round, document: Document, copy: Copy) -> None:
    db.execute(delete(copies).where(_c.host == by.host, _c.document_id == document.id))
    db.execute(insert(copies), {"document_id": document.id, **by._asdict(), **copy._asdict()})


def forget_everywhere(db: Connection, document: Document) -> None:
    db.execute(delete(copies).where(_c.document_id == document.id))


def outdated(db: Connection, host: str) -> list[Document]:
    """Knowledge is never written back."""
    held = select(_c.digest).where(_c.host == host, _c.document_id == _d.id).scalar_subquery()
    return documents.where(db, _d.digest.is_distinct_from(held), _d.kind != "knowledge")


def forget(db: Connection, host: str) -> None:
    """All but knowledge, which is gone if its files are."""
    written_back = select(_d.id).where(_d.kind != "knowledge")
    db.execute(delete(copies).where(_c.host == host, _c.document_id.in_(written_back)))
