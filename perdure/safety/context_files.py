"""Loads the files in which people tell the agent who it is and how their project works."""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from perdure.safety.scanner import scan

_PROJECT_NAMES = ("agents.md", "claude.md", ".cursorrules")
_LONGEST = 20_000
_TAG_CHARACTERS = "".join(map(chr, range(0xE0000, 0xE0080)))


class ContextFiles(NamedTuple):
    soul: str
    """SOUL.md from the home. Empty if there is none or it was blocked."""
    project: tuple[tuple[str, str], ...] | None
    """Each file's name and text. None if the workspace is not on this machine."""
    problems: tuple[str, ...]
    """A sentence for the user about each file that was blocked, unreadable or cut."""


class _Refused(Exception):
    """Carries the reason, worded to follow a colon."""


def load(home: Path, workspace: Path | None) -> ContextFiles:
    problems: list[str] = []
    soul = load_one(home / "SOUL.md", None, problems) if os.path.lexists(home / "SOUL.md") else ""
    if workspace is None:
        return ContextFiles(soul, None, tuple(problems))
    names_by_text: dict[str, str] = {}
    for name in _project_names(workspace, problems):
        found: list[str] = []
        text = load_one(workspace / name, workspace, found)
        if text not in names_by_text:
            problems += found
            if text:
                names_by_text[text] = name
    return ContextFiles(soul, tuple((name, text) for text, name in names_by_text.items()), tuple(problems))


def _project_names(workspace: Path, problems: list[str]) -> list[str]:
    try:
        names = [name for name in os.listdir(workspace) if name.lower() in _PROJECT_NAMES]
    except FileNotFoundError:
        return []
    except OSError as error:
        problems.append(f"The workspace could not be searched for AGENTS.md: {_reason(error)}.")
        return []
    return sorted(names, key=lambda name: (_PROJECT_NAMES.index(name.lower()), name))


def load_one(path: Path, boundary: Path | None, problems: list[str]) -> str:
    try:
        text = _read(path, boundary)
    except (_Refused, OSError) as error:
        problems.append(f"{path.name} was not loaded: {_reason(error)}.")
        return ""
    if too_long := len(text) > _LONGEST:
        # Half of Scotland's flag would look like hidden text.
        text = text[:_LONGEST].rstrip(_TAG_CHARACTERS)
    if finding := scan(text):
        problems.append(f"{path.name} was blocked: {finding[0].lower()}{finding[1:]}")
        return ""
    if too_long:
        problems.append(f"{path.name} was cut to its first {_LONGEST:,} characters.")
    return text if text.strip() else ""


def _read(path: Path, boundary: Path | None) -> str:
    """Up to one character more than may be used."""
    target = Path(os.path.realpath(path, strict=True))
    if boundary and not target.is_relative_to(os.path.realpath(boundary)):
        raise _Refused("it is a link that leads outside the workspace")
    # A command may swap the file for a pipe or a link at any moment, so judge what was really opened.
    descriptor = os.open(target, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise _Refused("it is not a regular file")
        with open(descriptor, encoding="utf-8-sig", closefd=False) as file:
            text = file.read(_LONGEST + 1)
    except UnicodeDecodeError:
        raise _Refused("it is not UTF-8 text") from None
    finally:
        os.close(descriptor)
    if "\0" in text:  # UTF-16 without a BOM decodes without complaint.
        raise _Refused("it is not UTF-8 text")
    return text


def _reason(error: Exception) -> str:
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)
