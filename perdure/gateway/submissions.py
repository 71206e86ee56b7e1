"""Checks a message that has come in, and makes it ready for the inbox."""

import hashlib
import re
import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic_core import to_json

from perdure.environments.shell import UMASK
from perdure.errors import UsageError
from perdure.gateway.images import check_image
from perdure.home import Home
from perdure.hosts.directory import Hosts
from perdure.prompt import system_prompt, with_briefing
from perdure.safety import context_files
from perdure.safety.masking import Masker
from perdure.sandbox.proxying import host_pattern
from perdure.schemas.base import well_formed
from perdure.schemas.chat import Language, Place
from perdure.schemas.messages import Message, UserMessage
from perdure.schemas.records import NewSession, Submission, Workspace
from perdure.schemas.tasks import Goal, Policy, Task
from perdure.schemas.text import event
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings
from perdure.settings.targets import parse_target
from perdure.store.sessions import MAX_NAME_LENGTH

_MAX_GOAL_LENGTH = 4000
_SHELL_WORDS = """if for while until case cd set source export exit command time type eval exec read test true
false shopt ulimit umask pushd let""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Incoming:
    sender: str
    channel: str
    text: str
    session: str | None
    """None begins a new session with a generated name."""
    idempotency_key: str | None
    shell: Mapping[str, str]
    setting_variables: Mapping[str, str] | None = None
    piped_from: int | None = None
    images: Sequence[str] = ()
    model: str | None = None
    """Switches the session to this model."""
    followed: bool = True
    when_busy: Literal["join", "queue"] | None = None
    until: str | None = None
    notify: str | None = None
    hosts: Sequence[str] = ()
    notices: Sequence[str] = ()
    """For the sender, and not the model."""
    received_at: float = field(default_factory=time.time)
    # These are for a message from a chat.
    place: Place | None = None
    group: str | None = None
    """The user that stands for the group, whose session it is."""
    speaker: str = ""
    events: Sequence[str] = ()
    command_prefix: str = "/"
    zone: str | None = None
    """The sender's, by which the model is told the time."""
    # These, like `shell`, matter only if the message begins a session.
    workspace: Path | None = None
    umask: int = UMASK
    instructions: Sequence[str] = ()
    briefing: str = ""
    history: tuple[Message, ...] = ()
    blocked_tools: frozenset[str] = frozenset()

    @property
    def owner(self) -> str:
        return self.group or self.sender

    @property
    def language(self) -> Language | None:
        return self.place.language if self.place else None


def prepare(
    incoming: Incoming, workspace: Workspace, hosts: Hosts, settings: LiveSettings, *, is_new: bool
) -> tuple[Submission, list[str]]:
    """Also what the sender should be warned of."""
    if not (incoming.text.strip() or incoming.images):
        raise UsageError("The message is empty.")
    for what, name in (("session name", incoming.session), ("key for idempotency", incoming.idempotency_key)):
        if name is not None:
            check_name(what, name)
    goal = None if incoming.until is None else _goal(incoming.until, incoming.shell, hosts.has(workspace))
    in_force = settings.for_shell(incoming.setting_variables)  # The masker now knows this shell's keys.
    if is_new:
        check_workspace(hosts.folder_of(workspace), hosts.home, in_force)
    masker = settings.masker_for(incoming.sender)
    text = masker.mask(incoming.text)
    session, warnings = new_session(incoming, workspace, hosts, masker, is_new)
    message = UserMessage(
        content=text,
        speaker=incoming.speaker if incoming.group else "",
        events=(*map(masker.mask, incoming.events), *(event(f"Tell the user: {each}") for each in warnings)),
        piped_from=incoming.piped_from,
        images=tuple(map(check_image, incoming.images)),
        sent=datetime.now()
        .astimezone(ZoneInfo(incoming.zone) if incoming.zone else None)
        .strftime("%a %Y-%m-%d %H:%M %Z"),
        goal=goal.announcement if goal else "",
    )
    usual = "join" if in_force.when_busy == "join" else "answer or queue"
    request = [incoming.session, message.request, message.images, incoming.instructions, incoming.history]
    if text != incoming.text:
        warnings.append(
            "A secret in the message was masked. `perdure credentials set` gives one to commands."
        )
    if is_new and incoming.workspace and not hosts.has(workspace):
        warnings.append(f"No worker runs here, so the workspace is {workspace.path} on {workspace.host}.")
    try:
        allowed = tuple(host_pattern(host) for each in incoming.hosts for host in each.split(","))
    except ValueError as error:
        raise UsageError(f"For --allow, {error}.") from None
    try:
        notify = None if incoming.notify is None else parse_target(incoming.notify, in_force.channels)
    except ValueError as error:
        raise UsageError(f"For --notify, {error}.") from None
    asked = {
        "hosts": allowed,
        "place": incoming.place,
        "zone": incoming.zone,
        "requester": incoming.sender if incoming.group else None,
    }
    submission = Submission(
        task=new_task(settings, incoming.setting_variables, goal).model_copy(update=asked),
        owner=incoming.owner,
        session=session,
        message=message,
        model=incoming.model,
        when_busy="queue"
        if goal or allowed
        else incoming.when_busy or usual,  # These need a turn of their own.
        notify=notify,
        idempotency_key=incoming.idempotency_key,
        fingerprint=hashlib.sha256(to_json(request)).hexdigest(),
    )
    return submission, [*incoming.notices, *warnings]


