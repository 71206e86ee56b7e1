"""The memories and skills as they stand, read once for each change."""

import asyncio
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple, NoReturn

from cachetools import TTLCache
from sqlalchemy import Connection

from perdure.errors import UnavailableError
from perdure.home import Home
from perdure.library import entries, layout
from perdure.library.entries import Entry
from perdure.library.matching import Matcher
from perdure.library.mirror import Mirror
from perdure.safety.scanner import scan
from perdure.schemas.documents import EVERYONE, Source
from perdure.skills import format as skill_format
from perdure.skills.format import BrokenSkillError, Skill
from perdure.store import documents, notes, skill_uses
from perdure.store.database import Store
from perdure.store.documents import Document

_PROGRAMS_ARE_LOOKED_FOR_EVERY = 5


class Remembered(NamedTuple):
    document: Document
    entry: Entry
    problem: str | None
    """Why the model is never shown it."""
    source: Source | None = None
    """None for what a person wrote."""

    @property
    def is_agents(self) -> bool:
        return self.source is not None


class Shelved(NamedTuple):
    document: Document
    skill: Skill
    problem: str | None
    """Why it is broken."""

    @property
    def is_offered(self) -> bool:
        return not self.problem and self.document.state != "archived"


Parsed = Skill | list[tuple[Entry, str | None]] | str
"""A text says why it could not be read."""


class _Facts(NamedTuple):
    documents: list[Document]
    unread: dict[Document, bytes]
    uses: dict[str, int]
    notes: dict[str, dict[str, Source]]


class Shelf:
    """All that one scope may see, and nothing else."""

    def __init__(self, scope: str, found: list[tuple[Document, Parsed]], facts: _Facts) -> None:
        self.scope = scope
        self.memories: list[Remembered] = []
        self.skills: list[Shelved] = []
        self.uses = facts.uses
        self._unmet: TTLCache[tuple[str, str | None], str | None] = TTLCache(
            10_000, _PROGRAMS_ARE_LOOKED_FOR_EVERY
        )
        self._by_name: dict[str, Shelved] = {}
        # A person's skill keeps its name, whatever the agent writes.
        for document, parsed in sorted(found, key=lambda each: each[0].author != "person"):
            if document.kind == "skill":
                self._shelve(document, parsed)
            elif isinstance(parsed, list):
                self.memories += [
                    Remembered(
                        document, entry, problem, facts.notes[document.id].get(entries.key_of(entry.text))
                    )
                    for entry, problem in parsed
                ]
            else:
                self.memories.append(Remembered(document, Entry(document.path, range(0)), str(parsed)))

    def _shelve(self, document: Document, parsed: Parsed) -> None:
        if not isinstance(parsed, Skill):
            name = layout.folder_of(document.path).rpartition("/")[2]
            self.skills.append(Shelved(document, Skill(name, "", ""), str(parsed)))
            return
        first = self._by_name.setdefault(parsed.name, new := Shelved(document, parsed, None))
        self.skills.append(
            new if first is new else new._replace(problem=f"{first.document.path} has the same name.")
        )

    def skill(self, name: str) -> Shelved | None:
        """With its category, or a broken one's folder, will do."""
        typed = name.strip().rstrip("/").rpartition("/")[2]
        try:
            plain = skill_format.check_name(typed)
        except BrokenSkillError:
            plain = typed
        by_folder = (
            each for each in self.skills if layout.folder_of(each.document.path).endswith(f"/{typed}")
        )
        return self._by_name.get(plain) or next(by_folder, None)

    def unmet(self, shelved: Shelved, path: str | None) -> str | None:
        if (key := (shelved.document.id, path)) not in self._unmet:
            self._unmet[key] = why = skill_format.unmet(shelved.skill, path)
            return why
        return self._unmet.get(key)

    def skills_about(self, query: str, *, is_strong: bool = False) -> list[Shelved]:
        found = (self.skills[number] for number in self._skill_matcher.best(query, is_strong=is_strong))
        return [each for each in found if each.is_offered]

    def memories_about(self, query: str, *, is_strong: bool = False) -> list[Remembered]:
        found = (self.memories[number] for number in self._memory_matcher.best(query, is_strong=is_strong))
        return [each for each in found if not each.problem]

    @cached_property
    def _skill_matcher(self) -> Matcher:
        about = (each.skill for each in self.skills)
        return Matcher(
            [f"{each.name.replace('-', ' ')} {each.description} {each.keywords}" for each in about]
        )

    @cached_property
    def _memory_matcher(self) -> Matcher:
        return Matcher([each.entry.text for each in self.memories])


class Library:
    def __init__(self, home: Home, store: Store) -> None:
        self.home = home
        self.store = store
        self.mirror = Mirror(home, store)
        self._generation = 0
        self._shelves: dict[str, Shelf] = {}
        self._parsed: dict[str, tuple[str | None, Parsed]] = {}
        """By path, with its digest."""

    async def sync(self, *, is_deep: bool = False) -> int:
        return await self.mirror.sync(is_deep=is_deep)

    async def keep_mirrored(self) -> NoReturn:
        """For one of several homes. A skill's other files must reach the rest before anyone asks for them."""
        while True:
            with suppress(UnavailableError, OSError):
                await self.sync(is_deep=True)
            await asyncio.sleep(self.mirror.pause_between_looks)

    async def fresh(self, scope: str, *, is_deep: bool = False) -> Shelf:
        """With every edit to the files up to now."""
        return await self.shelf(
            scope, await (self.sync(is_deep=True) if is_deep else self.mirror.sync_for(scope))
        )

    async def shelf(self, scope: str, generation: int) -> Shelf:
        if generation > self._generation:
            self._generation, self._shelves = generation, {}
        if (shelf := (shelves := self._shelves).get(scope)) is None:
            facts = await self.store.read(self._load, scope) if generation else _Facts([], {}, {}, {})
            if facts.unread:
                self._parsed |= await asyncio.to_thread(lambda: dict(map(_parse, facts.unread.items())))
            found = [(each, self._parsed[each.path][1]) for each in facts.documents]
            shelf = shelves[scope] = Shelf(scope, found, facts)
        return shelf

    def _load(self, db: Connection, scope: str) -> _Facts:
        known = [
            d for d in documents.of_kinds(db, ["memory", "user", "skill"], [EVERYONE, scope]) if d.digest
        ]
        new = [each for each in known if self._parsed.get(each.path, [None])[0] != each.digest]
        return _Facts(
            known,
            {each: documents.content(db, each) or b"" for each in new},
            {document_id: each.outcomes.total() for document_id, each in skill_uses.by_skill(db).items()},
            {each.id: notes.of(db, each.id) for each in known if each.kind != "skill"},
        )


def _parse(item: tuple[Document, bytes]) -> tuple[str, tuple[str | None, Parsed]]:
    document, data = item
    parsed: Parsed
    try:
        if document.kind == "skill":
            parsed = skill_format.parse(data, layout.folder_of(document.path))
            if finding := scan(parsed.description):  # That much goes into every prompt.
                parsed = f"Its description was blocked. {finding}"
        else:
            parsed = [(each, _scanned(each.text)) for each in entries.split(skill_format.decode(data))]
    except BrokenSkillError as error:
        parsed = str(error)
    return document.path, (document.digest, parsed)


_scanned = lru_cache(20_000)(scan)
