"""Copies a SQLite store into Postgres, value for value.

One transaction makes the schema, fills it and reads it back, so Postgres has all of it or nothing. It also
leaves the copy's digest as a comment. A move that was cut short after that can tell its own untouched
copy, which it may replace, from one that has been worked in.

The search index is copied like any table: its keys and bitmaps are the same numbers in both databases.
"""

import hashlib
import marshal
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import psycopg
from sqlalchemy import URL, Boolean, Connection, Integer, Table, cast, exc, func, inspect, make_url, select

from perdure.errors import PerdureError, UsageError
from perdure.store import migrations
from perdure.store.database import MIGRATION_LOCK
from perdure.store.engines import parse_url, postgres_engine, sqlite_engine
from perdure.store.tables import installation, metadata

Row = tuple[Any, ...]

_MARK = "Moved from SQLite with the digest "
_BATCH = 100
"""Rows. Few, since one may hold a file."""


class Copied(NamedTuple):
    rows: int
    mended: Counter[str]
    """By `table.column`, the values in which NUL became U+FFFD."""


def postgres_url(text: str) -> URL:
    """No message quotes the text, which may hold a password."""
    try:
        url = make_url(text) if re.match(r"postgres(ql)?(\+\w+)?://", text) else None
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None:
        raise UsageError("The URL must look like postgresql://USER:PASSWORD@HOST/NAME.")
    if text.partition("?")[0].count("@") > 1:
        raise UsageError("Write an @ in the URL's user or password as %40.")
    return url.set(drivername="postgresql")


def describe(url: URL) -> str:
    return url.set(query={}).render_as_string(hide_password=True)


def sqlite_file(database_url: str | None, default_file: Path) -> Path | None:
    url = parse_url(database_url, default_file)
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def check_target(url: URL) -> None:
    """What can be refused before a service is stopped for it."""
    with _transaction(url) as target:
        _digest_of_earlier_copy(target)


@contextmanager
def held(file: Path) -> Iterator[Connection]:
    """The file with its schema up to date. No other process can read or write it meanwhile."""
    engine = sqlite_engine(URL.create("sqlite", database=str(file)))
    try:
        with engine.connect() as source:
            # In this mode even an idle connection is in the way, and the lock outlasts the transaction.
            for statement in ("PRAGMA busy_timeout=500", "PRAGMA locking_mode=EXCLUSIVE", "BEGIN EXCLUSIVE"):
                source.exec_driver_sql(statement)
            migrations.upgrade(source)
            source.commit()
            yield source
    except exc.DBAPIError as error:
        if getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise PerdureError(f"{file} is in use by {_users_of(file)}: stop that first.") from None
        raise PerdureError(f"Cannot read {file}: {_cause(error.orig)}.") from None
    finally:
        engine.dispose()


