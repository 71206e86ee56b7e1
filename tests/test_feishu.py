"""The Feishu adapter against a fake server, over real sockets."""

import asyncio
import functools
import importlib
import inspect
import json
import logging
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from perdure.gateway.channels import transport
from perdure.gateway.channels.base import (
    Button,
    Callback,
    File,
    ForgedError,
    OutcomeUnknownError,
    Part,
    Post,
    Profile,
    RefusedError,
    TryLaterError,
)
from perdure.gateway.channels.loading import load
from perdure.gateway.chat.splitting import split
from perdure.schemas.chat import Place
from perdure.settings.channels import FeishuOptions
from tests.platforms import feishu as wire
from tests.platforms.feishu import FakeFeishu

pytestmark = pytest.mark.xdist_group("feishu wire")

PNG, JPEG = b"\x89PNG\r\n\x1a\n" + bytes(20), b"\xff\xd8\xff\xe0" + bytes(20)
BUTTONS = (Button("Approve", "/approve 1"), Button("Deny", "/deny 1"))
both_modes = pytest.mark.parametrize("fake", [False, True], ids=["socket", "webhook"], indirect=True)
by_webhook = pytest.mark.parametrize("fake", [True], ids=["webhook"], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def feishu():
    """The package, imported as the gateway does it: in a thread that has no loop."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(importlib.import_module, "perdure.gateway.channels.feishu.adapter").result()
    return sys.modules["perdure.gateway.channels.feishu"]


@pytest.fixture
def fake(request):
    with FakeFeishu(http=getattr(request, "param", False)) as fake:
        fake.retry_after = (0, 0)
        fake.ack_deadline = 30
        yield fake
    assert fake.violations == []
    assert fake.pings == []


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


class Bot:
    def __init__(self, fake, channel):
        self.fake, self.channel, self.received = fake, channel, []
        self.ann = fake.person()
        self.direct, self.group = fake.direct(self.ann), fake.group()
        self.listening = None
        channel.receive = self.receive

    async def receive(self, message):
        self.received.append(message)

    async def listen(self):
        ready = asyncio.Event()
        self.listening = asyncio.create_task(self.channel.listen(ready.set))
        await until(lambda: self.listening.done() or (ready.is_set() and self.fake.is_reachable()))
        if self.listening.done():
            self.listening.result()

    async def hear(self, chat, text, sender=None, **details):
        """Leaves what was said in `said`, and returns how it was received."""
        self.said = self.fake.say(chat, sender or self.ann, text, **details)
        await until(lambda: self.said.ack_seconds)
        return self.received[-1]

    async def push(self, event):
        return await asyncio.to_thread(self.fake.run, self.fake.push_event(event))

    def post(self, text="Hello", place=None, **details):
        place = place or Place(channel="feishu", chat=self.direct.id)
        traits = self.channel.traits
        return Post(place, uuid.uuid4().hex, next(split(text, traits, traits.size)), **details)


@asynccontextmanager
async def running(fake, listens=True, **options):
    bot = Bot(fake, await load("feishu", FeishuOptions(**fake.settings() | options), None))

    async def answer(request):
        callback = Callback(request.method, request.query, request.headers, await request.read())
        return await bot.channel.answer_callback(callback)

    app = web.Application()
    app.router.add_post("/channels/feishu", answer)
    async with TestServer(app) as server:
        fake.callback_url = str(server.make_url("/channels/feishu"))
        try:
            if listens:
                await bot.listen()
            yield bot
        finally:
            if bot.listening and bot.listening.cancel():
                with suppress(asyncio.CancelledError):
                    await bot.listening
            await bot.channel.close()


def with_bot(listens=True):
    """Runs a coroutine as a test, giving it a `bot` on the fake."""

    def decorate(test):
        @functools.wraps(test)
        def run(fake, **fixtures):
            async def main():
                async with asyncio.timeout(60), running(fake, listens) as bot:
                    await test(bot, fake, **fixtures)

            asyncio.run(main())

        signature = inspect.signature(test)
        run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return run

    return decorate


def raw_event(bot, kind, content, **fields):
    """With none of the optional fields."""
    message = {"message_id": "om_1", "chat_id": bot.group.id, "message_type": kind}
    return {
        "header": {"event_type": "im.message.receive_v1", "token": wire.VERIFICATION_TOKEN},
        "event": {
            "sender": {"sender_id": {"open_id": bot.ann}},
            "message": message | {"content": json.dumps(content)} | fields,
        },
    }


# Receiving.


@both_modes
@with_bot()
async def test_a_message_is_received_with_no_call_before_its_ack(bot, fake):
    calls = len(fake.calls)
    message = await bot.hear(bot.direct, "你好 " * 900 + "end")  # Over several frames, cut inside characters.
    assert (message.sender, message.text) == (bot.ann, "你好 " * 900 + "end")
    assert message.is_addressed and not (message.is_from_outside or message.is_press)
    assert (message.place.chat, message.place.message) == (bot.direct.id, bot.said.id)
    assert not (message.place.is_group or message.place.thread)
    assert message.place.sent_at == pytest.approx(bot.said.sent_at, abs=0.01)
    assert len(fake.calls) == calls


@both_modes
@with_bot()
async def test_only_a_mention_of_the_bot_addresses_it_in_a_group(bot, fake):
    message = await bot.hear(bot.group, "hi", from_outside=True)
    assert message.text == "hi" and message.is_addressed and message.is_from_outside
    assert not (await bot.hear(bot.group, "hi", mention=False)).is_addressed
    message = await bot.hear(bot.group, "hi", mention=False, at_all=True)
    assert (message.text, message.is_addressed) == ("@all hi", False)
    assert await bot.hear(bot.group, "from a bot", from_bot=True) is message
    mentions = [{"key": f"@_user_{n}", "id": {"open_id": f"ou_{n}"}, "name": f"N{n}"} for n in (1, 10)]
    await bot.push(raw_event(bot, "text", {"text": "@_user_10 ask @_user_1"}, mentions=mentions))
    assert (bot.received[-1].text, bot.received[-1].is_addressed) == ("@N10 ask @N1", False)


@with_bot()
async def test_a_redelivery_keeps_its_id_and_a_repetition_does_not(bot, fake):
    first = await bot.hear(bot.direct, "again")
    fake.redeliver_with_new_id(bot.said)
    await until(lambda: len(bot.said.ack_seconds) == 2)
    assert bot.received[1].place.message != first.place.message
    assert bot.received[1].id == first.id
    assert (await bot.hear(bot.direct, "again")).id != first.id


@both_modes
@with_bot()
async def test_a_failure_to_store_is_acked_500_and_logs_no_secret(bot, fake, caplog):
    async def fail_once(message):
        bot.channel.receive = bot.receive
        raise OSError(message.text)

    caplog.set_level(logging.DEBUG)
    bot.channel.receive = fail_once
    assert (await bot.hear(bot.direct, "private words")).text == "private words"
    assert [ack["code"] for ack in fake.acks] == [500, 200]
    ours = " ".join(each.getMessage() for each in caplog.records if not each.name.startswith("aiohttp"))
    assert "private words" not in ours


@with_bot()
async def test_messages_keep_their_order_and_no_ack_waits_for_another(bot, fake):
    stored = asyncio.Event()

    async def receive(message):
        bot.received.append(message.text)
        if message.text == "0":
            await stored.wait()

    bot.channel.receive, fake.in_turn = receive, False
    first, *rest = [fake.say(bot.direct, bot.ann, str(number)) for number in range(20)]
    await until(lambda: all(each.ack_seconds for each in rest))
    assert bot.received == [str(number) for number in range(20)]
    assert not first.ack_seconds
    stored.set()
    await until(lambda: first.ack_seconds)


@both_modes
@with_bot(listens=False)
async def test_only_group_messages_wait_for_the_bots_id(bot, fake):
    fake.names_the_bot = False
    await bot.listen()
    assert (await bot.hear(bot.direct, "direct")).is_addressed
    await bot.channel.send(
        bot.post(place=Place(channel="feishu", chat=bot.group.id, is_group=True), buttons=BUTTONS)
    )
    press = fake.press(fake.shown[0], "Deny", bot.ann)
    await until(lambda: press.ack_seconds)
    with pytest.raises(TryLaterError, match="bot feature"):
        await bot.channel.check()
    mention = {"key": "@_user_1", "id": {"open_id": wire.BOT}}
    event = raw_event(bot, "text", {"text": "@_user_1 hi"}, mentions=[mention])
    assert await bot.push(event) == 500
    fake.names_the_bot = True
    assert await bot.push(event) == 200
    assert [(each.text, each.is_addressed) for each in bot.received[2:]] == [("hi", True)]


@with_bot(listens=False)
async def test_group_messages_share_a_lookup_and_keep_their_order(bot, fake):
    async def codes():
        events = [raw_event(bot, "text", {"text": str(number)}) for number in range(5)]
        return await asyncio.gather(*map(fake.push_event, events))

    fake.names_the_bot = False
    await bot.listen()
    fake.bot_seconds = 0.5
    for fake.names_the_bot, code in ((False, 500), (True, 200)):
        fake.calls.clear()
        assert await asyncio.to_thread(fake.run, codes()) == [code] * 5
        assert len(fake.calls) == 1
    assert [each.text for each in bot.received] == list("01234")


@both_modes
def test_bad_credentials_still_end_listening(fake):
    async def main():
        async with running(fake, False, app_secret="mistyped") as bot:
            with pytest.raises(TryLaterError, match="app_secret"):
                await bot.listen()

    asyncio.run(main())


@both_modes
@with_bot()
async def test_what_is_malformed_or_of_no_interest_is_acked_and_harmless(bot, fake):
    header = {"event_type": "im.message.receive_v1", "token": wire.VERIFICATION_TOKEN}
    events = [
        {"header": header | {"event_type": "im.message.message_read_v1"}, "event": {}},
        {"header": header | {"event_type": "card.action.trigger"}, "event": {"action": None}},
        {"header": header},
        raw_event(bot, "post", [1]),
    ]
    if not fake.by_http:
        events += [b"not json", b"[]"]
        for junk in (b"\xff\xff", wire.frame(1, {"type": "event", "sum": "many"})):
            await asyncio.to_thread(fake.run, fake.sockets[0][0].send_bytes(junk))
    assert [await bot.push(event) for event in events] == [200] * len(events)
    await bot.hear(bot.direct, "still here")
    assert [each.text for each in bot.received] == ["still here"]


@with_bot()
async def test_rich_text_audio_and_video_are_read(bot, fake):
    lines = [
        [{"tag": "text", "text": "See "}, {"tag": "a", "text": "this", "href": "https://example.com/"}],
        [{"tag": "code_block", "language": "PYTHON", "text": "x = 1\n"}],
        [{"tag": "img", "image_key": "a"}, {"tag": "new"}],
    ]
    for content in ({"title": "Plan", "content": lines}, {"zh_cn": {"title": "Plan", "content": lines}}):
        await bot.push(raw_event(bot, "post", content))
        assert bot.received[-1].text == "Plan\nSee this (https://example.com/)\n```python\nx = 1\n```"
    await bot.push(raw_event(bot, "audio", {"file_key": "b"}))
    await bot.push(raw_event(bot, "media", {"file_key": "c", "image_key": "d", "file_name": "demo.mov"}))
    names = [[each.name for each in message.attachments] for message in bot.received[1:]]
    assert names == [["image-1.png"], ["audio.opus"], ["demo.mov"]]
    assert (await bot.hear(bot.direct, "", unsupported=True)).unsupported == "sticker"
    await bot.push(raw_event(bot, "interactive", {"elements": [[{"tag": "text", "text": "Upgrade"}]]}))
    assert (bot.received[-1].text, bot.received[-1].unsupported) == ("", "interactive")


@with_bot()
async def test_files_are_downloaded_up_to_a_size(bot, fake, monkeypatch):
    async def files_of(*args, **details):
        message = await bot.hear(*args, **details)
        return [await bot.channel.download(message, each) for each in message.attachments]

    assert await files_of(bot.direct, "", files={"a.json": b'{"code": 1}'}) == [("a.json", b'{"code": 1}')]
    assert await files_of(bot.direct, "", files={"a.png": JPEG}) == [("image-1.jpg", JPEG)]
    both = await files_of(bot.group, "look", files={"a.png": PNG, "表.csv": b"1"})
    assert (both, bot.received[-1].text) == ([("image-1.png", PNG), ("表.csv", b"1")], "look")
    monkeypatch.setattr(transport, "MAX_DOWNLOAD_BYTES", 1000)
    with pytest.raises(RefusedError, match="over"):
        await files_of(bot.direct, "", files={"big": bytes(1001)})


@with_bot()
async def test_a_quote_brings_its_text_and_files_even_from_a_card(bot, fake):
    async def quoting(quoted):
        return await bot.channel.with_quote(await bot.hear(bot.direct, "and this?", quote=quoted))

    await bot.hear(bot.direct, "the figures", files={"a.csv": b"1,2"})
    earlier = bot.said
    message = await quoting(earlier)
    assert (message.text, message.quote) == ("and this?", "the figures")
    assert await bot.channel.download(message, message.attachments[0]) == ("a.csv", b"1,2")
    await bot.channel.send(bot.post("1 < 2", buttons=BUTTONS))
    assert (await quoting(fake.shown[0])).quote == "1 < 2"
    fake.recall(earlier)
    assert (await quoting(earlier)).quote == ""


@both_modes
@with_bot()
async def test_a_press_comes_from_the_cards_place_and_an_edit_removes_the_buttons(bot, fake):
    root = fake.say(bot.group, bot.ann, "topic")
    for chat, thread in ((bot.direct, None), (bot.group, None), (bot.group, root)):  # In both kinds of frame.
        await until(lambda: root.ack_seconds)
        place = (await bot.hear(chat, "do it", thread=thread)).place
        sent = await bot.channel.send(post := bot.post("May I?", place, buttons=BUTTONS))
        card = fake.shown[-1]
        said = fake.press(card, "Deny", bot.ann)
        fake.redeliver(said)
        await until(lambda said=said: len(said.ack_seconds) == 2)
        press, again = bot.received[-2:]
        assert press == again
        assert (press.is_press, press.text, press.sender) == (True, "/deny 1", bot.ann)
        assert (press.place.conversation, press.place.is_group) == (place.conversation, place.is_group)
        assert press.place.sent_at == pytest.approx(said.sent_at, abs=0.01)
        assert fake.acks[-1] == {"code": 200, "data": "{}" if fake.by_http else "e30="}
        await bot.channel.edit(replace(post, text=Part("Denied", "Denied"), buttons=()), sent)
        assert (card.text, card.buttons) == ("Denied", {})
        await bot.channel.send(bot.post("Stopped", press.place))
        assert (fake.shown[-1].chat, fake.shown[-1].thread) == (chat, thread)
    assert len({each.id for each in bot.received if each.is_press}) == 3


# The long connection.


@with_bot()
async def test_listening_ends_with_the_connection_and_leaves_nothing_behind(bot, fake):
    bot.channel.receive = lambda message: bot.received.append(message) or asyncio.Event().wait()

    def own_threads():  # The loop's pool grows as it likes.
        return {each for each in threading.enumerate() if not each.name.startswith("asyncio_")}

    threads = own_threads()
    said = fake.say(bot.direct, bot.ann, "in flight")
    await until(lambda: bot.received)
    fake.drop_connections()
    await bot.listening
    assert asyncio.all_tasks() == {asyncio.current_task()}
    bot.channel.receive = bot.receive
    await bot.listen()
    await until(lambda: said.ack_seconds)
    bot.listening.cancel()
    await asyncio.wait([bot.listening])
    assert bot.listening.cancelled()
    assert asyncio.all_tasks() == {asyncio.current_task()} and own_threads() <= threads
    await until(lambda: not fake.sockets)


@with_bot(listens=False)
async def test_it_pings_as_told_and_notices_a_dead_link(bot, fake, feishu, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    fake.ping_interval = 0.01
    await bot.listen()
    await until(lambda: fake.pings_heard >= 3)
    fake.drop_connections()
    await bot.listening
    monkeypatch.setattr(feishu.connection, "HEARTBEAT_SECONDS", 0.05)
    fake.is_silent, fake.ping_interval = True, 120
    await bot.channel.listen(lambda: None)
    assert "ticket-" not in caplog.text


@with_bot(listens=False)
async def test_a_connection_that_cannot_be_opened_is_for_later(bot, fake):
    await bot.channel.check()
    fake.is_down = True
    with pytest.raises(TryLaterError, match="unavailable"):
        await bot.listen()
    fake.is_down, fake.max_sockets = False, 0
    with pytest.raises(TryLaterError, match="too many long connections"):
        await bot.listen()


@with_bot()
async def test_two_adapters_with_one_app_id_share_nothing(bot, fake):
    with FakeFeishu() as other:
        async with running(other) as second:
            assert (await second.hear(second.direct, "two")).text == "two"
            await second.channel.send(second.post("Two"))
        assert (await bot.hear(bot.direct, "one")).text == "one"
        await bot.channel.send(bot.post("One"))
    assert (fake.texts(bot.direct), other.texts(second.direct)) == (["One"], ["Two"])
    assert len(fake.tokens) == len(other.tokens) == 1


def test_the_sdk_is_not_imported_by_the_loader_or_the_fake():
    code = "import sys, perdure.gateway.channels.loading, tests.platforms.feishu; print(*sys.modules)"
    root = __file__.rpartition("tests")[0]
    assert "lark_oapi" not in subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root)


# Webhooks.


def test_the_published_vector_decrypts(feishu):
    assert feishu.webhook.decrypt("test key", "P37w+VZImNgPEO1RBhJ6RtKl7n6zymIbEG1pReEzghk=") == "hello world"


@by_webhook
@with_bot(listens=False)
async def test_a_webhook_works_where_nothing_listens(bot, fake):
    challenge = {"type": "url_verification", "challenge": "abc", "token": wire.VERIFICATION_TOKEN}
    response = await bot.channel.answer_callback(Callback("POST", {}, {}, wire.signed(challenge)[1]))
    assert (json.loads(response.text), fake.calls) == ({"challenge": "abc"}, [])
    assert (await bot.hear(bot.group, "hi")).is_addressed


@by_webhook
@with_bot()
async def test_a_webhook_that_is_not_provably_feishus_is_refused(bot, fake):
    event = raw_event(bot, "text", {"text": "hi"})
    headers, body = wire.signed(event)
    challenge = {"type": "url_verification", "challenge": "abc", "token": wire.VERIFICATION_TOKEN}
    other_key = json.dumps({"encrypt": wire.encrypt(json.dumps(challenge).encode(), "other")}).encode()
    unproven = [
        ({}, body),
        (headers | {"X-Lark-Signature": "é" * 64}, body),
        (headers, wire.signed(event)[1]),
        wire.signed(event | {"header": event["header"] | {"token": "wrong"}}),
        ({}, wire.signed(challenge | {"token": "wrong"})[1]),
        *(({}, each) for each in (json.dumps(challenge).encode(), other_key, b"", b"[]", b'{"encrypt": 1}')),
    ]
    for each in unproven:
        with pytest.raises(ForgedError, match="Verification Token is wrong"):
            await bot.channel.answer_callback(Callback("POST", {}, *each))
    with pytest.raises(ForgedError, match="5 minutes"):
        await bot.channel.answer_callback(Callback("POST", {}, *wire.signed(event, int(time.time()) - 600)))
    assert bot.received == []
    await bot.channel.answer_callback(Callback("POST", {}, headers, body))
    assert len(bot.received) == 1


@with_bot(listens=False)
async def test_there_is_no_webhook_unless_it_is_on(bot, fake):
    keys = {"encrypt_key": wire.ENCRYPT_KEY, "verification_token": wire.VERIFICATION_TOKEN}
    async with running(fake, False, **keys) as keyed:
        with pytest.raises(web.HTTPNotFound):
            await keyed.channel.answer_callback(
                Callback("POST", {}, *wire.signed(raw_event(bot, "text", {})))
            )


# Sending.


@with_bot(listens=False)
async def test_check_names_the_bot_or_the_setting_at_fault(bot, fake):
    assert "Perdure" in await bot.channel.check()
    for options in ({"app_secret": "mistyped"}, {"base_url": f"{fake.url}/wrong"}):
        async with running(fake, False, **options) as broken:
            with pytest.raises(TryLaterError, match=next(iter(options))) as caught:
                await broken.channel.check()
            assert "mistyped" not in str(caught.value)


@with_bot()
async def test_an_answer_goes_to_its_topic_or_as_near_as_it_can(bot, fake):
    async def answer(place):
        await bot.channel.send(bot.post(place=place))
        return fake.shown[-1].chat, fake.shown[-1].thread, fake.stored[fake.shown[-1].id].parent

    place, root = (await bot.hear(bot.group, "root")).place, bot.said
    assert await answer(place) == (bot.group, None, root.id)
    assert not (await bot.hear(bot.group, "a reply", quote=root)).place.thread
    message = await bot.hear(bot.group, "in the topic", thread=root)
    assert message.place.thread and not message.quoted_id
    assert await answer(message.place) == (bot.group, root, bot.said.id)
    fake.recall(bot.said)
    assert await answer(message.place) == (bot.group, root, root.id)
    fake.recall(root)
    assert await answer(message.place) == (bot.group, None, "")
    assert await answer(Place(channel="feishu", chat=bot.ann)) == (bot.direct, None, "")


@with_bot(listens=False)
async def test_a_draft_is_one_card_until_it_expires(bot, fake):
    sent = await bot.channel.send(bot.post("**One**", is_draft=True))
    await bot.channel.edit(bot.post("**One** two"), sent)
    (card,) = fake.shown
    assert (card.earlier, card.text, card.is_plain) == (["**One**"], "**One** two", False)
    assert fake.stored[card.id].content["config"]["summary"] == {"content": "One two"}
    await bot.channel.edit(bot.post("**Three**", is_plain=True), sent)
    assert (card.text, card.is_plain) == ("Three", True)
    fake.expire_drafts()
    with pytest.raises(RefusedError, match="too old"):
        await bot.channel.edit(bot.post(), sent)


@with_bot(listens=False)
async def test_text_goes_where_a_card_is_refused(bot, fake):
    fake.refuses_rich = True
    with pytest.raises(RefusedError):
        await bot.channel.send(post := bot.post("**Hello**"))
    sent = await bot.channel.send(replace(post, is_plain=True))
    await bot.channel.edit(bot.post("**Bye**"), sent)
    assert [(each.earlier, each.text, each.is_plain) for each in fake.shown] == [(["Hello"], "Bye", True)]


@with_bot(listens=False)
async def test_what_was_not_split_is_refused_and_what_was_is_taken(bot, fake):
    traits = bot.channel.traits
    for text in ('"\\汉' * 4000, "| a |\n|---|\n| 1 |\n\n" * 4):
        post = bot.post(place=Place(channel="feishu", chat=fake.group().id))
        with pytest.raises(RefusedError):
            await bot.channel.send(replace(post, text=Part(text, text)))
        assert fake.violations.pop()
        for part in split(text, traits, traits.size):
            await bot.channel.send(replace(post, key=uuid.uuid4().hex, text=part))
    assert len(fake.shown) == 4


@with_bot(listens=False)
async def test_files_and_images_are_uploaded(bot, fake):
    files = [File("报告 1.pdf", b"%PDF", False), File("chart.png", PNG, True)]
    await bot.channel.check()
    for file in files:
        fake.tokens.clear()  # The form has to be sent a second time.
        await bot.channel.send(bot.post(file=file))
    assert [each.file for each in fake.shown] == [file[:2] for file in files]
    assert [fake.stored[each.id].kind for each in fake.shown] == ["file", "image"]
    fake.failures = [(500, None)]
    with pytest.raises(TryLaterError):
        await bot.channel.send(bot.post(file=files[0]))
    with pytest.raises(RefusedError, match="empty"):
        await bot.channel.send(bot.post(file=File("empty", b"", False)))


@with_bot(listens=False)
async def test_a_send_whose_answer_is_lost_is_shown_once(bot, fake):
    fake.responses_to_lose, post = 1, bot.post()
    with pytest.raises(OutcomeUnknownError):
        await bot.channel.send(post)
    calls = len(fake.calls)
    assert await bot.channel.find(post, time.time() - 60) is None and len(fake.calls) == calls
    sent = await bot.channel.send(post)
    assert len(fake.shown) == 1
    long_ago = time.time() - 4000
    assert await bot.channel.find(post, long_ago) == sent
    assert await bot.channel.find(bot.post(), long_ago) is None
    await bot.channel.send(plain := bot.post(is_plain=True))
    with pytest.raises(OutcomeUnknownError):
        await bot.channel.find(plain, long_ago)
    fake.missing_scopes = {"im:message.group_msg"}
    with pytest.raises(OutcomeUnknownError):
        await bot.channel.find(post, long_ago)


@with_bot(listens=False)
async def test_a_rejected_token_is_renewed_once_for_everyone(bot, fake):
    await bot.channel.check()
    fake.tokens.clear()
    await asyncio.gather(*(bot.channel.send(bot.post()) for _ in range(3)))
    assert (len(fake.tokens), len(fake.shown)) == (1, 3)
    fake.failures = [(400, 99991663)] * 3
    with pytest.raises(TryLaterError):
        await bot.channel.send(bot.post())
    assert len(fake.failures) == 1


@with_bot(listens=False)
async def test_a_success_with_no_id_is_delivered_but_cannot_be_edited(bot, fake):
    for is_plain in (False, True):
        fake.failures = [(200, 0)]
        sent = await bot.channel.send(bot.post(is_plain=is_plain))
        assert sent
        fake.calls.clear()
        with pytest.raises(RefusedError):
            await bot.channel.edit(bot.post(), sent)
        assert fake.calls == []


@with_bot(listens=False)
async def test_errors_say_whether_anything_happened(bot, fake):
    cases = {
        TryLaterError: [(429, 99991400), (400, 230020), (400, 99991403), (400, 99991672), (503, None)],
        OutcomeUnknownError: [(400, 230049), (500, 1500), (502, None), (200, None)],
        RefusedError: [(400, 230002), (200, 230001), (404, None), (302, None)],
    }
    waits = {}
    for error, failures in cases.items():
        for failure in failures:
            fake.failures = [failure]
            with pytest.raises(error) as caught:
                await bot.channel.send(bot.post())
            waits[failure[1]] = getattr(caught.value, "retry_after", None)
    assert (waits[99991400], waits[230020]) == (7, 1)
    fake.is_down = True
    with pytest.raises(TryLaterError):
        await bot.channel.send(bot.post())
    assert fake.shown == []


@with_bot(listens=False)
async def test_a_sixth_post_in_a_second_is_for_later(bot, fake, monkeypatch):
    monkeypatch.setattr("tests.platforms.base.time", SimpleNamespace(monotonic=lambda: 100, time=time.time))
    for _ in range(5):
        await bot.channel.send(bot.post())
    with pytest.raises(TryLaterError):
        await bot.channel.send(bot.post())
    assert fake.rate_limited == 1


@with_bot()
async def test_reactions_and_names_work_or_are_refused(bot, fake):
    place = (await bot.hear(bot.group, "hi")).place
    await bot.channel.mark_seen(place)
    assert bot.said.is_seen and (await bot.channel.profile_of(bot.ann)).name == "Ann"
    calls = [
        lambda: bot.channel.mark_seen(place),
        lambda: bot.channel.profile_of(bot.ann),
        lambda: bot.channel.discussion(place, 0, 5),
    ]
    for call in calls:
        for failure in ((400, 99991672), (404, None)):
            fake.failures = [failure]
            with pytest.raises(RefusedError):
                await call()


@with_bot(listens=False)
async def test_a_profile_gives_the_time_zone_if_there_is_one(bot, fake):
    assert await bot.channel.profile_of(bot.ann) == Profile("Ann", None)
    fake.zones = {bot.ann: "Asia/Shanghai"}
    assert await bot.channel.profile_of(bot.ann) == Profile("Ann", "Asia/Shanghai")


@with_bot()
async def test_the_discussion_is_the_latest_before_the_message(bot, fake):
    async def texts(place, since=0, limit=100):
        return [each.text for each in await bot.channel.discussion(place, since, limit)]

    for number in range(55):  # More than a page.
        await bot.hear(bot.group, str(number), mention=False)
    root, since = bot.said, bot.received[-2].place.sent_at
    await bot.hear(bot.group, "aside", thread=root, mention=False)
    await bot.channel.send(bot.post("mine", Place(channel="feishu", chat=bot.group.id)))
    place = (await bot.hear(bot.group, "")).place
    await bot.hear(bot.group, "later")
    assert await texts(place) == [*map(str, range(55)), "mine"]
    assert await texts(place, since) == await texts(place, limit=2) == ["54", "mine"]
    theirs, mine = await bot.channel.discussion(place, since, 5)
    assert (theirs.sender, theirs.is_own, mine.is_own) == (bot.ann, False, True)
    assert await texts((await bot.hear(bot.group, "so?", thread=root)).place) == ["54", "aside"]


# Documents.


async def read(bot, url, chat=None, **details):
    message = await bot.hear(chat or bot.direct, f"总结{url}?from=copy。", **details)
    return await bot.channel.download(message, message.attachments[0])


@with_bot()
async def test_at_most_three_document_links_are_attached(bot, fake):
    urls = [fake.document("Plan", "text") for _ in range(4)]
    urls[1] = urls[1].replace("example.feishu.cn", "example.sg.larksuite.com")
    others = [urls[3].replace("feishu.cn", "feishu.cn.example.com"), urls[3].replace("docx", "sheets")]
    message = await bot.hear(bot.direct, " ".join([*others, urls[0], *urls]))
    assert [(each.name, each.is_document) for each in message.attachments] == [
        (url, True) for url in urls[:3]
    ]


@pytest.mark.parametrize("wiki", [False, True])
@with_bot()
async def test_a_document_is_read_only_for_someone_who_may_read_it(bot, fake, wiki):
    bob, team, unknown = fake.person("Bob"), fake.group(), fake.group()
    fake.members = {team.id: [*(f"ou_{n}" for n in range(60)), bot.ann], "7001": [bot.ann]}
    fake.departments = {bot.ann: ["od-sales"], bob: ["od-legal"]}
    shared = [{"readers": [unknown, each]} for each in (bot.ann, team, "od-sales", "7001")]
    for sharing in ({"owner": bot.ann}, *shared):
        url = fake.document("Plan", "# 计划", wiki=wiki, **sharing)
        assert await read(bot, url) == ("Plan.md", "# 计划".encode())
        fake.calls.clear()
        with pytest.raises(RefusedError, match="add both you and this app"):
            await read(bot, url, fake.direct(bob), sender=bob)
        assert not any("content" in path for _, path in fake.calls)


@with_bot()
async def test_what_is_open_to_a_group_or_an_organisation_is_not_open_beyond_it(bot, fake):
    for sharing in ({"open_to_all": True}, {"readers": [bot.group]}):
        url = fake.document("Plan", "text", **sharing)
        assert await read(bot, url, bot.group) == ("Plan.md", b"text")
        with pytest.raises(RefusedError):
            await read(bot, url, bot.group, from_outside=True)
    with pytest.raises(RefusedError):
        await read(bot, fake.document("Theirs", "text", open_to_all=True, foreign=True))


@with_bot()
async def test_a_quoted_link_is_read_with_the_rights_of_whoever_quotes_it(bot, fake):
    bob = fake.person("Bob")
    await bot.hear(bot.group, fake.document("Plan", "text", readers=[bot.ann]), mention=False)
    message = await bot.channel.with_quote(await bot.hear(bot.group, "read it", bob, quote=bot.said))
    with pytest.raises(RefusedError):
        await bot.channel.download(message, message.attachments[0])


@with_bot()
async def test_access_that_cannot_be_established_is_refused(bot, fake):
    url = fake.document("Plan", "text", readers=[bot.ann])
    fake.missing_scopes = {"docs:document.content:read", "docs:permission.setting:read"}
    assert await read(bot, url) == ("Plan.txt", b"text")
    fake.missing_scopes = {"docs:permission.member:retrieve"}
    with pytest.raises(RefusedError, match="scopes"):
        await read(bot, url)
    with pytest.raises(RefusedError, match="add both you and this app"):
        await read(bot, url + "0")


# Markup.


def assert_inert(part):
    assert wire.pings_in(part.rich) == wire.pings_in(part.plain) == []
    tokens = wire.tokens_of(part.rich)
    assert not {"html_inline", "html_block", "image"} & {token.type for token in tokens}
    links = [token.attrs["href"] for token in tokens if token.type == "link_open"]
    assert all(link.startswith(("https://", "http://", "mailto:")) for link in links)
    assert not any(markup in part.plain for markup in ("](", "<b>", "</", "@_all"))


@pytest.mark.parametrize(
    "markdown",
    [
        '<at id=all></at> <AT user_id="all">x</AT> @_all',
        "`<at id=all></at>` `<b>x</b>` `[a](lark://b)`",
        "```\n<at id=all></at>\n[a](https://example.com)\n```",
        "[<at id=all></at>](https://example.com) [`<at id=all>`](https://example.com)",
        "&lt;at id=all&gt; <**at** id=all> <`at` id=all> @`_all`",
        r"\[a\](lark://b) [a]**(lark://b)** ![a](img_v3_1) \![a](https://example.com)",
        "| <at id=all> |\n|---|\n| `a\\|<at id=all>` |",
    ],
)
def test_no_text_becomes_markup(feishu, markdown):
    traits = feishu.adapter.Feishu.traits
    (part,) = split(markdown, traits, traits.size)
    assert_inert(part)


def test_ordinary_markdown_is_left_as_it_is(feishu):
    text = "# Plan\n\n**Use** `a_b` and [this](https://example.com/)\n\n```cpp\n#include <atomic>\n```"
    traits = feishu.adapter.Feishu.traits
    assert [part.rich for part in split(text, traits, traits.size)] == [text]


PIECES = [
    *'<>`*_~[]()!|\\"&#@ \n\t\x01汉😀',
    *["at", "<at id=all>", "</at>", "<b>", "&lt;", "```", "**", "\n\n", "- ", "> ", "_all", "\n|---|\n"],
    *["](https://example.com)", "](lark://x)"],
]


def test_no_markdown_pings_or_overflows_a_request(feishu):
    traits, api = feishu.adapter.Feishu.traits, feishu.api
    long = "x" * 40
    place = Place(channel="feishu", chat=long, thread=long, token=long)
    buttons = (Button("汉" * 20, '"' * 100),) * 6

    def request_bytes(part, buttons=()):
        card = feishu.cards.card(Post(place, "0" * 32, part, buttons=buttons))
        body = {"msg_type": "interactive", "content": api.to_json(card), "uuid": "0" * 32, "receive_id": long}
        return len(api.encode(body))

    @seed(1)
    @settings(max_examples=150, deadline=None, database=None)
    @given(st.lists(st.sampled_from(PIECES), min_size=5, max_size=60).map("".join))
    def check(markdown):
        # A small size reaches the same cuts, and the rest of the real one is then added.
        for part in split(markdown, traits, 200):
            assert_inert(part)
            used = traits.measure(part.rich)
            assert max(used, traits.measure(part.plain)) <= 200
            assert used == sum(map(traits.measure, part.rich))
            assert request_bytes(part) - request_bytes(part._replace(rich="")) == used
            for size, each in ((traits.size, ()), (traits.card_size, buttons)):
                assert request_bytes(part, each) - used + size <= wire.MAX_BYTES["interactive"]

    check()
