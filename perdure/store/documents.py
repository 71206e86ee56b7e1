"""Versioned documents, each under its path in the home. No version is deleted, except of knowledge."""

import gzip
import hashlib
import secrets
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from perdure.schemas.documents import Author, Kind, Source, State
from perdure.store.tables import documents, library, versions

_c, _v = documents.c, versions.c


class Document(NamedTuple):
    id: str
    path: str
    kind: Kind
    scope: str
    version: int
    digest: str | None
    """None once it has been removed."""
    is_executable: bool
    author: Author
    """`person` for good, once one has written to it."""
    is_pinned: bool
    state: State
    changed_at: float


class Version(NamedTuple):
    path: str
    number: int
    source: Source
    at: float


_ALL = select(*(_c[name] for name in Document._fields))
_GENERATION = select(library.c.generation)


def digest_of(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()[:32]


def generation(db: Connection) -> int:
    """It goes up with every change."""
    return int(db.execute(_GENERATION).scalar_one())


def lock(db: Connection) -> None:
    """Comes before reading what is to be changed."""
    db.execute(update(library).values(generation=library.c.generation + 1))


def where(db: Connection, *which: ColumnElement[bool]) -> list[Document]:
    return [Document(*row) for row in db.execute(_ALL.where(*which).order_by(_c.path))]


def find(db: Connection, path: str) -> Document | None:
    return next(iter(where(db, _c.path == path)), None)


def of_kinds(
    db: Connection, kinds: Collection[Kind], scopes: Collection[str] | None = None
) -> list[Document]:
    return where(db, _c.kind.in_(kinds), *([] if scopes is None else [_c.scope.in_(scopes)]))


def with_ids(db: Connection, ids: Collection[str]) -> list[Document]:
    return where(db, _c.id.in_(ids))


def under(db: Connection, folder: str) -> list[Document]:
    return where(db, _c.path.startswith(f"{folder}/", autoescape=True))


def content(db: Connection, document: Document | None, number: int | None = None) -> bytes | None:
    if document is None:
        return None
    which = _v.document_id == document.id, _v.number == (document.version if number is None else number)
    gzipped = db.scalar(select(_v.gzipped).where(*which))
    return gzipped and gzip.decompress(gzipped)


def write(
    db: Connection, path: str, kind: Kind, scope: str, data: bytes | None, source: Source, **columns: Any
) -> Document:
    """A new version. None removes it. The caller holds the lock."""
    before, now = find(db, path), time.time()
    number = before.version + 1 if before else 1
    row = {"version": number, "digest": digest_of(data), "changed_at": now, "state": "active"}
    # What a person has removed is a new document to whoever writes it next.
    if source.author == "person" or not (before and before.digest):
        row["author"] = source.author
    if before:
        document_id = before.id
        db.execute(update(documents).where(_c.id == document_id).values(row | columns))
    else:
        document_id = secrets.token_hex(8)
        new = {"id": document_id, "path": path, "kind": kind, "scope": scope}
        db.execute(insert(documents), new | {"is_pinned": False, "is_executable": False} | row | columns)
    if kind == "knowledge":  # Only people write it, and it may be large. The search index has its text.
        db.execute(delete(versions).where(_v.document_id == document_id))
    gzipped = None if data is None or kind == "knowledge" else gzip.compress(data, 3)
    version = {"document_id": document_id, "number": number, "gzipped": gzipped, "at": now}
    db.execute(insert(versions), version | {"source": source, "change": source.change})
    return with_ids(db, [document_id])[0]


def mark(db: Connection, /, document: Document, **columns: object) -> None:
    db.execute(update(documents).where(_c.id == document.id).values(columns))


def has_change(db: Connection, change: str) -> bool:
    return db.scalar(select(_v.number).where(_v.change == change).limit(1)) is not None


def history(
    db: Connection, among: Collection[Document], limit: int, change: str | None = None
) -> list[Version]:
    """The latest first."""
    query = (
        select(_c.path, _v.number, _v.source, _v.at).join(versions).where(_c.id.in_([d.id for d in among]))
    )
    query = query.where(_v.change == change) if change else query
    return [Version(*row) for row in db.execute(query.order_by(_v.at.desc(), _v.number.desc()).limit(limit))]
