"""What every way in shares: sending a message, following its turn, and stopping it."""

import asyncio
import hashlib
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import to_json

from perdure.bus import Bus
from perdure.environments.local import LocalEnvironment
from perdure.environments.shell import UMASK, command_variables
from perdure.errors import SettingsError, UnavailableError, UsageError
from perdure.gateway.images import check_image
from perdure.gateway.signals import Signals
from perdure.home import Home
from perdure.models.targets import lineup
from perdure.prompt import system_prompt
from perdure.schemas.events import Event, Finished, Notice
from perdure.schemas.messages import Message, UserMessage
from perdure.schemas.records import NewSession, Receipt, Submission, Workspace
from perdure.settings.live import LiveSettings
from perdure.store import inbox, sessions, turns
from perdure.store.database import ConflictError, Store

MAX_NAME_LENGTH = 128
_POLL_SECONDS = 0.5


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
    # These, like `shell`, matter only if the message begins a session.
    workspace: Path | None = None
    umask: int = UMASK
    instructions: Sequence[str] = ()
    history: tuple[Message, ...] = ()


@dataclass
class Inbox:
    home: Home
    settings: LiveSettings
    store: Store
    bus: Bus
    signals: Signals

    async def submit(self, incoming: Incoming) -> Receipt:
        """When this returns, the message is on disk and will be answered."""
        submission = self._submission(incoming)
        variables = incoming.setting_variables
        await self._require_a_model(variables, incoming.sender, incoming.session, incoming.model)
        if incoming.followed:
            self.bus.reserve(submission.id)
        if variables is not None:
            self.settings.remember(submission.id, variables)
        try:
            receipt = await self.store.write(inbox.accept, submission)
        except ConflictError:  # A twin request made the session or used the key. Now we will find it.
            receipt = await self.store.write(inbox.accept, submission)
        if receipt.message_id == submission.id:
            self.signals.send_soon(self.signals.wake(receipt.session))
        return receipt

    async def follow(self, message: Receipt) -> AsyncGenerator[Event | None]:
        """Live events up to and including Finished, with None as a sign of life in quiet spells."""
        with self.bus.listen(message.message_id) as events:
            told: set[str] = set()
            event = await self._from_the_store(message) if events.empty() else None
            while not isinstance(event, Finished):
                yield None if isinstance(event, Notice) and event.text in told else event
                if isinstance(event, Notice):
                    told.add(event.text)
                try:
                    async with asyncio.timeout(_POLL_SECONDS):
                        event = await events.get()
                except TimeoutError:
                    # The turn may be on another process's worker, whose events do not come here.
                    event = await self._from_the_store(message)
            yield event

    async def current(self, owner: str, name: str) -> Receipt:
        return await self.store.read(inbox.current, owner, name)

    async def offer_settings(self, message: Receipt, variables: Mapping[str, str]) -> None:
        """A follower's variables serve a turn that has lost its own to a restart, or is stuck with them."""
        turn = await self.store.read(inbox.turn_of, message)
        stuck = turn and turn.waiting and turn.waiting.settings_could_help
        if stuck or not self.settings.remembers(message.message_id):
            with suppress(SettingsError):  # A shell with no model can still watch.
                await self._require_a_model(variables, message.session.owner, message.session.name)
                self.settings.remember(message.message_id, variables)
        await self.look_again(message)

    async def look_again(self, message: Receipt) -> None:
        """End the wait of a parked turn, now that something has changed."""
        turn = await self.store.read(inbox.turn_of, message)
        if turn and turn.waiting and turn.waiting.settings_could_help:
            if turn.waiting.needs_a_person:  # Or a follower would be told of a wait that is over.
                await self.store.write(turns.set_waiting, turn, None)
            await self.signals.interrupt(message.session, turn.number)

    async def stop(self, message: Receipt) -> None:
        turn = await self.store.write(inbox.request_stop, message)
        if turn and turn.outcome is None:
            self.signals.send_soon(self.signals.interrupt(message.session, turn.number))

    async def delete_session(self, owner: str, name: str) -> None:
        session = await self.store.read(sessions.get, owner, name)
        workspace = await self.store.read(sessions.workspace, session.id)
        assert workspace is not None
        environment = LocalEnvironment(self.home.spool, session.id, workspace)
        turn = await self.store.write(inbox.stop_all, session.id)
        # Commands go before the rows do: after a crash in between, deleting again finishes the job.
        await environment.erase()
        await self.store.write(sessions.remove, session.id)
        await self.store.flush_deleted()
        if turn:
            self.signals.send_soon(self.signals.interrupt(session, turn.number))

    async def _require_a_model(
        self, variables: Mapping[str, str] | None, owner: str, session: str | None, model: str | None = None
    ) -> None:
        """Refuse now what could not run."""
        if session and not model:
            model = await self.store.read(sessions.model_of, owner, session)
        lineup(self.settings.for_shell(variables), model)

    async def _from_the_store(self, message: Receipt) -> Event | None:
        try:
            turn = await self.store.read(inbox.turn_of, message)
        except UnavailableError as error:
            return Notice(message_id=message.message_id, text=f"{error} The turn waits for it.")
        if turn and turn.outcome:
            return Finished.of(turn)
        if turn and turn.waiting:
            return Notice(
                message_id=message.message_id, text=turn.waiting.text, waiting_for=turn.waiting.reason
            )
        if self.signals.are_failing:
            return Notice(
                message_id=message.message_id, text="Temporal does not answer. The turn waits for it."
            )
        return None

    def _submission(self, incoming: Incoming) -> Submission:
        if not (incoming.text.strip() or incoming.images):
            raise UsageError("The message is empty.")
        for what, name in (
            ("session name", incoming.session),
            ("key for idempotency", incoming.idempotency_key),
        ):
            if name is not None:
                check_name(what, name)
        folder = incoming.workspace or self.home.workspaces / incoming.sender
        if incoming.workspace is None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        images = tuple(map(check_image, incoming.images))
        message = UserMessage(
            content=incoming.text,
            piped_from=incoming.piped_from,
            images=images,
            sent=time.strftime("%a %Y-%m-%d %H:%M %Z"),
        )
        variables = incoming.setting_variables
        request = [incoming.session, message.content, images, incoming.instructions, incoming.history]
        session = NewSession(
            name=incoming.session
            or f"{incoming.channel}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}",
            channel=incoming.channel,
            workspace=Workspace(
                path=str(folder),
                host=socket.gethostname(),
                variables=command_variables(incoming.shell),
                umask=incoming.umask,
            ),
            prompt=system_prompt(str(folder), incoming.instructions),
            history=incoming.history,
        )
        return Submission(
            id=secrets.token_hex(12),
            sender=incoming.sender,
            session=session,
            message=message,
            model=incoming.model,
            origin=None if variables is None else self.settings.origin(variables),
            idempotency_key=incoming.idempotency_key,
            fingerprint=hashlib.sha256(to_json(request)).hexdigest(),
        )


def check_name(what: str, name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise UsageError(f"A {what} must be 1 to {MAX_NAME_LENGTH} printable characters.")
    return name
