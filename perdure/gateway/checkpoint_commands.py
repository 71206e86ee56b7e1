"""Showing and undoing what turns did to their workspace."""

from collections.abc import Sequence

from sqlalchemy import Connection

from perdure.errors import NotFoundError, UsageError
from perdure.gateway.inbox import Inbox
from perdure.hosts.chores import Diff, Restore
from perdure.schemas.context import Position
from perdure.schemas.tasks import Task
from perdure.schemas.text import event
from perdure.store import checkpoints, forks
from perdure.store import inbox as inbox_rows
from perdure.store.checkpoints import Checkpoint
from perdure.store.sessions import Standing


async def diff(inbox: Inbox, session: Standing, turn: int | None, *, of_all: bool) -> str:
    """Of one turn, by default the last that changed anything."""
    every = await inbox.store.read(checkpoints.of_session, session.root_id)
    in_effect = [each for each in every if not each.undone_at]
    turn = turn or max((each.turn for each in in_effect), default=0)
    chosen = in_effect if of_all else [each for each in every if each.turn == turn]
    chore = Diff(workspace=session.workspace, spans=_spans(chosen))
    text = await inbox.hosts.have_done(chore) if chosen else ""
    return text or f"{_nothing_on_record(inbox)}\n"


async def undo(
    inbox: Inbox, session: Standing, turn: int | None, *, redo: bool, force: bool, key: str | None
) -> str:
    store, mark = inbox.store, f"{'redo' if redo else 'undo'} {session.ref.id} {turn}"
    if await store.read(inbox_rows.repeat_of, session.ref.owner, key, mark):
        return "That has been done.\n"
    await store.write(forks.require_at_rest, session)
    every = [
        each
        for each in await store.read(checkpoints.of_session, session.ref.id)
        if bool(each.undone_at) == redo
    ]
    turn = turn or max(((each.undone_at, each.turn) for each in every if redo), default=(0, 0))[1]
    turn = turn or max((each.turn for each in every), default=0)
    if not (chosen := [each for each in every if each.turn == turn]):
        raise NotFoundError("There is nothing to redo." if redo else _nothing_on_record(inbox))
    report = await _restore(inbox, session, chosen, forwards=redo, force=force)
    news = event(f"The user has {'made again' if redo else 'undone'} what turn {turn} did to files.", report)

    def record(db: Connection) -> None:
        checkpoints.mark(db, session.ref.id, turn, undone=not redo)
        inbox_rows.post(db, session.ref, "note", news, Task(id=""), idempotency_key=key, fingerprint=mark)

    await store.write(record)
    return f"{'Redid' if redo else 'Undid'} turn {turn}.\n{report}"


async def changed_after(inbox: Inbox, session: Standing, cut: Position) -> list[Checkpoint]:
    every = await inbox.store.read(checkpoints.of_session, session.ref.id)
    return [each for each in every if (each.turn, each.last_step) > cut and not each.undone_at]


async def restore_to(inbox: Inbox, session: Standing, cut: Position, *, force: bool) -> str:
    later = await changed_after(inbox, session, cut)
    for each in later:
        if (each.turn, each.first_step) <= cut:
            raise UsageError(
                f"The files were not saved at that message: rewind to {each.turn}.{each.first_step - 1} "
                f"or to {each.turn}.{each.last_step}, or leave out --files."
            )
    if not later:
        return f"{_nothing_on_record(inbox)}\n"
    return await _restore(inbox, session, later, forwards=False, force=force)


def _nothing_on_record(inbox: Inbox) -> str:
    days = inbox.settings.last_valid.checkpoints.keep_days
    return (
        f"No such change to a file is on record. Checkpoints are kept for {days:g} days, if they are enabled."
    )


async def _restore(
    inbox: Inbox, session: Standing, chosen: Sequence[Checkpoint], *, forwards: bool, force: bool
) -> str:
    chore = Restore(workspace=session.workspace, spans=_spans(chosen), forwards=forwards, force=force)
    return await inbox.hosts.have_done(chore)


def _spans(chosen: Sequence[Checkpoint]) -> list[tuple[int, int | None]]:
    return [(each.before, each.after) for each in chosen]
