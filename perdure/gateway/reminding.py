"""Adds to a message, before its turn, what the library has that bears on it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from perdure.errors import UsageError
from perdure.gateway.submissions import Incoming
from perdure.hosts.directory import Hosts
from perdure.library import briefing, renewing
from perdure.library.shelf import Library, Shelf, Shelved
from perdure.memory_providers.outside import OutsideMemory
from perdure.safety.scanner import scan
from perdure.schemas.records import Workspace
from perdure.schemas.text import event
from perdure.settings.live import LiveSettings
from perdure.store import contexts
from perdure.store.sessions import Standing


class Reminder(NamedTuple):
    briefing: str = ""
    """For the prompt of a session that the message begins."""
    events: tuple[str, ...] = ()
    invoked: Shelved | None = None


@dataclass
class Reminding:
    hosts: Hosts
    library: Library
    live: LiveSettings
    outside: OutsideMemory
    _told: LRUCache[tuple[str, int, str], bool] = field(default_factory=lambda: LRUCache(50_000))

    async def of(
        self, incoming: Incoming, session: Standing | None, workspace: Workspace, generation: int
    ) -> Reminder:
        command = re.match(r"\s*[/!／]([\w-]{1,64})(\s|$)", incoming.text)
        if session is None or command:  # Otherwise a look at the files every few seconds is enough.
            generation = await self.library.mirror.sync_for(incoming.owner)
        has_provider = self.live.has_memory_provider
        if not (generation or has_provider):
            return Reminder()
        settings, mask = (
            self.live.for_shell(incoming.setting_variables),
            self.live.masker_for(incoming.owner).mask,
        )
        shelf = await self.library.shelf(incoming.owner, generation)
        path = self.hosts.search_path(workspace)
        store, typed = self.library.store, incoming.text[: incoming.piped_from]
        if session is None:
            prompt = opening = mask(briefing.for_prompt(shelf, settings, path))
        elif not session.parent_id and await store.glance(renewing.is_due, session.ref.id):
            renewed = mask(briefing.for_prompt(shelf, settings, path))
            prompt, opening = await store.write(renewing.after_a_quiet_spell, session.ref.id, renewed), ""
        else:
            prompt, opening = await store.glance(contexts.prompt_of, session.ref.id), ""

        def is_news(line: str) -> bool:
            if session is None:
                return mask(line) not in prompt
            key = session.ref.id, session.context_version, line
            is_told = key in self._told
            self._told[key] = True
            return not is_told and mask(line) not in prompt

        events = briefing.for_message(shelf, settings, typed, path, is_news)
        if has_provider and settings.memory.recall:
            found = await self.outside.prefetch(incoming.owner, mask(typed))
            if lines := "".join(line for each in found if not scan(each) and is_news(line := f"\n- {each}")):
                events.append(event(briefing.RECALLED, lines.strip()))
        if invoked := _invoked(shelf, command and command[1], path):
            told = briefing.instructions(invoked, await self.hosts.home_of(workspace))
            events = [each for each in events if briefing.OFFERED not in each]
            events.append(f"{event('The user has invoked this skill. Follow it.')}\n{told}")
        return Reminder(opening, tuple(events), invoked)


def _invoked(shelf: Shelf, name: str | None, path: str | None) -> Shelved | None:
    if not (name and (found := shelf.skill(name))):
        return None
    if why := found.problem or shelf.unmet(found, path):
        raise UsageError(f"The skill {found.skill.name} cannot be used here. {why}")
    return found
