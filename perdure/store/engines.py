"""How each kind of database is connected to."""

import sqlite3
from pathlib import Path

from sqlalchemy import URL, Engine, create_engine, event, exc, make_url
from sqlalchemy.engine.interfaces import DBAPIConnection

from perdure.errors import SettingsError

POSTGRES_CONNECTIONS = 8
_NOTICE_A_LOST_SERVER = {
    "connect_timeout": "5",
    "tcp_user_timeout": "30000",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}


def parse_url(database_url: str | None, default_file: Path) -> URL:
    if database_url is None:
        return URL.create("sqlite", database=str(default_file))
    try:
        url = make_url(database_url)
    except (exc.ArgumentError, ValueError):
        raise SettingsError("`database_url` is not a valid URL.") from None
    if url.get_backend_name() == "sqlite":
        return URL.create("sqlite", database=str(default_file.parent / Path(str(url.database)).expanduser()))
    return url.set(drivername="postgresql+psycopg")


def sqlite_engine(url: URL) -> Engine:
    try:
        Path(str(url.database)).touch(mode=0o600)  # SQLite gives its other files the same mode.
    except OSError as error:
        raise SettingsError(f"Cannot open the database {url.database}: {error.strerror}.") from None
    engine = create_engine(url, hide_parameters=True, connect_args={"timeout": 30, "isolation_level": None})

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # FULL on every commit: the store must never be behind Temporal, or an effect, after a power cut.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def postgres_engine(url: URL) -> Engine:
    engine = create_engine(
        url.update_query_dict({**_NOTICE_A_LOST_SERVER, **url.query}),
        hide_parameters=True,
        pool_size=POSTGRES_CONNECTIONS,
        pool_pre_ping=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: DBAPIConnection, _: object) -> None:
        # A paused worker must not hold a turn's row for as long as it sleeps.
        connection.cursor().execute("SET idle_in_transaction_session_timeout = '10s'")
        connection.commit()

    return engine
