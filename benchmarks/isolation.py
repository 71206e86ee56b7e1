"""Runs a benchmark where it can reach nothing but loopback, and can leave nothing behind."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.installing import CACHE

_SCRATCH = "BENCHMARK_SCRATCH"
# The peers call out by default, hence --net. With --pid, the end of the first process ends all the others.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The shell stays as that first process, to reap orphans: a zombie would pass for a live service.
_INIT = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def scratch_folder() -> Path | None:
    """None outside the namespaces."""
    return Path(os.environ[_SCRATCH]) if _SCRATCH in os.environ else None


def run_again_isolated() -> int:
    """Repeats this process's command inside the namespaces, and gives its exit status."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # 500 sessions pass the usual 1024.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="perdure-benchmark-") as folder:
        environment = os.environ | {_SCRATCH: folder, "XDG_CACHE_HOME": str(CACHE.parent)}
        command = [*_UNSHARE, *_INIT, sys.executable, *sys.orig_argv[1:]]
        unshare = psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            return unshare.wait()
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            inside = unshare.children(recursive=True)
            unshare.kill()
            psutil.wait_procs([unshare, *inside], timeout=10)  # So that nothing still writes to the folder.
            return 130
