"""Every setting, with its default."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    HttpUrl,
    PlainValidator,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

from perdure import timing
from perdure.errors import UsageError
from perdure.sandbox.proxying import host_pattern
from perdure.schemas.limits import Limit, parse_limit
from perdure.schemas.rights import Role
from perdure.settings.channels import Channels
from perdure.settings.learning import Learning, Memory
from perdure.settings.memory_provider import MemoryProviderOptions
from perdure.settings.section import CommaSeparated, Key, Names, Section
from perdure.settings.targets import parse_target

_TEMPORAL_SECRET = re.compile(r"TEMPORAL_(API_KEY|GRPC_META_.*|TLS_CLIENT_KEY_DATA)")

Api = Literal["chat", "responses", "anthropic"]

Keys = Annotated[tuple[Key, ...], CommaSeparated]
ToolNames = Annotated[tuple[Annotated[str, StringConstraints(to_lower=True)], ...], CommaSeparated]
Price = Annotated[float | None, Field(ge=0)]
"""US dollars per million tokens."""


Budget = Annotated[Limit | None, PlainValidator(parse_limit)]


def _check_database_url(url: str) -> str:
    if not re.match(r"postgres(ql)?(\+\w+)?://|sqlite(\+\w+)?:///(?!:memory:).", url):
        raise ValueError("it must look like postgresql://USER@HOST/NAME or sqlite:///FILE")
    return url


class ProviderOptions(Section):
    preset: str | None = None
    """The vendor whose dialect it speaks. Default: the one with this name, or this host."""
    base_url: HttpUrl | None = None
    api: Api | None = None
    api_key: Keys = Field((), repr=False)
    """With several, a spent or rate-limited one gives way to the next."""
    headers: dict[Key, Annotated[str, StringConstraints(pattern=r"^[ -~]*$")]] = Field({}, repr=False)
    extra_body: dict[str, Any] = {}


class ModelOptions(Section):
    """Overrides the catalogue."""

    context_window: int | None = Field(None, ge=1024)
    max_output_tokens: int | None = Field(None, ge=1)
    input_price: Price = None
    output_price: Price = None
    cached_price: Price = None
    cache_write_price: Price = None
    extra_body: dict[str, Any] = {}


class Routing(Section):
    enabled: bool = True
    max_characters: int = Field(160, ge=0)
    max_words: int = Field(28, ge=0)


class Budgets(Section):
    turn: Budget = None
    """For a request, with its subagents and the turns that they wake."""
    user: Budget = None
    """For each user, per day."""
    day: Budget = None
    """For all users together."""


class Subagents(Section):
    max_depth: int = Field(1, ge=0, le=8)
    """1 lets a session have children and no grandchildren. 0 turns delegation off."""
    at_once: int = Field(3, ge=1, le=1000)
    """For each parent. The rest queue."""
    max_unfinished: int = Field(100, ge=1, le=1000)
    max_steps: int = Field(50, ge=1)
    timeout: float = Field(86_400, gt=0)
    blocked_tools: ToolNames = (
        "clarify",
        "memory",
        "send_message",
        "execute_code",
        "cronjob",
        "skill_manage",
    )
    model: str | None = None
    """Default: the parent's."""
    models: Names = ()
    """Others that a parent may pick for a child."""


class Goals(Section):
    max_checks: int = Field(100, ge=1)
    """Failed ones, before the turn pauses."""
    check_timeout: int = Field(600, ge=1, le=3600)


def _zone(name: str) -> str:
    try:
        return timing.check_zone(name)
    except UsageError as error:
        raise ValueError(str(error).rstrip(".")) from None


class Cron(Section):
    timezone: Annotated[str, AfterValidator(_zone)] | None = None
    """For people whose own is not known. Default: this machine's."""
    min_seconds: float = Field(60, ge=1)
    late_seconds: float = Field(120, gt=0)
    at_once: int = Field(16, ge=1)
    """Runs, of all jobs together. The rest wait, so that people are still answered promptly."""
    max_jobs: int = Field(100, ge=0)
    """For each person or group. The owner's commands are not held to it."""
    keep_sessions: int = Field(50, ge=1)


class Skills(Section):
    registries: Names = ()
    """Git repositories of skills. The first that has a name wins."""
    index_tokens: int = Field(800, ge=0)
    """For the list in the prompt and the offers with a message, together."""
    stale_days: float = Field(30, gt=0)
    archive_days: float = Field(90, gt=0)


class Checkpoints(Section):
    enabled: bool = True
    keep_days: float = Field(30, gt=0)


class SandboxOptions(Section):
    enabled: bool = True
    hosts: Annotated[tuple[Annotated[str, AfterValidator(host_pattern)], ...], CommaSeparated] = ()
    writable: Names = ()
    """Besides the workspace, for the owner's sessions."""
    memory_mb: int = Field(8192, ge=64)
    max_processes: int = Field(4096, ge=16)


class Approvals(Section):
    required: bool = True
    days: float = Field(7, gt=0, le=365)
    remind_hours: float = Field(24, gt=0)
    smart: bool = False
    notify: str | None = Field(None, repr=False)
    """A webhook or a chat, told of requests that the requester may not decide."""


