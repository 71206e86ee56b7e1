"""Gathers what comes with a message: what it quotes, its files, and the discussion around it."""

import asyncio
import base64
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import filetype
from cachetools import LRUCache, TTLCache

from perdure import timing
from perdure.errors import PerdureError, ToolError, UnavailableError, UsageError
from perdure.gateway.channels.base import Channel, ChannelError, Profile, RefusedError
from perdure.schemas.chat import Attachment, Inbound, Place, Remark
from perdure.schemas.text import clip, event
from perdure.task_tree import one_line

MAX_ATTACHMENTS = 10
_REMARKS = 30
_REMARK_CHARACTERS = 400
_QUOTE_CHARACTERS = 4000
_DOCUMENT_CHARACTERS = 8000
_MAX_IMAGE_BYTES = 3_750_000
"""As base64, that is the 5 MB that Anthropic takes."""
_LOOKUP_SECONDS = 5
_DOWNLOAD_SECONDS = 120

Save = Callable[[str, bytes], Awaitable[str]]
"""Puts a file by that name into the workspace, and returns its path."""


@dataclass
class Reading:
    events: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)


class Reader:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._profiles: TTLCache[str, Profile] = TTLCache(10_000, 3600)
        self._unavailable: TTLCache[str, bool] = TTLCache(10_000, 3)
        self._overheard: LRUCache[str, deque[tuple[str, Remark]]] = LRUCache(1000)

    def overhear(self, message: Inbound) -> None:
        """In memory only, for when the platform will not give its history."""
        place = message.place
        remark = Remark(
            sender=message.sender, text=clip(message.text, _REMARK_CHARACTERS), sent_at=place.sent_at
        )
        heard = self._overheard.setdefault(place.chat, deque(maxlen=_REMARKS * 3))
        if (entry := (_thread_of(place), remark)) not in heard:
            heard.append(entry)

    async def profile_of(self, account: str) -> Profile | None:
        """None if the platform cannot be asked now."""
        if (profile := self._profiles.get(account)) or account in self._unavailable:
            return profile
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                profile = await self._channel.profile_of(account)
        except RefusedError:  # For want of a scope, as a rule.
            if self._channel.traits.has_guests:  # Not kept, so that granting it helps at once.
                return Profile(account, is_guest=True)
            profile = Profile(account)
        except (ChannelError, TimeoutError):
            self._unavailable[account] = True
            return None
        return self._keep(account, profile)

    def _keep(self, account: str, profile: Profile) -> Profile:
        # People choose their own names, so it cannot hold a line break or close its bracket.
        name, zone = one_line(re.sub(r"[\[\]:]", " ", profile.name), 40) or account, None
        with suppress(UsageError):
            zone = profile.zone and timing.check_zone(profile.zone)
        self._profiles[account] = kept = Profile(name, zone, profile.is_guest)
        return kept

    async def name_of(self, account: str) -> str:
        return (await self.profile_of(account) or Profile(account)).name

    async def read(self, message: Inbound, heard_until: float, save: Save) -> Reading:
        reading, place = Reading(), message.place
        if (place.is_group or _thread_of(place)) and (said := await self._discussion(place, heard_until)):
            reading.events.append(event("Said in this chat before the message, and not to you.", said))
        if message.quoted_id:
            try:
                message = await self._channel.with_quote(message)
            except ChannelError as error:
                reading.events.append(event(f"The message quotes another, which could not be read. {error}"))
        if message.quote:
            reading.events.append(event("The message quotes this.", clip(message.quote, _QUOTE_CHARACTERS)))
        taken = enumerate(message.attachments[:MAX_ATTACHMENTS], 1)
        for each in await asyncio.gather(
            *(self._fetch(message, file, save, number) for number, file in taken)
        ):
            reading.events += each.events
            reading.images += each.images
        if message.unsupported:
            reading.events.append(
                event("Tell the user that this part could not be read.", message.unsupported)
            )
        if len(message.attachments) > MAX_ATTACHMENTS:
            reading.events.append(event(f"Tell the user that only {MAX_ATTACHMENTS} files were taken."))
        return reading

    async def _discussion(self, place: Place, since: float) -> str:
        remarks: Sequence[Remark] = ()
        with suppress(ChannelError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                remarks = await self._channel.discussion(place, since, _REMARKS)
        remarks = remarks or [
            remark
            for thread, remark in self._overheard.get(place.chat, ())
            if thread == _thread_of(place) and since < remark.sent_at <= place.sent_at
        ]
        # Once the session has begun, it has the bot's own words already.
        remarks = [each for each in remarks if each.text.strip() and not (each.is_own and since)][-_REMARKS:]
        senders = list({each.sender for each in remarks if not each.is_own})
        names = dict(zip(senders, await asyncio.gather(*map(self.name_of, senders)), strict=True))
        # A thread is about its first message, which may be a job's whole report.
        limits = [
            _QUOTE_CHARACTERS if _thread_of(place) else _REMARK_CHARACTERS,
            *[_REMARK_CHARACTERS] * _REMARKS,
        ]
        return "\n".join(
            f"{names.get(each.sender, 'You')}: {' '.join(clip(each.text, limit).split())}"
            for each, limit in zip(remarks, limits, strict=False)
        )

    async def _fetch(self, message: Inbound, attachment: Attachment, save: Save, number: int) -> Reading:
        try:
            async with asyncio.timeout(_DOWNLOAD_SECONDS):  # The conversation's next message waits for this.
                name, data = await self._download(message, attachment)
            path = await save(f"{number}-" * (number > 1) + _file_name(name), data)
        except UnavailableError:
            raise
        except (ChannelError, PerdureError, ToolError, OSError) as error:  # A timeout is an OSError.
            why = (error.strerror or "It took too long.") if isinstance(error, OSError) else error
            return Reading([event(f"Tell the user that this could not be read. {why}", attachment.name)])
        reading = Reading()
        kind = filetype.guess_mime(data)
        if kind in ("image/png", "image/jpeg", "image/gif", "image/webp") and len(data) <= _MAX_IMAGE_BYTES:
            reading.images.append(f"data:{kind};base64,{base64.b64encode(data).decode()}")
        if attachment.is_document:
            text = clip(data.decode(errors="replace"), _DOCUMENT_CHARACTERS)
            reading.events.append(event(f"The message links to this document. All of it is in {path}", text))
        else:
            reading.events.append(event(f"The message came with a file of {len(data):,} bytes: {path}"))
        return reading

    async def _download(self, message: Inbound, attachment: Attachment) -> tuple[str, bytes]:
        for pause in (1, 3):
            try:
                return await self._channel.download(message, attachment)
            except RefusedError:
                raise
            except ChannelError:
                await asyncio.sleep(pause)
        return await self._channel.download(message, attachment)


def _thread_of(place: Place) -> str:
    """A message that only begins a thread was said in the chat itself."""
    return "" if place.thread == place.message else place.thread


def _file_name(given: str) -> str:
    """One that needs no quoting, and cannot name another folder or a hidden file."""
    name = re.sub(r"[^\w.+-]+", "_", re.split(r"[/\\]", given)[-1]).lstrip(".-")
    return name[-60:] or "file"
