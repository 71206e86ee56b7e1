"""Transactions. Only this module, `engines` and `postings` tell SQLite from Postgres."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from queue import PriorityQueue
from threading import Thread, get_ident
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from sqlalchemy import URL, Connection, exc, select

from perdure.errors import UnavailableError
from perdure.store import migrations, summons
from perdure.store.engines import POSTGRES_CONNECTIONS, parse_url, postgres_engine, sqlite_engine
from perdure.store.tables import installation
from perdure.telemetry import metrics

if TYPE_CHECKING:
    import psycopg

P = ParamSpec("P")
T = TypeVar("T")

_PAUSE_SECONDS, _CALM_TRANSACTIONS, _MOST_PAUSES = 0.1, 2, 10
_SECONDS = {False: metrics.STORE_SECONDS.labels("read"), True: metrics.STORE_SECONDS.labels("write")}
MIGRATION_LOCK = 0x70657264


class ConflictError(Exception):
    """Another transaction wrote the same key first."""


class _Job(NamedTuple):
    work: Callable[[Connection], Any]
    write: bool
    outcome: asyncio.Future[Any]


def _fail(outcome: asyncio.Future[Any], error: BaseException) -> None:
    if not outcome.cancelled():
        outcome.set_exception(error)


class Store:
    id: str
    """Random, and fixed for the life of the data."""

    def __init__(self, url: URL) -> None:
        self._sqlite = url.get_backend_name() == "sqlite"
        self._engine = sqlite_engine(url) if self._sqlite else postgres_engine(url)
        # SQLite has one writer; a queue of our own is fairer and faster than its busy-waiting.
        self._waiting: PriorityQueue[tuple[int, int, _Job | None]] = PriorityQueue()
        self._tickets = count()
        self._latest_ticket = 0
        self._long_read = asyncio.Lock()
        self._kept: dict[int, Connection] = {}
        self._threads = [
            Thread(target=self._work_through_jobs, name="store", daemon=True)
            for _ in range(1 if self._sqlite else POSTGRES_CONNECTIONS)
        ]
        for thread in self._threads:
            thread.start()
        self.on_summons: Callable[[summons.Summons], None] = lambda _: None

    @classmethod
    async def open(cls, database_url: str | None, default_file: Path) -> Self:
        """Connect, and bring the schema up to date."""
        store = cls(parse_url(database_url, default_file))
        store.id = await store.write(store._migrate)
        return store

    @property
    def is_shared(self) -> bool:
        """Whether other machines can reach it."""
        return not self._sqlite

    async def connect_directly(self) -> "psycopg.AsyncConnection[tuple[object, ...]]":
        """To Postgres, outside the pool and any transaction."""
        import psycopg

        options = self._engine.dialect.create_connect_args(self._engine.url)[1]
        options.pop("context", None)
        return await psycopg.AsyncConnection.connect(autocommit=True, **options)

    async def read(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs) -> T:
        return await self._run(lambda db: query(db, *args, **kw), write=False)

    async def glance(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """A read of a few rows by key, on the path of every step.

        SQLite's readers wait for no writer, so it runs here: the trip to a thread would take longer.
        """
        if not self._sqlite:
            return await self.read(query, *args, **kw)
        return self._transact(lambda db: query(db, *args, **kw), False)[0]

    async def read_at_length(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """One that may take seconds, and must hold up no turn."""

        def apart() -> T:
            with _translated(), self._engine.connect() as db:
                return query(db, *args, **kw)

        async def in_turn() -> T:
            async with self._long_read:
                return await asyncio.to_thread(apart)

        return await asyncio.shield(in_turn())  # Its thread reads on, so it must keep its turn.

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Run `change` in one transaction, which is on disk when this returns."""
        return await self._run(lambda db: change(db, *args, **kw), write=True)

    async def write_at_once(self, change: Callable[[Connection], T]) -> T:
        """Ahead of the transactions that are waiting, for one that a platform is timing."""
        return await self._run(change, write=True, is_urgent=True)

    async def until_calm(self) -> None:
        """For background work between its batches. It gives way to a rush, though not for ever."""
        for _ in range(_MOST_PAUSES):
            before = self._latest_ticket
            await asyncio.sleep(_PAUSE_SECONDS)
            if self._latest_ticket - before <= _CALM_TRANSACTIONS:
                return

    async def flush_deleted(self) -> None:
        """SQLite's log keeps copies of deleted pages until it is truncated."""
        if self._sqlite:
            async with self._long_read:  # It would wait for that, and hold up every write meanwhile.
                await self.read(lambda db: db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all())

    def close(self) -> None:
        for _ in self._threads:
            self._waiting.put((2, next(self._tickets), None))
        for thread in self._threads:
            thread.join()
        for connection in self._kept.values():
            connection.close()
        self._engine.dispose()

    async def _run(self, work: Callable[[Connection], T], *, write: bool, is_urgent: bool = False) -> T:
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.put((not is_urgent, ticket := next(self._tickets), _Job(work, write, outcome)))
        self._latest_ticket, began = ticket, time.monotonic()
        try:
            return await outcome
        finally:
            _SECONDS[write].observe(time.monotonic() - began)

    def _work_through_jobs(self) -> None:
        while job := self._waiting.get()[2]:
            if job.outcome.cancelled():
                continue
            try:
                ending = partial(self._succeed, job.outcome, *self._transact(job.work, job.write))
            except BaseException as error:
                ending = partial(_fail, job.outcome, error)
            with suppress(RuntimeError):  # The loop has closed.
                job.outcome.get_loop().call_soon_threadsafe(ending)

    def _succeed(self, outcome: asyncio.Future[T], result: T, issued: list[summons.Summons]) -> None:
        for each in issued:  # Even if the caller has been cancelled.
            self.on_summons(each)
        if not outcome.cancelled():
            outcome.set_result(result)

    def _transact(self, work: Callable[[Connection], T], write: bool) -> tuple[T, list[summons.Summons]]:
        with _translated(), self._connection() as db, db.begin():
            if write and self._sqlite:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            issued = summons.collect(db)
            return work(db), issued

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        """With SQLite a thread keeps its own, since a visit to the pool costs as much as a query."""
        db, may_be_kept = self._kept.pop(get_ident(), None) or self._engine.connect(), False
        try:
            yield db
            may_be_kept = self._sqlite
        finally:
            if may_be_kept:
                self._kept[get_ident()] = db
            else:  # The pool rolls back what a failed commit has left open.
                db.close()

    def _migrate(self, db: Connection) -> str:
        if not self._sqlite:
            db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")
        migrations.upgrade(db)
        return str(db.scalar(select(installation.c.id)))


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except exc.IntegrityError as error:
        raise ConflictError from error
    except exc.DBAPIError as error:
        # A plain DatabaseError is how SQLite reports a file that is not a database.
        outage = isinstance(error, exc.OperationalError) or type(error) is exc.DatabaseError
        if not (outage or error.connection_invalidated):
            raise
        cause = str(error.orig).splitlines()[0].rstrip(".")
        raise UnavailableError(f"The database is not available: {cause}.") from error