class Admins(Section):
    blocked_tools: ToolNames = ()
    approves: Literal["all", "own", "none"] = "all"
    """`own`: the user's own calls, as long as they stay in the sandbox."""
    budget: Budget = None
    """Per day, for each user in the role, in place of `budgets.user`."""


class Members(Admins):
    approves: Literal["all", "own", "none"] = "own"


class Guests(Admins):
    blocked_tools: ToolNames = (
        "terminal",
        "process",
        "write_file",
        "patch",
        "delegate_task",
        "wait",
        "cronjob",
        "skill_manage",
    )
    approves: Literal["all", "own", "none"] = "none"


class Roles(Section):
    admin: Admins = Admins()
    member: Members = Members()
    guest: Guests = Guests()

    def of(self, role: Role) -> Admins:
        return {"admin": self.admin, "member": self.member, "guest": self.guest}[role]


class Options(Section):
    """The keys of config.yaml. Key `a.b` is also the variable `PERDURE_A__B`."""

    model: str | None = None
    cheap_model: str | None = None
    fallback_models: Names = ()
    judge_model: str | None = None
    """Default: the cheap model, else the main one."""
    provider: str | None = None
    """Serves the models that name no provider of their own."""
    providers: dict[str, ProviderOptions] = {}
    models: dict[str, ModelOptions] = {}
    context_window: int | None = Field(None, ge=1024)
    routing: Routing = Routing()
    budgets: Budgets = Budgets()
    loop_breaker: bool = True
    max_steps: int = Field(200, ge=1)
    blocked_tools: ToolNames = ()
    when_busy: Literal["join", "queue"] = "join"
    """What a message does when its session is in mid-turn."""
    subagents: Subagents = Subagents()
    goals: Goals = Goals()
    cron: Cron = Cron()
    memory: Memory = Memory()
    learning: Learning = Learning()
    skills: Skills = Skills()
    channels: Channels = Channels()
    memory_provider: MemoryProviderOptions = MemoryProviderOptions()
    sandbox: SandboxOptions = SandboxOptions()
    approvals: Approvals = Approvals()
    roles: Roles = Roles()
    requests_per_minute: int = Field(120, ge=1)
    """For each user but the owner."""
    checkpoints: Checkpoints = Checkpoints()
    model_timeout: float = Field(300, gt=0)
    """Seconds that the provider may stay silent before the attempt counts as failed."""
    outage_hours: float = Field(24, ge=0)
    """How long a turn waits for a provider before it fails."""
    database_url: Annotated[str, AfterValidator(_check_database_url)] | None = Field(None, repr=False)
    host: str = "127.0.0.1"
    port: int | None = Field(None, ge=0, le=65535)
    """None: the usual port if it is free. 0: any free port."""
    public_url: HttpUrl | None = None
    api_key: Key | None = Field(None, repr=False)
    steps_at_once: int = Field(2000, ge=2)
    """Model calls and commands, in each worker. They wait far more than they work."""
    drain_seconds: float = Field(25, ge=0)
    """How long a process goes on after SIGTERM with what it has in hand."""
    metrics_port: int | None = Field(None, ge=1, le=65535)
    session_idle_seconds: float = Field(300, gt=0, le=86_400)
    """How long a session's workflow waits for another message before it completes."""
    service_idle_seconds: float = Field(3600, gt=0)
    """How long a service that a command started stays up with nothing to do."""

    @field_validator("approvals")
    @classmethod
    def _has_a_usable_target(cls, approvals: Approvals, others: ValidationInfo) -> Approvals:
        if approvals.notify and "channels" in others.data:
            try:
                parse_target(approvals.notify, others.data["channels"])
            except ValueError as error:
                raise ValueError(f"for `notify`, {error}") from None
        return approvals


class Settings(Options):
    """The options, and the variables that other programs have named."""

    openai_base_url: HttpUrl | None = None
    vendor_keys: dict[str, str] = Field({}, repr=False)
    """OPENAI_API_KEY and the like."""
    temporal: dict[str, str] = Field({}, repr=False)

    def __hash__(self) -> int:
        return id(self)  # Loading is cached, so what is derived from settings can be cached by identity.

    @property
    def models_on_offer(self) -> list[str]:
        """To someone who is not an admin."""
        return list(filter(None, [self.model, self.cheap_model, *self.fallback_models]))

    def secrets(self) -> list[str]:
        keys = [
            key
            for provider in self.providers.values()
            for key in (*provider.api_key, *provider.headers.values())
        ]
        vendors = [key for keys in self.vendor_keys.values() for key in keys.replace(",", " ").split()]
        passwords = re.findall(r"://[^/:@]*:([^@]*)@|[?&]password=([^&]*)", self.database_url or "")
        temporal = [value for name, value in self.temporal.items() if _TEMPORAL_SECRET.fullmatch(name)]
        others = [self.api_key, *temporal, *(each for pair in passwords for each in pair)]
        channels = [secret for channel in self.channels.on().values() for secret in channel.secrets()]
        return [*keys, *vendors, *channels, *filter(None, [*others, self.memory_provider.api_key])]

    def needs_restart_for(self, other: "Settings") -> list[str]:
        """The settings that differ and that a process reads only when it starts."""
        names = ("database_url", "host", "port", "temporal", "steps_at_once", "metrics_port")
        return [name for name in names if getattr(self, name) != getattr(other, name)]
