"""A document's path in the home says what it is, and whose."""

from typing import Literal

from perdure.schemas.documents import EVERYONE, Kind
from perdure.store.sessions import OWNER

LEARNT = "skills/learnt"
"""Holds a folder for each scope. Every other skill is everyone's."""

MemoryKind = Literal["memory", "user"]
_MEMORIES: dict[str, MemoryKind] = {"memory.md": "memory", "user.md": "user"}


def classify(path: str) -> tuple[Kind, str] | None:
    """Its kind and scope. None for a file that is no document."""
    match path.lower().split("/"):
        case ["soul.md"]:
            return "soul", EVERYONE
        case ["memories", "shared.md"]:
            return "memory", EVERYONE
        case ["memories", name] if name in _MEMORIES:
            return _MEMORIES[name], OWNER
        case ["memories", scope, name] if name in _MEMORIES and scope != EVERYONE:
            return _MEMORIES[name], scope
        case ["skills", "learnt", scope, _, *rest] if rest and scope != EVERYONE:
            return "skill" if rest == ["skill.md"] else "attachment", scope
        case ["skills", first, *_, name] if first != "learnt":
            return "skill" if name == "skill.md" else "attachment", EVERYONE
        case ["knowledge", "shared", _, *_]:
            return "knowledge", EVERYONE
        case ["knowledge", _, *_]:
            return "knowledge", OWNER
    return None


def memory_path(scope: str, kind: MemoryKind) -> str:
    if scope == EVERYONE:
        return "memories/SHARED.md"
    return f"memories/{'' if scope == OWNER else f'{scope}/'}{kind.upper()}.md"


def learnt_path(scope: str, name: str) -> str:
    return f"{LEARNT}/{scope}/{name}/SKILL.md"


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def is_seen_by(path: str, scope: str) -> bool:
    return (classify(path) or (None, None))[1] in (EVERYONE, scope)