def copy(source: Connection, url: URL, *, is_in_use: bool) -> Copied | None:
    """None if the settings name the target already (`is_in_use`), and the work has gone on there."""
    with _transaction(url) as target:
        # With this, a process that starts on the target waits, and then finds the copy.
        target.exec_driver_sql(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")
        earlier = _digest_of_earlier_copy(target)
        if earlier and target.scalar(select(installation)) != source.scalar(select(installation)):
            raise PerdureError(f"{describe(url)} holds another home's data: move to an empty database.")
        migrations.upgrade(target)
        names = [target.dialect.identifier_preparer.format_table(table) for table in metadata.sorted_tables]
        target.exec_driver_sql(f"LOCK TABLE {', '.join(names)}")
        if earlier and earlier != _combined(_digest(_rows(target, each)) for each in metadata.sorted_tables):
            if is_in_use:
                return None
            raise PerdureError(
                f"{describe(url)} holds a copy of this home that has been worked in since: "
                "set `database_url` to go on there, or move to an empty database."
            )
        _empty(target, names)
        mended: Counter[str] = Counter()
        digests = [_copy_table(source, target, table, mended) for table in metadata.sorted_tables]
        target.exec_driver_sql(f"ANALYZE {', '.join(names)}")  # Or the first queries are planned blind.
        target.exec_driver_sql(f"COMMENT ON TABLE {installation.name} IS '{_MARK}{_combined(digests)}'")
        return Copied(sum(digest.rows for digest in digests), mended)


def set_aside(source: Connection, file: Path) -> Path:
    # This folds the log into the file. Without one, SQLite also refuses to write to a file that has
    # been renamed, which stops a process that was waiting for the lock.
    source.exec_driver_sql("PRAGMA journal_mode=DELETE")
    names = (file.with_name(f"{file.name}.moved{number if number > 1 else ''}") for number in count(1))
    return file.rename(next(name for name in names if not name.exists()))


@contextmanager
def _transaction(url: URL) -> Iterator[Connection]:
    engine = postgres_engine(url.set(drivername="postgresql+psycopg"))
    try:
        with engine.begin() as target:
            for limit in ("statement_timeout", "idle_in_transaction_session_timeout"):
                target.exec_driver_sql(f"SET LOCAL {limit} = 0")
            target.exec_driver_sql("SET LOCAL synchronous_commit = on")
            yield target
    except (exc.DBAPIError, psycopg.Error) as error:
        cause = _cause(getattr(error, "orig", error))
        raise PerdureError(f"Cannot move to {describe(url)}: {cause}.") from None
    finally:
        engine.dispose()


def _digest_of_earlier_copy(target: Connection) -> str | None:
    """None for an empty database. Any other is refused."""
    where = describe(target.engine.url.set(drivername="postgresql"))
    if not target.scalar(select(func.current_setting("server_encoding") == "UTF8")):
        raise PerdureError(f"{where} cannot hold every character: create it with ENCODING 'UTF8'.")
    if not (tables := inspect(target).get_table_names()):
        return None
    if installation.name in tables:
        comment = inspect(target).get_table_comment(installation.name)["text"] or ""
        if comment.startswith(_MARK):
            return comment.removeprefix(_MARK)
    raise PerdureError(f"{where} holds other data, in {len(tables)} table(s): move to an empty database.")


def _empty(target: Connection, names: list[str]) -> None:
    """Of the rows that migrations add, or of an earlier copy. A trigger guards the audit log."""
    for name in names:
        target.exec_driver_sql(f"ALTER TABLE {name} DISABLE TRIGGER USER")
    target.exec_driver_sql(f"TRUNCATE {', '.join(names)} RESTART IDENTITY")
    for name in names:
        target.exec_driver_sql(f"ALTER TABLE {name} ENABLE TRIGGER USER")


class _Digest(NamedTuple):
    rows: int
    total: int


def _digest(rows: Iterable[Row]) -> _Digest:
    """A sum, since the two databases order text differently."""
    number = total = 0
    for row in rows:
        # Later versions of the format write equal values differently if they are shared or interned.
        total += int.from_bytes(hashlib.blake2b(marshal.dumps(row, 2), digest_size=16).digest())
        number += 1
    return _Digest(number, total)


def _combined(digests: Iterable[_Digest]) -> str:
    return hashlib.sha256(repr([tuple(each) for each in digests]).encode()).hexdigest()


def _copy_table(source: Connection, target: Connection, table: Table, mended: Counter[str]) -> _Digest:
    quoting = target.dialect.identifier_preparer
    name, columns = quoting.format_table(table), ", ".join(map(quoting.format_column, table.columns))

    def send(sink: psycopg.Copy) -> Iterator[Row]:
        for row in _driver(source).execute(f"SELECT {columns} FROM {name}"):
            if any(type(value) is str and "\0" in value for value in row):
                row = _without_nul(table, row, mended)
            sink.write_row(row)
            yield row

    try:
        with _driver(target).cursor().copy(f"COPY {name} ({columns}) FROM STDIN") as sink:
            sent = _digest(send(sink))
    except sqlite3.Error as error:
        raise PerdureError(f"Cannot read the table {table.name}: {_cause(error)}.") from None
    except (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded) as error:
        column = re.search(r", column (\w+)", error.diag.context or "")
        place = f"{table.name}.{column[1]}" if column else table.name
        raise PerdureError(
            f"Postgres refuses a row of {place} ({_cause(error)}), so nothing was moved."
        ) from None
    if _digest(_rows(target, table)) != sent:
        raise PerdureError(f"The table {table.name} reads differently in Postgres, so nothing was moved.")
    if (serial := table.autoincrement_column) is not None:
        target.execute(select(func.setval(func.pg_get_serial_sequence(name, serial.name), func.max(serial))))
    return sent


def _without_nul(table: Table, row: Row, mended: Counter[str]) -> Row:
    """Conversations are JSON, where NUL is escaped. Only names and labels can hold a bare one."""
    values = list(row)
    for at, column in enumerate(table.columns):
        if isinstance(values[at], str) and "\0" in values[at]:
            values[at] = values[at].replace("\0", "\ufffd")
            mended[f"{table.name}.{column.name}"] += 1
    return tuple(values)


def _rows(target: Connection, table: Table) -> Iterator[Row]:
    """As SQLite would give them."""
    columns = (cast(each, Integer) if isinstance(each.type, Boolean) else each for each in table.columns)
    yield from _driver(target).cursor(binary=True).stream(str(select(*columns).compile(target)), size=_BATCH)


def _driver(db: Connection) -> Any:
    """Beneath the column types, which would parse each value and write it out again."""
    return db.connection.driver_connection


def _cause(error: BaseException | None) -> str:
    """Later lines may quote a row."""
    return str(error).partition("\n")[0].rstrip(".")[:300]


def _users_of(file: Path) -> str:
    found, path = [], str(file.resolve())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process != psutil.Process() and any(each.path == path for each in process.open_files()):
                role = [word for word in process.cmdline() if word in ("serve", "worker", "gateway")]
                found.append(f"{f'`perdure {role[0]}`' if role else process.name()} (pid {process.pid})")
    return " and ".join(found) or "another process"
