"""Takes each conversation's arrivals in order, and turns each into a reply or a message in the inbox."""

import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import regex
from cachetools import TTLCache
from sqlalchemy import Connection

from perdure import prompt
from perdure.errors import ForbiddenError, PerdureError, SettingsError, UnavailableError, UsageError
from perdure.gateway import commands, phrases
from perdure.gateway.channels.base import Profile
from perdure.gateway.chat import access, wording
from perdure.gateway.chat.line import Line
from perdure.gateway.chat.presenter import Presenter
from perdure.gateway.chat.reading import Reader
from perdure.gateway.inbox import Inbox
from perdure.gateway.phrases import Phrase
from perdure.gateway.submissions import Incoming
from perdure.hosts.chores import SaveFile
from perdure.scheduling import defining
from perdure.schemas.chat import Inbound, Language, Place
from perdure.schemas.parcels import Say
from perdure.schemas.records import Turn, Workspace
from perdure.schemas.rights import User
from perdure.store import accounts, arrivals, chats, job_news, outbox, sessions, turns, users
from perdure.store import inbox as inbox_rows
from perdure.store.arrivals import AlreadySettledError, Arrival
from perdure.store.database import ConflictError

logger = logging.getLogger(__name__)

MAX_IN_LINE = 1000
_STRANGERS_ARE_TOLD_EVERY = 600
_WRONG_CODES_ANSWERED = 5


@dataclass
class _Case:
    """An arrival, with what is known of its conversation."""

    arrival: Arrival
    message: Inbound
    chat: chats.Chat

    @property
    def place(self) -> Place:
        return self.message.place

    def say(self, phrase: Phrase, **facts: object) -> str:
        return phrase.say(self.place.language, **facts)


