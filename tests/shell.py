"""A user's shell with a provider and settings of its own, talking to a shared service."""

import json
from contextlib import ExitStack

from perdure.cli.client import Client
from perdure.testing import Reply, ScriptedModel
from tests.harness import new_name


def in_turn(*replies, then=None):
    """A script that gives these replies one request after another, whatever the step."""
    remaining = iter(replies)
    return lambda _: next(remaining, then or Reply("Done."))


def error(status, message="No.", headers=None, **fields):
    return Reply(status=status, headers=headers or {}, body={"error": {"message": message, **fields}})


def deltas(*each, finish="stop"):
    chunks = [{"choices": [{"delta": delta}]} for delta in each]
    return Reply(chunks=[*chunks, {"choices": [{"delta": {}, "finish_reason": finish}]}])


class Shell(ExitStack):
    def __init__(self, agent):
        super().__init__()
        self.agent = agent
        self.session = new_name()
        self.variables = {}
        self.notices = []
        self._models = []

    def provider(self, script=None, *, role="model", name=None, api="chat", preset=None, **options):
        """Start a provider and give its model a role. Random names keep the service's memory out of it."""
        provider, name = new_name().replace("-", ""), name or f"model-{new_name()}"
        model = self.enter_context(ScriptedModel(script or [Reply("Done.")], name=name, **options))
        keys = model.key if isinstance(model.key, str) else ",".join(model.key)
        own = {"base_url": model.url, "api": api, "api_key": keys, "preset": preset}
        self.set(**{f"providers__{provider}__{key}": value for key, value in own.items() if value})
        model.ref = f"{name}@{provider}"
        self.set(**{role: model.ref})
        self._models.append(model)
        return model

    def set(self, **settings):
        self.variables |= {f"PERDURE_{name.upper()}": str(value) for name, value in settings.items()}

    def cli(self, *arguments):
        return self.agent.cli(*arguments, env=self.variables)

    def json(self, *arguments):
        return json.loads(self.agent.ok(*arguments, "--json", env=self.variables))

    def begin(self, text="Go.", **options):
        """The turn's events."""
        client = Client(self.agent.environment | self.variables)
        return client.events(client.send(text, self.session, self.agent.workspace, **options)["id"])

    def finish(self, events):
        events = list(events)
        self.notices = [event["text"] for event in events if event["type"] == "notice"]
        self.streamed = [event["text"] for event in events if event["type"] == "text"]
        return events[-1]

    def ask(self, text="Go.", **options):
        finished = self.finish(self.begin(text, **options))
        assert finished["status"] == "answered", finished["text"]
        return finished["text"]

    def fail(self, text="Go."):
        finished = self.finish(self.begin(text))
        assert finished["status"] == "failed", finished["text"]
        return finished["text"]

    def until_parked(self, events):
        return next(event for event in events if event.get("waiting_for"))

    def __exit__(self, *details):
        super().__exit__(*details)
        assert [model.violations for model in self._models if model.violations] == []
