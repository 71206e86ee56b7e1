"""Starting and stopping a home's service from outside."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from perdure.cli.console import say
from perdure.errors import PerdureError
from perdure.home import Home, ServiceRecord

_STOP_SECONDS = 10


def ensure_service(home: Home, environment: Mapping[str, str]) -> ServiceRecord:
    """The home's service once it is ready, started in the background if there is none."""
    child: subprocess.Popen[bytes] | None = None
    try:
        while not ((service := home.running_service()) and service.url):
            # 0 is a child that gave way to another service, and below 0 one that was killed.
            if child and (code := child.poll()) is not None:
                if code > 0:
                    raise SystemExit(code)  # It has said why, on our standard error.
                child = None
            if service is None and child is None:
                say("Starting the Perdure service in the background; `perdure down` stops it.")
                child = _spawn(home, environment)
            time.sleep(0.01)
    except KeyboardInterrupt:
        if child:  # Too young to be found by `perdure down`.
            child.terminate()
            child.wait()
        raise
    return service


def _spawn(home: Home, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    home.create()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "perdure", "serve", "--background"],
        cwd=home.path,
        env={**environment, "PERDURE_HOME": str(home.path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def stop_service(home: Home, service: ServiceRecord) -> None:
    for number in (signal.SIGINT, signal.SIGKILL):  # SIGTERM would wait for the steps in hand.
        with suppress(ProcessLookupError):
            os.kill(service.pid, number)
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline:
            if (running := home.running_service()) is None or running.pid != service.pid:
                return
            time.sleep(0.02)
    raise PerdureError(f"The service (pid {service.pid}) does not stop.")
