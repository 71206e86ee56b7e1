"""`database move`."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from perdure.cli.console import say
from perdure.cli.lifecycle import ensure_service
from perdure.cli.service import shut_down
from perdure.errors import PerdureError, UsageError
from perdure.home import Home, ServiceRecord, setting_variables, write_privately

app = typer.Typer(help="Look after the home's database.", no_args_is_help=True)

_VARIABLE = "PERDURE_DATABASE_URL"


@app.command()
def move(
    url: Annotated[
        str,
        typer.Argument(
            metavar="POSTGRES_URL",
            help="An empty database. With -, it is read from standard input, which keeps a password out of "
            "the shell's history.",
        ),
    ],
) -> None:
    """Move this home from SQLite to Postgres. If it is cut short, run it again."""
    from perdure.settings.loading import load_settings
    from perdure.store import moving

    target = moving.postgres_url((_ask_for_url() if url == "-" else url).strip())
    home, variables, where = Home.from_environment(), setting_variables(os.environ), moving.describe(target)

    def is_target(setting: str | None) -> bool:
        is_postgres = moving.sqlite_file(setting, home.database) is None
        return is_postgres and moving.postgres_url(str(setting)) == target

    in_effect = load_settings(home, variables).database_url
    in_files = load_settings(home, variables | {_VARIABLE: ""}).database_url
    is_in_use = is_target(in_effect) or is_target(in_files)
    is_overridden = bool(variables.get(_VARIABLE, "").strip()) and not is_target(in_effect)
    # A setting that names the target is left from a move that was cut short, or was made ahead of this one.
    origin = next((each for each in (in_effect, in_files) if not is_target(each)), None)
    if (file := moving.sqlite_file(origin, home.database)) is None:
        raise UsageError("This home is on Postgres already. To change servers, use pg_dump.")

    was_running = False
    if file.exists():
        moving.check_target(target)
        with _in_place_of_the_service(home) as was_running, moving.held(file) as source:
            say(f"Copying {file} to {where}.")
            if copied := moving.copy(source, target, is_in_use=is_in_use):
                say(f"Copied and checked {copied.rows:,} rows.")
                for column, number in copied.mended.items():
                    say(f"In {number:,} value(s) of {column}, NUL became U+FFFD: Postgres has no NUL.")
            else:
                say("It was copied before, and work has gone on in Postgres since, so that copy stays.")
            try:
                _write_setting(home, target.render_as_string(hide_password=False))
                aside = moving.set_aside(source, file)
            except OSError as error:
                raise PerdureError(
                    f"Cannot write {error.filename} ({error.strerror}): mend that, and run this again."
                ) from None
        say(f"This home now uses {where}, as set in {home.dotenv}.")
        say(f"The SQLite file is kept as {aside}. It still holds every conversation: delete it in time.")
    elif is_in_use:
        say(f"This home already uses {where}.")
    else:
        raise UsageError(f"There is nothing to move, since {file} does not exist: set `database_url`.")

    if is_overridden:
        say(f"{_VARIABLE} in the environment overrides that: unset it before the next command.")
    elif was_running:
        ensure_service(home, os.environ)


def _ask_for_url() -> str:
    import getpass

    return getpass.getpass("Postgres URL: ") if sys.stdin.isatty() else sys.stdin.readline()


@contextmanager
def _in_place_of_the_service(home: Home) -> Iterator[bool]:
    """Yields whether a background service was stopped for it."""
    home.create()
    was_running = False
    while (lock := home.try_service_lock()) is None:
        if (service := home.running_service()) is None:
            time.sleep(0.02)  # The lock was only being probed, or its holder is about to write a record.
            continue
        if not service.background:
            raise PerdureError(_why_it_stays(home, service))
        say("Stopping the background service.")
        was_running = shut_down(home)
    try:
        with lock:
            # Commands wait for a service that is not ready, and start none that would read the old setting.
            home.write_service_record(ServiceRecord(os.getpid(), background=False))
            yield was_running
    except PerdureError:
        if was_running:  # A refusal must not leave jobs and chat off.
            with suppress(SystemExit):
                ensure_service(home, os.environ)
        raise


def _why_it_stays(home: Home, service: ServiceRecord) -> str:
    if service.url is None:
        return f"Another move is under way, or `perdure serve` is starting (pid {service.pid})."
    if home.unit.exists():
        return (
            f"The service (pid {service.pid}) has the unit {home.unit.resolve().name}: "
            "stop it with `perdure down`, and start the unit after the move."
        )
    return f"`perdure serve` is running in the foreground (pid {service.pid}): stop it first."


def _write_setting(home: Home, url: str) -> None:
    """In .env, which is the place for a password and wins over config.yaml."""
    from dotenv.parser import parse_stream

    from perdure.settings.loading import read_text

    lines = parse_stream(io.StringIO(read_text(home.dotenv)))
    kept = "".join(line.original.string for line in lines if (line.key or "").upper() != _VARIABLE)
    ending = "\n" * (kept[-1:] not in ("", "\n"))
    write_privately(file := home.dotenv.resolve(), f"{kept}{ending}{_VARIABLE}='{url}'\n")
    # After a power cut, a home with neither this setting nor its SQLite file would begin empty.
    for path in (file, file.parent):
        os.fsync(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)
