"""Settings: config.yaml, then .env, then the environment. The later wins."""

import difflib
import io
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import yaml
from cachetools import LRUCache
from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, StringConstraints, ValidationError

from perdure.errors import SettingsError
from perdure.home import Home

OPENAI_URL = HttpUrl("https://api.openai.com/v1")

Key = Annotated[str, StringConstraints(pattern=r"^[!-~]+$")]
"""Travels in an HTTP header."""


class Options(BaseModel):
    """The keys of config.yaml. Key `a` is also the variable `PERDURE_A`."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, allow_inf_nan=False)

    model: str | None = None
    context_window: int | None = Field(None, ge=1024)
    max_steps: int = Field(200, ge=1)
    model_timeout: float = Field(300, gt=0)
    """Seconds that the provider may stay silent before the attempt counts as failed."""
    database_url: str | None = Field(None, repr=False)
    host: str = "127.0.0.1"
    port: int | None = Field(None, ge=0, le=65535)
    """None: the usual port if it is free. 0: any free port."""
    public_url: HttpUrl | None = None
    api_key: Key | None = Field(None, repr=False)
    session_idle_seconds: float = Field(300, gt=0, le=86_400)
    """How long a session's workflow waits for another message before it completes."""
    service_idle_seconds: float = Field(3600, gt=0)
    """How long a service that a command started stays up with nothing to do."""


class Settings(Options):
    openai_base_url: HttpUrl = OPENAI_URL
    openai_api_key: Key | None = Field(None, repr=False)
    temporal: dict[str, str] = Field(default_factory=dict, repr=False)
    """Temporal's own TEMPORAL_* variables."""

    def require_model(self) -> str:
        if not self.model:
            raise SettingsError("No model is set: set PERDURE_MODEL, or `model` in the home's config.yaml.")
        if not self.openai_api_key and self.openai_base_url == OPENAI_URL:
            raise SettingsError(
                "No API key is set: set OPENAI_API_KEY, and OPENAI_BASE_URL for a provider other than OpenAI."
            )
        return self.model

    def needs_restart_for(self, other: "Settings") -> list[str]:
        """The settings that differ and that a process reads only when it starts."""
        names = ("database_url", "host", "port", "temporal")
        return [name for name in names if getattr(self, name) != getattr(other, name)]


class LiveSettings:
    """A running process's view of the settings, which follows edits to the files.

    A command brings the variables of its own shell. They stay with the message that it sent, in
    memory only, so that two shells can use two models at once and no key is written down.
    """

    def __init__(self, home: Home, variables: Mapping[str, str], *, background: bool = False) -> None:
        self._home = home
        self._variables = dict(variables)
        self._background = background
        self._by_message: LRUCache[str, Mapping[str, str]] = LRUCache(10_000)
        self.at_start = self.last_valid = load_settings(home, variables)

    def current(self) -> Settings:
        self.last_valid = load_settings(self._home, self._variables)
        return self.last_valid

    def for_shell(self, variables: Mapping[str, str]) -> Settings:
        # A background service only inherited some earlier command's variables; an operator chose
        # those of a foreground one.
        return load_settings(self._home, variables if self._background else {**self._variables, **variables})

    def follow_shell(self, variables: Mapping[str, str]) -> None:
        """A background service takes its own settings from the latest command that had a model."""
        if self._background and self.for_shell(variables).model:
            self._variables = dict(variables)

    def remember(self, message_id: str, variables: Mapping[str, str]) -> None:
        self._by_message[message_id] = variables

    def for_message(self, message_id: str) -> Settings:
        variables = self._by_message.get(message_id)
        return self.current() if variables is None else self.for_shell(variables)


def load_settings(home: Home, variables: Mapping[str, str]) -> Settings:
    return _parse(home, _read(home.config), _read(home.dotenv), frozenset(variables.items()))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


_Found = dict[str, tuple[Any, str]]
"""Setting name to its value and the place it was written."""


@lru_cache(64)
def _parse(home: Home, config: str, dotenv: str, environment: frozenset[tuple[str, str]]) -> Settings:
    in_dotenv = _dotenv_variables(dotenv, home.dotenv)
    in_environment = {name: value for name, value in environment if value.strip()}
    found = (
        _from_config(config, home.config)
        | _from_variables(in_dotenv, str(home.dotenv))
        | _from_variables(in_environment, "the environment")
    )
    temporal = {n: value for n, value in (in_dotenv | in_environment).items() if n.startswith("TEMPORAL_")}
    try:
        return Settings(temporal=temporal, **{name: value for name, (value, _) in found.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"]
        if problem["type"] == "string_pattern_mismatch":
            reason = "a key holds no spaces or non-ASCII characters"
        place = found[str(problem["loc"][0])][1]
        raise SettingsError(f"{place} is not valid: {reason[0].lower()}{reason[1:]}.") from None


def _from_config(text: str, path: Path) -> _Found:
    # Nodes, not values: YAML's own typing reads the key 0123 as 83, and drops a repeated key.
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "unreadable text")
        line = f" on line {mark.line + 1}" if mark else ""
        raise SettingsError(f"{path} is not valid YAML{line}: {problem}.") from None
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise SettingsError(f"{path} must hold `key: value` lines, with a space after each colon.")
    found: _Found = {}
    for key, value in root.value:
        name = str(key.value).lower().replace("-", "_")
        if name not in Options.model_fields:
            raise SettingsError(
                f"`{key.value}` in {path} is not a setting{_hint(name, Options.model_fields)}"
            )
        if name in found:
            raise SettingsError(f"`{name}` is set twice in {path}: keep one.")
        if not value.tag.endswith(":null") and value.value != "":
            found[name] = value.value, f"`{name}` in {path}"
    return found


def _dotenv_variables(text: str, path: Path) -> dict[str, str]:
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key and binding.value is None):
            raise SettingsError(f"Line {binding.original.line} of {path} is not of the form NAME=value.")
    return {name.upper(): value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value}


def _from_variables(variables: Mapping[str, str], source: str) -> _Found:
    names = {f"PERDURE_{name.upper()}": name for name in Options.model_fields}
    names |= {"OPENAI_API_KEY": "openai_api_key", "OPENAI_BASE_URL": "openai_base_url"}
    found: _Found = {}
    for variable, value in variables.items():
        if variable in names:
            found[names[variable]] = value, f"{variable} in {source}"
        elif variable.startswith("PERDURE_") and variable != "PERDURE_HOME":
            # Other programs set PERDURE_* too (Kubernetes does, for a service of that name), so
            # only a near miss counts as a mistake.
            name = variable.removeprefix("PERDURE_").lower()
            for meant in difflib.get_close_matches(name, Options.model_fields, 1, cutoff=0.7):
                raise SettingsError(
                    f"{variable} in {source} is not a setting: did you mean PERDURE_{meant.upper()}?"
                )
    return found


def _hint(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f": did you mean `{close[0]}`?" if close else f"; the settings are {', '.join(known)}."
