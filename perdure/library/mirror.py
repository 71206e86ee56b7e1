"""Keeps the documents and this home's files alike. A file that has changed is a person's edit, and wins."""

import asyncio
import fcntl
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from sqlalchemy import Connection

from perdure.home import Home, write_privately
from perdure.library import files, layout
from perdure.schemas.documents import EVERYONE, Kind, Source
from perdure.skills.format import BrokenSkillError, decode
from perdure.store import copies, documents, search
from perdure.store.copies import Copy, Round
from perdure.store.database import Store
from perdure.store.documents import Document

logger = logging.getLogger(__name__)

_USUAL: tuple[Kind, ...] = ("soul", "memory", "user", "skill")
_MANY: tuple[Kind, ...] = ("attachment", "knowledge")
_BATCH_BYTES = 200_000
_BATCH_FILES = 50
_FILES_A_SECOND = 2000


class _Seen(NamedTuple):
    path: str
    stamp: str | None
    data: bytes | None
    is_executable: bool = False


class Mirror:
    def __init__(self, home: Home, store: Store) -> None:
        self.unreadable: dict[str, str] = {}
        """Why, by path."""
        self._home = home
        self._store = store
        self._turn = asyncio.Lock()
        self._has_looked = False
        self._latest_for = ("", 0.0)
        """One look serves all of a scope who asked before it began."""
        self._by_scope = _by_scope({})
        """The stamps of the last shallow scan that was taken in."""
        self._last: dict[bool, tuple[dict[str, str], int]] = {}

    @property
    def pause_between_looks(self) -> float:
        """For those who poll. With thousands of people's files, a look is too dear for every two seconds."""
        return 2 + max((len(found) for found, _ in self._last.values()), default=0) / _FILES_A_SECOND

    async def sync(self, *, is_deep: bool) -> int:
        """The generation that the files then agree with."""
        if is_deep:
            return await self._sync(is_deep)
        async with self._turn:  # A deep one can take long, and holds up nobody until it has found something.
            return await self._sync(is_deep)

    async def sync_for(self, scope: str) -> int:
        """Enough to see every edit that concerns one scope. Writing files out is left to the next `sync`."""
        asked = time.monotonic()
        async with self._turn:
            if self._latest_for[0] != scope or self._latest_for[1] <= asked:
                began = time.monotonic()
                found = await asyncio.to_thread(files.scan_for, self._home.path, scope)
                if not self._has_looked or found != self._by_scope[EVERYONE] | self._by_scope[scope]:
                    await self._sync(is_deep=False)
                self._has_looked, self._latest_for = True, (scope, began)
        return await self._store.glance(documents.generation)

    async def _sync(self, is_deep: bool) -> int:
        state = await self._state(is_deep)
        if state != self._last.get(is_deep, ({}, 0)):
            async with self._as_the_only_process():
                state = await self._state(is_deep)
                knowledge = await self._reconcile(state[0], is_deep)
            await self._take_in(knowledge, state[0])  # It may take long, and is never written back.
            self._last[is_deep] = state  # As it was before, so that nothing that came meanwhile is missed.
            if not is_deep:
                self._by_scope = _by_scope(state[0])
            return await self._store.read(documents.generation)
        return state[1]

    async def _state(self, is_deep: bool) -> tuple[dict[str, str], int]:
        found = await asyncio.to_thread(files.scan, self._home.path, is_deep=is_deep)
        return found, await self._store.read(documents.generation)

    @asynccontextmanager
    async def _as_the_only_process(self) -> AsyncIterator[None]:
        with self._home.mirror_lock.open("ab") as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await asyncio.sleep(0.01)
            yield

    async def _reconcile(self, found: dict[str, str], is_deep: bool) -> list[str]:
        """Leaves the knowledge that has changed, and returns its paths."""
        home, kinds = self._home, _USUAL + _MANY * is_deep
        if await self._store.read(copies.latest_round, home.host) > self._marked_round():
            await self._store.write(copies.forget, home.host)  # Nobody has removed or changed the files.
        known = await self._store.read(copies.of_kinds, home.host, kinds)
        self.unreadable = {path: why for path, why in self.unreadable.items() if path in found or not is_deep}
        changed = [path for path, stamp in found.items() if path not in known or known[path].stamp != stamp]
        # What has become unreachable is not gone.
        gone = [
            p
            for p, each in known.items()
            if each.digest and p not in found and not files.stamp_of(home.path / p)
        ]
        if gone:
            await self._store.write(_record, self._new_round(), [_Seen(path, None, None) for path in gone])
        await self._take_in([path for path in changed if not path.startswith("knowledge/")], found)
        for document, stamp, data in await self._store.read(_unwritten, home.host):
            if files.stamp_of(home.path / document.path) == stamp:  # Or the next round sees the edit.
                await self._write_out(document, data)
        return [path for path in changed if path.startswith("knowledge/")]

    def _marked_round(self) -> float:
        """If the store knows of a later one, this home is a new one or has been restored from a backup."""
        with suppress(OSError, ValueError):
            store_id, at = self._home.mirror_mark.read_text().split()
            return float(at) if store_id == self._store.id else 0
        return 0

    def _new_round(self) -> Round:
        """Before anything is recorded."""
        at = max(time.time(), self._marked_round())
        with suppress(OSError):  # The files are then only trusted less.
            write_privately(self._home.mirror_mark, f"{self._store.id} {at!r}")
        return Round(self._home.host, at)

    async def _take_in(self, paths: list[str], stamps: dict[str, str]) -> None:
        while paths:
            if batch := await asyncio.to_thread(self._read_some, paths, stamps):
                await self._store.write(_record, self._new_round(), batch)

    def _read_some(self, paths: list[str], stamps: dict[str, str]) -> list[_Seen]:
        """Takes them off the list."""
        batch, size = list[_Seen](), 0
        while paths and size < _BATCH_BYTES and len(batch) < _BATCH_FILES:
            read = files.read(self._home.path, path := paths.pop())
            if isinstance(read, str):
                self.unreadable[path] = read
            else:
                self.unreadable.pop(path, None)
                batch.append(_Seen(path, stamps[path], *read))
                size += len(read[0])
        return batch

    async def _write_out(self, document: Document, data: bytes | None) -> None:
        home = self._home.path
        try:
            await asyncio.to_thread(
                files.write, home, document.path, data, is_executable=document.is_executable
            )
        except OSError as error:
            logger.warning("%s cannot be written: %s", document.path, error.strerror)
            return
        # It is read back, so that an edit at this very moment is seen.
        await self._store.write(copies.record, self._new_round(), document, Copy(document.digest))
        if stamp := files.stamp_of(home / document.path):
            await self._take_in([document.path], {document.path: stamp})