class Reception:
    def __init__(self, line: Line, inbox: Inbox, reader: Reader, presenter: Presenter) -> None:
        self._line = line
        self._inbox = inbox
        self._store = inbox.store
        self._reader = reader
        self._presenter = presenter
        self._turned_away: TTLCache[tuple[str, str], bool] = TTLCache(10_000, _STRANGERS_ARE_TOLD_EVERY)
        self._codes_tried: TTLCache[str, int] = TTLCache(10_000, _STRANGERS_ARE_TOLD_EVERY)
        self._held_up: TTLCache[str, bool] = TTLCache(10_000, 3600)

    async def work_through(self, conversation: str) -> None:
        while case := await self._store.read(self._next, conversation):
            if not await self._settings_are_sound(case):
                return
            try:
                await self._handle_or_explain(case)
            except (AlreadySettledError, ConflictError):  # The sweep comes back to whatever is left.
                return

    async def _settings_are_sound(self, case: _Case) -> bool:
        """If not, the message is kept: the edit that broke them may have been to shut someone out."""
        try:
            options = self._inbox.settings.current().channels.on().get(self._line.name)
        except SettingsError:
            is_lasting = time.time() - case.arrival.received_at > 3  # Or the file was only half saved.
            if is_lasting and case.place.conversation not in self._held_up:
                self._held_up[case.place.conversation] = True
                await self._line.remark(case.place, case.say(phrases.KEPT_FOR_LATER))
            return False
        self._line.options = options or self._line.options
        return options is not None

    def _next(self, db: Connection, conversation: str) -> _Case | None:
        if not (arrival := arrivals.next_in(db, conversation)):
            return None
        message, chat = arrival.message, chats.of(db, arrival.message.place)
        language = self._language(message, chat)
        place = message.place.model_copy(update={"language": language})
        return _Case(arrival, message.model_copy(update={"place": place}), chat._replace(language=language))

    def _language(self, message: Inbound, chat: chats.Chat) -> Language:
        if (chosen := self._line.options.language) != "auto":
            return chosen
        prose = "" if commands.words_of(message.text) else message.text[:1000]
        if regex.search(r"\p{Han}", prose):
            return "en" if regex.search(r"[\p{Hiragana}\p{Katakana}]", prose) else "zh"
        # "ok" or a file's name says nothing of it.
        is_english = regex.search(r"[A-Za-z]+,? [A-Za-z]", prose)
        return "en" if is_english else chat.language or ("en" if self._line.name == "slack" else "zh")

    async def _handle_or_explain(self, case: _Case) -> None:
        try:
            await self._handle(case)
        except (UnavailableError, AlreadySettledError, ConflictError):
            raise
        except Exception as error:
            why = self._inbox.settings.masker.mask(_explanation(case, error))
            await self._store.write(_settle_at_last, case, wording.literal(why))

    async def _handle(self, case: _Case) -> None:
        message, words = case.message, commands.words_of(case.message.text) or []
        if words[:1] == ["link"] and len(words) == 2:  # A stranger's, as a rule.
            tried = self._codes_tried[message.sender] = self._codes_tried.get(message.sender, 0) + 1
            if tried > _WRONG_CODES_ANSWERED:
                await self._store.write(arrivals.settle, case.arrival)
            else:
                await self._store.write(_link, case, words[1])
        elif not (account := await access.admit(self._line, self._reader, message)):
            await self._turn_away(case, None)
        elif account.user.disabled:
            await self._turn_away(case, phrases.DISABLED)
        elif case.place.is_group and (await self._group_user(case.place)).disabled:
            await self._turn_away(case, phrases.GROUP_DISABLED)
        elif message.unsupported and not (message.text.strip() or message.attachments):
            reply = case.say(phrases.UNSUPPORTED, kind=message.unsupported[:40])
            await self._store.write(_settle, case, wording.literal(reply))
        else:
            if not (case.place.is_group or account.direct_chat):
                await self._store.write(accounts.note_direct_chat, message.sender, case.place)
            await self._serve(case, account.user.name, words)

    async def _serve(self, case: _Case, user: str, words: list[str]) -> None:
        if not words:
            self._presenter.mark_seen(case.place)
        incoming = await self._incoming(case, user)
        if words[:1] == ["choose"] and len(words) == 3:  # A question's button.
            await self._require_open_question(case, incoming, words[1])
            await self._submit(case, replace(incoming, text=words[2], when_busy="join"))
        elif answer := await commands.answer(
            self._inbox, incoming, lambda db: arrivals.settle(db, case.arrival)
        ):
            await self._reply(case, incoming, answer)
        else:
            await self._submit(case, *await self._with_surroundings(case, incoming))

    async def _turn_away(self, case: _Case, why: Phrase | None) -> None:
        """Told only now and then, so that a stranger cannot make the bot talk without end."""
        sender = case.message.sender
        if (sender, case.place.chat) in self._turned_away:
            await self._store.write(arrivals.settle, case.arrival)
            return
        name = await self._reader.name_of(sender)

        def refuse(db: Connection) -> None:
            request = None if why else accounts.ask_to_pair(db, case.place, sender, name)
            phrase = why or (phrases.PAIR if request else phrases.NO_ROOM_TO_PAIR)
            _settle(db, case, case.say(phrase, code=request and request.code))

        await self._store.write(refuse)
        self._turned_away[sender, case.place.chat] = True

    async def _group_user(self, place: Place) -> User:
        known = await self._store.read(users.find, accounts.group_user_name(place))
        return known or await self._store.write(accounts.group_user, place)

    async def _incoming(self, case: _Case, user: str) -> Incoming:
        place, sender = case.place, case.message.sender
        profile = await self._reader.profile_of(sender) or Profile(sender)
        return Incoming(
            sender=user,
            group=accounts.group_user_name(place) if place.is_group else None,
            speaker=profile.name,
            zone=profile.zone or defining.usual_zone(self._inbox.settings.last_valid, place),
            channel=place.channel,
            place=place,
            command_prefix=self._line.traits.command_prefix,
            text=case.message.text,
            session=case.chat.session_name,
            idempotency_key=case.arrival.id,
            received_at=case.arrival.received_at,
            shell=os.environ,
            instructions=[prompt.for_chat(place)],
        )

    async def _require_open_question(self, case: _Case, incoming: Incoming, question: str) -> None:
        session = await self._store.read(sessions.find, incoming.owner, case.chat.session_name)
        turn = await self._store.read(turns.open_turn, session.id) if session else None
        if not (turn and turn.waiting and wording.question_id(turn.waiting) == question):
            raise UsageError(case.say(phrases.QUESTION_IS_OVER))
        if (turn.task.requester or incoming.owner) != incoming.sender:
            raise ForbiddenError(case.say(phrases.NOT_YOUR_QUESTION))

    async def _reply(self, case: _Case, incoming: Incoming, answer: commands.Answer) -> None:
        text = (wording.verbatim if answer.is_verbatim else wording.literal)(answer.text)
        session = await self._store.read(sessions.find, incoming.owner, case.chat.session_name)
        if answer.starts_afresh:
            case.chat = case.chat._replace(
                fresh_starts=case.chat.fresh_starts + 1, heard_until=case.place.sent_at, told_until=0
            )
        await self._store.write(
            _settle_at_last, case, text if answer.is_news_in_chat else None, session.id if session else None
        )
        if session:
            self._presenter.spoken_to(session.id)

    async def _with_surroundings(self, case: _Case, incoming: Incoming) -> tuple[Incoming, str | None]:
        """Also what to tell the sender now."""

        def look(db: Connection) -> tuple[Workspace | None, int, Turn | None, list[tuple[float, str]]]:
            delivered = job_news.recent_results(db, case.message, case.chat.told_until)
            session = sessions.find(db, incoming.owner, case.chat.session_name)
            if not (session and (workspace := sessions.workspace(db, session.id))):
                return None, 0, None, delivered
            in_line = inbox_rows.count(db, session.id, "join", "queue")
            return workspace, in_line, turns.open_turn(db, session.id), delivered

        workspace, in_line, turn, delivered = await self._store.read(look)
        if in_line >= MAX_IN_LINE:
            raise UsageError(case.say(phrases.TOO_MANY, count=in_line))

        async def save(name: str, data: bytes) -> str:
            where = workspace or await self._inbox.workspace_for(incoming)
            chore = SaveFile(workspace=where, name=f"attachments/{case.arrival.id[:8]}/{name}", data=data)
            return await self._inbox.hosts.have_done(chore)

        reading = await self._reader.read(case.message, case.chat.heard_until, save)
        case.chat = case.chat._replace(
            heard_until=max(case.chat.heard_until, case.place.sent_at),
            told_until=delivered[-1][0] if delivered else case.chat.told_until,
        )
        text = incoming.text if incoming.text.strip() else "[The message has no words of its own.]"
        events = [*(news for _, news in delivered), *reading.events]
        notice = case.say(phrases.BEHIND_A_WAIT) if turn and _holds_up(turn, incoming) else None
        return replace(incoming, text=text, events=events, images=reading.images), notice

    async def _submit(self, case: _Case, incoming: Incoming, notice: str | None = None) -> None:
        # Settled in the inbox's own transaction, so the key has nothing left to guard.
        once = replace(incoming, idempotency_key=None)
        self._presenter.expect(
            await self._inbox.submit(once, lambda db: _settle(db, case, notice)), case.place
        )


