"""The two ways in, as patient callers use them."""

import asyncio
import itertools
import json
import time
from collections import Counter, defaultdict

import aiohttp

from tests.chaos.cluster import until
from tests.chaos.evidence import Response, answer_in
from tests.harness import API_KEY
from tests.team import readable

_TIMEOUTS = [aiohttp.ClientTimeout(total=seconds) for seconds in (6, 30, 30, 30, 30)]
"""Some callers give up on a frozen gateway. If all did, retries would be much of the load."""
_TRY_AGAIN = (429, 500, 503)


class Api:
    """Each attempt goes to the next gateway."""

    def __init__(self, http, urls):
        self.retries = Counter()
        self._http, self._urls, self._numbers = http, urls, itertools.count()

    async def request(self, method, path, body=None, key=API_KEY, **headers):
        """The status and the text."""
        headers["Authorization"] = f"Bearer {key}"
        number, pause = next(self._numbers), 0.1
        while True:
            url = self._urls[number % len(self._urls)] + path
            timeout = _TIMEOUTS[number % len(_TIMEOUTS)]
            try:
                async with self._http.request(
                    method, url, json=body, headers=headers, timeout=timeout
                ) as response:
                    if response.status not in _TRY_AGAIN:
                        return response.status, await response.text()
                    self.retries[f"status {response.status}"] += 1
            except (aiohttp.ClientError, TimeoutError):
                self.retries["no response"] += 1
            await asyncio.sleep(pause)
            number, pause = number + 1, min(pause * 2, 1)

    async def json(self, *arguments, **options):
        status, text = await self.request(*arguments, **options)
        assert status == 200, text
        return json.loads(text)

    async def ask(self, key, session, ticket, text, *, stream):
        body = {"model": "perdure", "messages": [{"role": "user", "content": text}], "stream": stream}
        headers = {"X-Session-Id": session, "Idempotency-Key": ticket}
        status, text = await self.request("POST", "/v1/chat/completions", body, key, **headers)
        if status == 200:
            text = _streamed(text) if stream else json.loads(text)["choices"][0]["message"]["content"]
        return Response(time.time(), text)


def _streamed(text):
    """A stream also has the remarks between steps, and what a broken reply had said. The answer is last."""
    events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
    if "error" in events[-1]:
        return json.dumps(events[-1])
    return "".join(each["choices"][0]["delta"].get("content", "") for each in events).splitlines()[-1]


class Chats:
    """Each user's direct chat on Slack."""

    def __init__(self, slack):
        self._slack, self._chats = slack, {}
        self._posts, self._sorted = defaultdict(list), 0
        slack.retry_after = (0, *[1] * 10_000)  # The real retries outlast any fault here.

    def open(self, user):
        """The person's id."""
        self._chats[user] = self._slack.direct(self._slack.person(user))
        return self._chats[user].person

    def say(self, user, text):
        self._slack.say(self._chats[user], self._chats[user].person, text)

    async def answer(self, user, ticket):
        def find():
            for post in self._posts_of(user):
                answer = answer_in(readable(post.text))
                if answer and ticket in answer["tickets"].split():
                    return Response(time.time(), answer[0])
            return None

        return await until(find, every=0.2)

    async def card(self, user, ticket):
        cards = await until(
            lambda: [post for post in self._posts_of(user) if post.buttons and f"{ticket}:" in post.text], 0.2
        )
        return cards[0]

    async def press(self, card, label):
        """Slack does not retry a press, so the person does."""
        while label in card.buttons:
            press = self._slack.press(card, label, card.chat.person)
            await until(lambda press=press: press.is_lost or press.ack_seconds)
            if press.ack_seconds:
                return
            await asyncio.sleep(0.5)

    def as_they_stand(self):
        return {
            user: [Response(post.at, readable(post.text)) for post in self._posts_of(user)]
            for user in self._chats
        }

    def _posts_of(self, user):
        for post in self._slack.shown[self._sorted :]:
            self._posts[post.chat].append(post)
            self._sorted += 1
        return self._posts[self._chats[user]]
