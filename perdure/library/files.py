"""The documents' files in the home. These block."""

import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from perdure.library import layout

_MAX_BYTES = 10 << 20
_MAX_KNOWLEDGE_BYTES = 1 << 20
"""A file is indexed in one transaction, which holds up everything else."""
_MAX_DEPTH = 10
_NOT_CONTENT = ("node_modules", "__pycache__")
_TEXT_SUFFIXES = (
    ".md",
    ".markdown",
    ".mdx",
    ".txt",
    ".text",
    ".rst",
    ".org",
    ".adoc",
    ".csv",
    ".tsv",
    ".json",
)


def scan(home: Path, *, is_deep: bool) -> dict[str, str]:
    """The stamp of each, by path. Only a deep scan has attachments and knowledge, which may be many."""
    tops = ["memories", "skills", *["knowledge"] * is_deep]
    found = [("SOUL.md", f"{home}/SOUL.md")]
    for top in tops:
        found += _walk(f"{home}/{top}", top, is_deep, is_in_a_skill=False)
    stamps = {path: stamp_of(file) for path, file in found if _is_document(path, is_deep)}
    return {path: stamp for path, stamp in stamps.items() if stamp}


def scan_for(home: Path, scope: str) -> dict[str, str]:
    """The part of a shallow scan that one scope can see. It opens no other scope's folder."""
    found = [("SOUL.md", f"{home}/SOUL.md")]
    for top in ("memories", "skills"):
        found += _walk(f"{home}/{top}", top, False, is_in_a_skill=False, scope=scope)
    visible = (each for each in found if _is_document(each[0], False) and layout.is_seen_by(each[0], scope))
    return {path: stamp for path, file in visible if (stamp := stamp_of(file))}


def _is_document(path: str, is_deep: bool) -> bool:
    kind, _ = layout.classify(path) or (None, None)
    if kind == "knowledge":
        return path.lower().endswith(_TEXT_SUFFIXES)
    return kind is not None and (is_deep or kind != "attachment")


def _walk(
    folder: str, path: str, is_deep: bool, *, is_in_a_skill: bool, scope: str | None = None
) -> Iterator[tuple[str, str]]:
    has_scopes = scope is not None and path.lower() in ("memories", layout.LEARNT)
    try:
        listed = (e for e in os.scandir(folder) if not has_scopes or "." in e.name or e.name.lower() == scope)
        entries = [each for each in listed if is_plain_name(each.name)]
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError:
        yield f"{path}/SKILL.md", f"{folder}/SKILL.md"  # So that a skill in it is listed as unreadable.
        return
    is_a_skill = (
        "/" in path and path.startswith("skills") and any(e.name.lower() == "skill.md" for e in entries)
    )
    for each in entries:
        # People link whole skills into the home. A link inside one could lead to anything.
        if (is_a_skill or is_in_a_skill) and each.is_symlink():
            continue
        if not os.path.isdir(each.path):  # noqa: PTH112  Unlike the entry's own, it takes a loop of links.
            if not (is_in_a_skill and each.name.lower() == "skill.md"):
                yield f"{path}/{each.name}", each.path
        elif each.name not in _NOT_CONTENT and path.count("/") < _MAX_DEPTH and (is_deep or not is_a_skill):
            inside = is_in_a_skill or is_a_skill
            yield from _walk(each.path, f"{path}/{each.name}", is_deep, is_in_a_skill=inside, scope=scope)


def is_plain_name(name: str) -> bool:
    """Not hidden, and fit to be stored and shown."""
    return re.fullmatch(r"(?!\.)[^\x00-\x1f\x7f-\x9f\ud800-\udfff/]+", name) is not None


def stamp_of(file: str | Path) -> str | None:
    try:
        about = os.stat(file)  # noqa: PTH116
    except PermissionError:
        return "unreadable"
    except OSError:
        return None
    return f"{about.st_size} {about.st_mtime_ns} {about.st_ctime_ns}" if stat.S_ISREG(about.st_mode) else None


def read(home: Path, path: str) -> tuple[bytes, bool] | str:
    """Its content and whether it is a program, or else why it cannot be had."""
    most = _MAX_KNOWLEDGE_BYTES if path.startswith("knowledge/") else _MAX_BYTES
    try:
        with (home / path).open("rb") as opened:
            data = opened.read(most + 1)
            is_executable = bool(os.fstat(opened.fileno()).st_mode & 0o100)
    except OSError as error:
        return f"It cannot be read: {error.strerror}."
    return f"It is over {most >> 20} MB." if len(data) > most else (data, is_executable)


def write(home: Path, path: str, data: bytes | None, *, is_executable: bool) -> None:
    if data is None:
        (home / path).unlink(missing_ok=True)
        with suppress(OSError):  # Up to the first folder that is not empty, or that holds a scope.
            for folder in list(Path(path).parents)[:-4]:
                (home / folder).rmdir()
        return
    (file := (home / path).resolve()).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = file.with_name(f".{secrets.token_hex(8)}")
    draft.touch(mode=0o700 if is_executable else 0o600)
    try:
        with draft.open("wb") as opened:
            opened.write(data)
            opened.flush()
            os.fsync(opened.fileno())  # Or a power cut could leave it empty, as if a person had emptied it.
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