def _holds_up(turn: Turn, incoming: Incoming) -> bool:
    """It waits for a person, which may take days, and this is not its answer."""
    is_own = (turn.task.requester or incoming.owner) == incoming.sender
    waiting = turn.waiting
    return bool(waiting and waiting.needs_a_person and not (is_own and waiting.reason == "question"))


def _explanation(case: _Case, error: Exception) -> str:
    if isinstance(error, SettingsError):  # Its text is for whoever has the settings.
        logger.warning("A message in %s was not taken: %s", case.place.target, error)
        return case.say(phrases.NOT_SET_UP)
    if isinstance(error, PerdureError):  # Those from deeper down are in English.
        return case.say(phrases.NOT_DONE, why=error) if str(error).isascii() else str(error)
    logger.error("A message in %s could not be handled", case.place.target, exc_info=error)
    return case.say(phrases.BROKEN)


def _settle(db: Connection, case: _Case, reply: str | None = None) -> None:
    arrivals.settle(db, case.arrival)
    _reply(db, case, reply)


def _settle_at_last(db: Connection, case: _Case, reply: str | None, session_id: str | None = None) -> None:
    """A command may have settled it already, with its effect. The reply's id keeps that from doubling."""
    with suppress(AlreadySettledError):
        arrivals.settle(db, case.arrival)
    _reply(db, case, reply, session_id)


def _reply(db: Connection, case: _Case, reply: str | None, session_id: str | None = None) -> None:
    chats.save(db, case.chat)
    if reply:
        outbox.add(db, case.arrival.id, Say(place=case.place, markdown=reply), session_id)


def _link(db: Connection, case: _Case, code: str) -> None:
    if case.place.is_group:  # Everyone there has seen it.
        users.redeem_link_code(db, code)
        reply = case.say(phrases.LINK_IN_PRIVATE)
    elif user := accounts.link(db, case.place.channel, case.message.sender, code):
        accounts.note_direct_chat(db, case.message.sender, case.place)
        reply = case.say(phrases.LINKED, user=user.name)
    else:
        reply = case.say(phrases.BAD_LINK_CODE)
    _settle(db, case, wording.literal(reply))
