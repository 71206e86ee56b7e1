"""Programs from conda-forge, fetched once into the user's cache."""

import fcntl
import shutil
import sys
from pathlib import Path

import platformdirs

from perdure.errors import PerdureError


async def conda_programs(package: str, cache: Path | None = None) -> Path:
    """The `bin` folder of a package such as `temporalio-cli==1.7.0`."""
    cache = cache or platformdirs.user_cache_path("perdure")
    prefix = cache / package.replace("==", "-")
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = (cache / "fetch.lock").open("w")
    except OSError as error:
        raise PerdureError(f"Cannot use the cache {cache} ({error.strerror}): set XDG_CACHE_HOME.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            await _fetch(package, prefix, downloads=cache / "downloads")
            complete.touch()
    return prefix / "bin"


async def _fetch(package: str, prefix: Path, downloads: Path) -> None:
    import rattler

    print(f"Fetching {package} from conda-forge into {prefix} (first use only).", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [package],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=True)
    except Exception as error:  # Rattler's errors share no narrower base class.
        cause = " ".join(str(error).split())
        raise PerdureError(f"Could not fetch {package} from conda-forge: {cause}") from None
    finally:
        shutil.rmtree(downloads, ignore_errors=True)