def new_task(settings: LiveSettings, variables: Mapping[str, str] | None, goal: Goal | None = None) -> Task:
    return Task(
        id=secrets.token_hex(12),
        origin=None if variables is None else settings.origin(variables),
        blocked_tools=settings.for_shell(variables).blocked_tools,
        goal=goal,
    )


def check_workspace(folder: Path | None, home: Home, settings: Settings) -> None:
    if settings.sandbox.enabled and folder and folder.resolve() in (Path("/"), home.path):
        raise UsageError(f"{folder} cannot be a sandbox's workspace: begin in another folder.")


def new_session(
    incoming: Incoming, workspace: Workspace, hosts: Hosts, masker: Masker, is_new: bool
) -> tuple[NewSession, list[str]]:
    unread = context_files.ContextFiles("", None, ())
    files = context_files.load(hosts.home.path, hosts.folder_of(workspace)) if is_new else unread
    session = NewSession(
        name=incoming.session
        or f"{incoming.channel}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}",
        channel=incoming.channel,
        workspace=workspace,
        prompt=with_briefing(
            masker.mask(system_prompt(workspace.path, files, incoming.instructions)), incoming.briefing
        ),
        history=tuple(
            each.model_copy(update={"content": masker.mask(each.content)}) for each in incoming.history
        ),
        policy=Policy(blocked_tools=incoming.blocked_tools),
    )
    return session, list(files.problems)


def _goal(until: str, shell: Mapping[str, str], is_here: bool) -> Goal:
    match = re.fullmatch(
        r"\s*(?:(judge|command)\s*[:：])?\s*(.*?)\s*",
        well_formed(until[: _MAX_GOAL_LENGTH + 100]),
        re.I | re.S,
    )
    assert match is not None
    kind, check = (match[1] or "").lower(), match[2]
    if not 0 < len(check) <= _MAX_GOAL_LENGTH or "\0" in check:
        raise UsageError(
            f"--until takes a command, or `judge: CRITERION`, of 1 to {_MAX_GOAL_LENGTH:,} characters."
        )
    # Run as a command, a sentence would fail for ever, at the price of a model call each time.
    word = check.split()[0]
    is_plain_word = re.fullmatch(r"[\w'’,，。-]+", word) and not word.startswith("'")
    if (
        is_here
        and not kind
        and is_plain_word
        and word not in _SHELL_WORDS
        and not shutil.which(word, path=shell.get("PATH"))
    ):
        raise UsageError(
            f"--until: there is no command {word!r}. Begin with `judge:` to have a model judge it, "
            "or with `command:` if the task is to install it."
        )
    return Goal(kind="judge" if kind == "judge" else "command", check=check)


def check_name(what: str, name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise UsageError(f"A {what} must be 1 to {MAX_NAME_LENGTH} printable characters.")
    return name
