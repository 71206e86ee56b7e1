"""A gateway and workers, each with a home of its own, on one Temporal server and Postgres."""

import signal

from perdure.home import Home
from perdure.store.hosts import AWAY_SECONDS
from tests.harness import API_KEY, PATIENCE, new_name, wait_for


class Host:
    def __init__(self, agent, name):
        self.agent, self.name, self.home = agent, name, Home(agent.home.path.with_name(name))
        self.home.create()
        self.home.rename_host(name)
        self.worker = None

    def start(self, **variables):
        variables["PERDURE_HOME"] = str(self.home.path)
        self.worker = self.agent.start_logged("worker", env=variables)

    def is_here(self):
        return {"name": self.name, "state": "here"}.items() <= self.listing().items()

    def listing(self):
        return next((each for each in self.agent.get("/api/hosts") if each["name"] == self.name), {})

    def stop(self):
        self.worker.send_signal(signal.SIGTERM)
        assert self.worker.wait(PATIENCE) == 0

    def vanish(self):
        """As if it had been gone for a while."""
        self.worker.kill()
        self.worker.wait()
        aged = "UPDATE hosts SET seen_at = seen_at - :seconds WHERE name = :name"
        self.agent.sql(aged, seconds=AWAY_SECONDS, name=self.name)

    def user(self, name=None):
        """One whose workspace is here. Without a name, a new one."""
        user = User(self, name)
        self.agent.sql("UPDATE users SET host = :host WHERE name = :name", host=self.name, name=user.name)
        return user


class User:
    def __init__(self, host, name):
        self.agent, self.name = host.agent, name or new_name()
        if name is None:
            self.key = self.agent.request(API_KEY, "POST", "/api/users", {"name": self.name})[1]["api_key"]
        self.workspace = host.home.workspaces / self.name

    def call(self, method, path, body=None):
        status, answer = self.agent.request(self.key, method, path, body)
        assert status == 200, answer
        return answer

    def complete(self, text, session, **options):
        client = self.agent.openai.with_options(api_key=self.key, max_retries=0)
        messages, headers = [{"role": "user", "content": text}], {"X-Session-Id": session}
        return client.chat.completions.create(
            model="perdure", messages=messages, extra_headers=headers, **options
        )

    def ask(self, text="Go.", session="main"):
        return self.complete(text, session).choices[0].message.content


class Fleet:
    def __init__(self, team):
        self.team, self.agent, self.model = team, team.agent, team.model
        self.east, self.west = Host(self.agent, "east"), Host(self.agent, "west")
        self.gateway = None

    def start_what_is_down(self):
        if not self.gateway or self.gateway.poll() is not None:
            self.gateway = self.agent.start_logged("gateway")
        for host in (self.east, self.west):
            if not host.worker or host.worker.poll() is not None:
                host.start()
        wait_for(lambda: (service := self.agent.service) and service.pid == self.gateway.pid, "the gateway")
        wait_for(lambda: self.east.is_here() and self.west.is_here(), "the workers")
        wait_for(self.team.platform.is_reachable, "the channel")