def _by_scope(stamps: dict[str, str]) -> defaultdict[str, dict[str, str]]:
    grouped = defaultdict[str, dict[str, str]](dict)
    for path, stamp in stamps.items():
        if about := layout.classify(path):
            grouped[about[1]][path] = stamp
    return grouped


def _record(db: Connection, by: Round, batch: list[_Seen]) -> None:
    documents.lock(db)
    source = Source(author="person", by="file", change=secrets.token_hex(4))
    for path, stamp, data, is_executable in batch:
        document, about = documents.find(db, path), layout.classify(path)
        if about and (document is None or _is_an_edit(db, by.host, document, data)):
            document = documents.write(db, path, *about, data, source, is_executable=is_executable)
            if document.kind == "knowledge":
                _index(db, document, data)
                if data is None:  # Another home that has the file will then take it in again.
                    copies.forget_everywhere(db, document)
        if document:
            copies.record(db, by, document, Copy(documents.digest_of(data), stamp))


def _is_an_edit(db: Connection, host: str, document: Document, data: bytes | None) -> bool:
    if (digest := documents.digest_of(data)) == document.digest:
        return False
    if known := copies.of(db, host, document):
        return digest != known.digest
    # A file that this home has no record of may only be out of date.
    return all(data != documents.content(db, document, number) for number in range(1, document.version))


def _index(db: Connection, document: Document, data: bytes | None) -> None:
    try:
        search.index_document(db, document.id, document.scope, decode(data or b""))
    except BrokenSkillError:  # The parts that are UTF-8 can still be found.
        search.index_document(
            db, document.id, document.scope, (data or b"").decode(errors="replace").replace("\0", "")
        )


def _unwritten(db: Connection, host: str) -> list[tuple[Document, str | None, bytes | None]]:
    """Each with its file's last stamp, and its content."""
    outdated = copies.outdated(db, host)
    return [
        (each, (copies.of(db, host, each) or Copy()).stamp, documents.content(db, each)) for each in outdated
    ]
