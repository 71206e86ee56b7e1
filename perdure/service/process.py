"""Being a process: the event loop, signals, the log, and the claim to be a home's one service."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Coroutine
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from typing import Any, BinaryIO, Literal

import uvloop

from perdure import ports
from perdure.errors import PerdureError, SettingsError
from perdure.home import Home, ServiceRecord
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings

USUAL_PORT = 8733
_TAKEOVER_SECONDS = 30


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    async def guarded() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM):
            # Only the first one cancels: a second would cut the clean-up short.
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(guarded())


async def until_terminated() -> None:
    """The first SIGTERM then ends only this wait. A second one, like any SIGINT, ends the process."""
    loop, asked = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, asked.set)
    await asked.wait()
    loop.add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)


def start_logging(home: Home, settings: LiveSettings, name: str, *, to_terminal: bool) -> None:
    class Masking(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return settings.masker.mask(super().format(record))

    file = RotatingFileHandler(home.logs / f"{name}.log", maxBytes=10 << 20, backupCount=2, encoding="utf-8")
    handlers: list[logging.Handler] = [file, logging.StreamHandler()] if to_terminal else [file]
    for handler in handlers:
        handler.setFormatter(Masking("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=handlers)


def leave_terminal(home: Home) -> None:
    """Until it is ready, a background service writes to the terminal of the command that started it."""
    sys.stderr.flush()
    with (home.logs / "stderr.log").open("wb") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())


def claim_home(home: Home, *, background: bool) -> BinaryIO | None:
    """The service lock. A foreground service replaces a background one; a background one gives way."""
    deadline, asked = time.monotonic() + _TAKEOVER_SECONDS, None
    while (lock := home.try_service_lock()) is None:
        # With no record, the lock was only being probed, or its holder is about to write one.
        if other := home.running_service():
            if background:
                return None
            if not other.background:
                raise PerdureError(f"`perdure serve` is already running for this home (pid {other.pid}).")
            if other.pid != asked:
                with suppress(ProcessLookupError):
                    os.kill(asked := other.pid, signal.SIGINT)
        if time.monotonic() > deadline:
            raise PerdureError("This home's service does not give way: stop it with `perdure down`.")
        time.sleep(0.02)
    home.write_service_record(ServiceRecord(os.getpid(), background))
    home.stopped_on_purpose.unlink(missing_ok=True)
    return lock


def listen(settings: Settings, name: Literal["port", "metrics_port"] = "port") -> socket.socket:
    host, port = settings.host, getattr(settings, name)
    try:
        return ports.listen_on_usual_or_free(host, USUAL_PORT) if port is None else ports.listen(host, port)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "unknown host"
        place = host if port is None else f"{host}:{port}"
        raise SettingsError(f"Cannot listen on {place} ({cause}): set another `{name}` or `host`.") from None
