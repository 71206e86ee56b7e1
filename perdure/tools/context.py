"""What a running tool can reach."""

import gzip
import hashlib
import io
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, cast

from perdure.context import view
from perdure.environments.base import Environment
from perdure.errors import CheckpointError, PerdureError, ToolError, UnavailableError
from perdure.hosts.directory import Hosts
from perdure.library.shelf import Library
from perdure.safety.masking import Masker
from perdure.sandbox.boundary import Confinement
from perdure.schemas.context import Step
from perdure.schemas.control import StepKey
from perdure.schemas.documents import Source
from perdure.schemas.records import Intent
from perdure.schemas.tasks import Task
from perdure.settings.live import LiveSettings
from perdure.settings.options import Settings
from perdure.side_work import SideWork
from perdure.store import contexts, ledger, transcript
from perdure.store.database import Store
from perdure.store.sessions import Standing


@dataclass
class ToolContext:
    key: StepKey
    environment: Environment
    output_limit: int
    """Characters of a result that the model is shown."""
    store: Store
    intent: Intent | None
    """The ledger's entry for this call, once there is one."""
    session: Standing
    task: Task
    settings: Settings
    library: Library
    side_work: SideWork
    live: LiveSettings
    hosts: Hosts
    is_checkpointed: bool = False
    confinement: Confinement | None = None

    @property
    def masker(self) -> Masker:
        return self.live.masker_for(self.session.ref.owner)

    @property
    def search_path(self) -> str | None:
        return self.session.workspace.variables.get("PATH")

    @property
    def call_id(self) -> str:
        """The same at every attempt."""
        return hashlib.sha256(f"{self.key.session} {self.key.label}".encode()).hexdigest()[:16]

    @property
    def source(self) -> Source:
        """Of a document that the call writes."""
        cite = f"{self.session.ref.name} {self.key.turn}.{self.key.step}"
        return Source(author="agent", by="turn", change=self.call_id[:12], cites=(cite,))

    async def recent_steps(self) -> list[Step]:
        """Of this turn and the three before it."""
        start = max(0, self.key.turn - 3), 0
        return await self.store.read(transcript.steps, self.key.session, start, self.key.position)

    def confine(self, confinement: Confinement) -> None:
        self.confinement, self.environment = confinement, self.environment.confined(confinement)

    async def before_writing(self, path: str) -> None:
        """A file that snapshots pass over, such as a git-ignored one, is kept from here on."""
        if self.is_checkpointed:
            with suppress(CheckpointError):  # The turn's first snapshot has told the user of it.
                await self.environment.keep_in_history(path)

    async def intend(self, prepare: Callable[[], Awaitable[Intent]]) -> Intent:
        """Prepare an effect and put it in the ledger, unless another attempt at this call has.

        Every attempt gets the same intent back, and goes on to carry that one out.
        """
        if self.intent is None:
            self.intent = await self._claim(prepare)
        return self.intent

    async def _claim(self, prepare: Callable[[], Awaitable[Intent]]) -> Intent:
        try:
            mine = await prepare()
        except (ToolError, OSError):
            # The cause may be that a rival attempt has just made the change.
            if rival := await self.store.read(ledger.intent, self.key):
                return rival
            raise
        winner = await self.store.write(ledger.claim, self.key, mine)
        if winner != mine:
            await self.environment.discard(mine)
        if winner is None:
            raise ToolError("The call was stopped before it ran.")
        return winner

    async def saved_output(self, name: str) -> IO[bytes]:
        """The whole of an earlier result that was cut or compacted away, or of the conversation."""
        session = self.key.session
        if name == view.HISTORY_PATH:
            steps = await self.store.read(transcript.steps, session, end=self.key.position)
            dropped = (await self.store.read(contexts.load, session))[1].dropped_turns
            return io.BytesIO(
                view.as_text(step for step in steps if step.position[0] not in dropped).encode()
            )
        if label := re.fullmatch(view.SAVED_OUTPUT_PREFIX + r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", name):
            if gzipped := await self.store.read(ledger.blob, session, name):
                return cast(IO[bytes], gzip.open(io.BytesIO(gzipped)))
            turn, step, call = map(int, label.groups())
            key = StepKey(session=session, turn=turn, step=step, call=call)
            for result in (await self.store.read(transcript.reply_and_result, key))[1:]:
                return io.BytesIO(result.content.encode())
        raise ToolError(f"This session has no saved output named {name!r}.")


@contextmanager
def refusals_are_results() -> Iterator[None]:
    """For code that commands share, whose errors are worded for whoever asked."""
    try:
        yield
    except UnavailableError:
        raise
    except (PerdureError, ValueError) as error:
        raise ToolError(str(error)) from None
