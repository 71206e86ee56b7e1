"""SKILL.md, as agentskills.io defines it, with the conditions that Hermes and OpenClaw add."""

import codecs
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from perdure.skills.frontmatter import Unparsed, read_fields

_LONGEST_HEADER = 32_000
_LONGEST_TEXT = 1024
_OPENING = re.compile(r"[\s\ufeff]*---+[^\S\n]*\n")
_CLOSING = re.compile(r"^(?:---+|\.\.\.)[^\S\n]*$", re.MULTILINE)
_INDENTED_CLOSING = re.compile(r"^[^\S\n]+---+[^\S\n]*$", re.MULTILINE)
_STRAY_FIELDS = re.compile(r"^(?:name|description):.*\n(?:.+\n){0,30}?---", re.MULTILINE | re.IGNORECASE)
_CONDITION = re.compile(r"\b(?:os|platforms?|commands|bins|anybins)\W?:", re.IGNORECASE)
# OpenClaw has had three names.
_VENDORS = ("perdure", "hermes", "openclaw", "clawdbot", "moltbot")
_PLATFORMS = {"darwin": "macos", "mac": "macos", "osx": "macos", "win32": "windows", "win": "windows"}


class BrokenSkillError(Exception):
    """Its text is the reason."""


class Skill(NamedTuple):
    name: str
    description: str
    body: str
    keywords: str = ""
    platforms: tuple[str, ...] = ()
    """Such as linux, macos and windows. Empty: any."""
    programs: tuple[str, ...] = ()
    """All are needed. `a|b` is met by either."""
    version: str = ""


def parse(data: bytes, folder: str) -> Skill:
    header, body = _split(decode(data))
    fields = read_fields(header)
    for key in ("platforms", "prerequisites", "requires", "metadata"):
        text = fields.get(key)
        if isinstance(text, Unparsed) and (key == "platforms" or _CONDITION.search(text)):
            raise BrokenSkillError(f"Its `{key}` is not valid YAML, so its conditions are unknown.")
    description = _line(_texts([fields], "description")) or _line([_opening_line(body)])
    if not description:
        raise BrokenSkillError("It has no description and no instructions.")
    metadata = _sections([fields], "metadata")
    places = [fields, *metadata, *_sections(metadata, *_VENDORS)]
    platforms = [_PLATFORMS.get(each, each) for each in _words(places, "platforms", "os", lower=True)]
    return Skill(
        name=_name(_line(_texts([fields], "name")), folder),
        description=description,
        body=body,
        keywords=_line(_texts(places, "tags", "keywords", "triggers", "category", "whentouse")),
        platforms=() if {"all", "any"} & {*platforms} else tuple(dict.fromkeys(platforms)),
        programs=_programs(places),
        version=_line(_texts(places, "version")[:1]),
    )


def compose(name: str, description: str, body: str) -> str:
    fields = {"name": check_name(name), "description": " ".join(description.split())}
    if not 0 < len(fields["description"]) <= _LONGEST_TEXT:
        raise BrokenSkillError(f"A description needs 1 to {_LONGEST_TEXT:,} characters.")
    header = yaml.safe_dump(fields, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    return f"---\n{header}---\n\n{body.strip()}\n"


def check_name(name: str) -> str:
    plain = re.sub(r"[\s_-]+|(?<=\w)\.(?=\w)", "-", unicodedata.normalize("NFKC", name).lower()).strip("-")
    if not re.fullmatch(r"[\w-]{1,64}", plain):
        raise BrokenSkillError(
            f"{name[:80]!r} is not a skill's name: use up to 64 letters, digits and hyphens."
        )
    return plain


ELSEWHERE = "\0"
"""In place of the PATH of another host, whose programs cannot be looked for from here."""


def unmet(skill: Skill, path: str | None) -> str | None:
    """Why the skill cannot be used here. A `path` of None is this process's PATH."""
    if path == ELSEWHERE:
        return None
    if skill.platforms and _PLATFORMS.get(sys.platform, sys.platform) not in skill.platforms:
        return f"It is only for {' and '.join(skill.platforms)}."
    missing = [
        choices.replace("|", " or ")
        for choices in skill.programs
        if not any(shutil.which(program, path=path) for program in choices.split("|"))
    ]
    return f"It needs {', '.join(missing)} on the PATH." if missing else None


def decode(data: bytes) -> str:
    """A text file of a skill, with plain line ends."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = None
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Western text has its accents one or two at a time. Longer runs could be any code page.
        if encoding != "utf-16" and not re.search(rb"[\x80-\xff]{3}", data):
            text = data.decode("cp1252", "replace")
    if text is None or "\0" in text:
        raise BrokenSkillError("It is not UTF-8 text: save it as UTF-8.")
    return re.sub(r"\r{1,2}\n|\r", "\n", text) if "\r" in text else text


def _split(text: str) -> tuple[str, str]:
    if not (opening := _OPENING.match(text)):
        if _STRAY_FIELDS.search(text, 0, 2000):
            raise BrokenSkillError("Its frontmatter must come first, after a line of `---`.")
        return "", text.strip()
    start = opening.end()
    closing = _CLOSING.search(text, start) or _INDENTED_CLOSING.search(text, start)
    if not closing:
        raise BrokenSkillError("Its frontmatter is not closed by a line of `---`.")
    if closing.start() - start > _LONGEST_HEADER:
        raise BrokenSkillError(f"Its frontmatter is over {_LONGEST_HEADER:,} characters.")
    return text[start : closing.start()], text[closing.end() :].strip()


def _name(written: str, folder: str) -> str:
    with suppress(BrokenSkillError):
        return check_name(written)
    return check_name(folder.rpartition("/")[2])


def _opening_line(body: str) -> str:
    """The first prose, or failing that the title."""
    lines = [line for line in body[:4000].split("\n") if re.search(r"\w", line)]
    return min(lines, key=lambda line: line.startswith("#"), default="").lstrip("# ")


def _programs(places: list[dict[str, Any]]) -> tuple[str, ...]:
    if "true" in _words(places, "always", lower=True):
        return ()
    needs = _sections(places, "prerequisites", "requires")
    either = "|".join(_words(needs, "anybins"))
    return tuple(filter(None, [*_words(needs, "commands", "bins"), either]))


def _sections(places: list[dict[str, Any]], *keys: str) -> list[dict[str, Any]]:
    return [place[key] for place in places for key in keys if isinstance(place.get(key), dict)]


def _texts(places: list[dict[str, Any]], *keys: str) -> list[str]:
    """One level deep and without repeats, which is what keeps aliases from multiplying."""
    values = [place[key] for place in places for key in keys if key in place]
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(item for item in items if isinstance(item, str) and item not in ("~", "null")))


def _words(places: list[dict[str, Any]], *keys: str, lower: bool = False) -> list[str]:
    line = _line(_texts(places, *keys))
    return list(dict.fromkeys(re.findall(r"[^\s,;，、'\"“”‘’]+", line.lower() if lower else line)))


def _line(texts: Iterable[str]) -> str:
    return " ".join(" ".join(texts).split())[:_LONGEST_TEXT]
