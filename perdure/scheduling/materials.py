"""What a run is given: skills, and a heartbeat's checklist."""

import re
from collections.abc import Sequence

from perdure.errors import NotFoundError, UsageError
from perdure.hosts.chores import ReadNotes
from perdure.hosts.directory import Hosts
from perdure.library import catalogue
from perdure.library.shelf import Shelf, Shelved
from perdure.schemas.records import Workspace

CHECKLIST = "HEARTBEAT.md"
# A heading, a rule, a ticked item, or a bullet with nothing after it.
_NOTHING_TO_DO = re.compile(r"\s*(#+(\s.*)?|[-*_=]{3,}|([-*+]|\d+[.)])\s*(\[[xX]\].*|\[ ?\])?)?\s*")


def skills(shelf: Shelf, names: Sequence[str]) -> list[Shelved]:
    try:
        found = [catalogue.named(shelf, name) for name in names]
    except NotFoundError as error:
        raise UsageError(str(error)) from None
    for each in found:
        if each.problem:
            raise UsageError(f"The skill {each.skill.name} is broken. {each.problem}")
    return found


async def checklist(hosts: Hosts, workspace: Workspace) -> str:
    """Empty if there is nothing on it."""
    text = await hosts.have_done(ReadNotes(workspace=workspace, name=CHECKLIST))
    text = re.sub(r"<!--.*?(-->|\Z)", "", text, flags=re.DOTALL).strip()
    return "" if all(map(_NOTHING_TO_DO.fullmatch, text.splitlines())) else text
