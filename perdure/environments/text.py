"""Paging through and searching text of any size, in bounded memory."""

import io
import time
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import PurePath
from typing import IO

import regex

from perdure.errors import ToolError

_BLOCK = 1 << 20
_EXCERPT = 300


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 show as escapes, so none is silently lost."""
    return data.decode("utf-8-sig", "backslashreplace")


def is_binary(head: bytes) -> bool:
    return b"\0" in head[:8000]  # Git's rule.


def _text(stream: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="backslashreplace")


@dataclass(frozen=True)
class PageRequest:
    line: int
    column: int
    max_lines: int
    max_characters: int


@dataclass(frozen=True)
class Page:
    text: str
    next: tuple[int, int] | None
    """The line and column at which the rest begins."""


def read_page(stream: IO[bytes], request: PageRequest) -> Page:
    with _text(stream) as text:
        pending = _skip(text, request.line - 1, request.column - 1)
        pending += text.read(max(0, request.max_characters + 1 - len(pending)))
    *lines, rest = pending[: request.max_characters].split("\n")
    if len(pending) <= request.max_characters and len(lines) + bool(rest) <= request.max_lines:
        return Page(pending, None)
    if not lines:
        return Page(rest, (request.line, request.column + len(rest)))
    lines = lines[: request.max_lines]
    return Page("\n".join(lines) + "\n", (request.line + len(lines), 1))


def _skip(text: io.TextIOWrapper, lines: int, characters: int) -> str:
    """Pass over lines and then characters. Returns what was read beyond them."""
    pending = ""
    while lines and (block := text.read(_BLOCK)):
        if (count := block.count("\n")) >= lines:
            pending = block.split("\n", lines)[-1]
            break
        lines -= count
    while characters > len(pending):
        characters -= len(pending)
        if not (pending := text.read(_BLOCK)):
            break
    return pending[characters:]


@lru_cache(64)
def _expand_braces(glob: str) -> list[str]:
    if (match := regex.search(r"\{([^{}]*,[^{}]*)\}", glob)) is None:
        return [glob]
    if glob.count(",") > 16:
        raise ToolError("The glob has over 16 alternatives: use a simpler one.")
    choices = (glob[: match.start()] + choice + glob[match.end() :] for choice in match[1].split(","))
    return [expanded for choice in choices for expanded in _expand_braces(choice)]


@dataclass
class Search:
    """Collects matching lines, or matching file names, until it has enough or is out of time."""

    pattern: regex.Pattern[str] | None
    """None to match file names only."""
    glob: str | None
    limit: int
    deadline: float
    found: list[str] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return len(self.found) > self.limit or self.out_of_time

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def wants(self, name: str) -> bool:
        return self.glob is None or any(
            PurePath(name).match(glob.removeprefix("**/") or "*") or fnmatch(name, glob.replace("**/", "*"))
            for glob in _expand_braces(self.glob)
        )

    def scan(self, name: str, stream: IO[bytes]) -> None:
        assert self.pattern is not None
        line = 1
        with _text(stream) as text:
            while not self.done and (block := text.read(_BLOCK) + text.readline(_BLOCK)):
                self._scan_block(self.pattern, name, block, line)
                line += block.count("\n")

    def _scan_block(self, pattern: regex.Pattern[str], name: str, block: str, line: int) -> None:
        position = 0
        while not self.done and position < len(block):
            try:
                # `concurrent` frees the interpreter, so a runaway pattern cannot starve heartbeats.
                left = max(0.001, self.deadline - time.monotonic())
                match = pattern.search(block, position, concurrent=True, timeout=left)
            except TimeoutError:
                raise ToolError("The pattern takes too long to match: use a simpler one.") from None
            if match is None or (match.start() == len(block) and block.endswith("\n")):
                return
            line += block.count("\n", position, match.start())
            start = max(block.rfind("\n", 0, match.start()) + 1, match.start() - _EXCERPT // 2)
            end = block.find("\n", match.start()) % (len(block) + 1)  # Not found: the block's end.
            self.found.append(f"{name}:{line}: {block[start : min(end, start + _EXCERPT)]}")
            position, line = end + 1, line + 1
