"""A tool is declared once, as a typed function. Its schema and description come from that."""

import inspect
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from pydantic import ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, from_json

from perdure.errors import ToolError
from perdure.sandbox.boundary import Confinement
from perdure.schemas.control import PlannedCall
from perdure.schemas.messages import ToolCall
from perdure.schemas.rights import Need
from perdure.schemas.tasks import Task
from perdure.settings.options import Settings

ToolFunction = Callable[..., Any]
"""Takes a ToolContext, or a StoredCall, and then the model's arguments."""


class Effect(Enum):
    READ = "read"
    """Changes nothing. Runs side by side with other reads, and again after a crash."""
    IDEMPOTENT = "idempotent"
    """Safe to attempt again, by nature or because it goes through `ToolContext.intend`."""
    ONCE = "once"
    """Never attempted again. After a crash the model is told that the outcome is unknown."""
    STORED = "stored"
    """Acts only on the store, in one transaction with its result. It may wait: see tools/stored.py."""


EffectRule = Effect | Callable[[Mapping[str, Any]], Effect]


class Asking(NamedTuple):
    """The circumstances of a call that may need leave."""

    usual: Confinement
    is_wary: bool
    """The task has had a refusal."""
    task: Task
    settings: Settings


class _LeanSchema(GenerateJsonSchema):
    """Every byte of a schema is paid for on every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        whole = super().model_schema(schema)
        return {key: whole[key] for key in ("type", "properties", "required") if key in whole}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default") in (None, False):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """Not every provider follows a $ref."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items()}


@dataclass(eq=False)
class Tool:
    run: ToolFunction
    effect_rule: EffectRule
    timeout: float | None = 60
    """None for a tool that keeps time itself."""
    quick: bool = False
    """It never takes long, so it stays in its local activity however busy the worker is."""
    asks_a_model: bool = False
    parallel: bool = False
    """Neighbouring calls of it run side by side, as reads do."""
    changes_files: bool = True
    """In the workspace, if it has any effect. A checkpoint is then taken first."""
    waits: bool = False
    """What changes in the workspace during such a call may be the user's work, which an undo must spare."""
    needs: Callable[[Asking, Mapping[str, Any]], tuple[Need, Confinement]] | None = None
    """The leave that a call needs, and what it may reach with it."""

    def __post_init__(self) -> None:
        function, self.name = self.run, self.run.__name__
        self.quick |= self.effect_rule is Effect.STORED
        _context, *parameters = inspect.signature(function).parameters.values()
        fields: dict[str, Any] = {
            p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
        }
        self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    def definition(self) -> dict[str, Any]:
        schema = self._arguments.model_json_schema(schema_generator=_LeanSchema)
        parameters = _inlined(schema, schema.pop("$defs", {}))
        description = " ".join((self.run.__doc__ or "").split())
        return {"name": self.name, "description": description, "parameters": parameters}

    def effect(self, arguments: Mapping[str, Any]) -> Effect:
        return self.effect_rule if isinstance(self.effect_rule, Effect) else self.effect_rule(arguments)

    def parse(self, text: str) -> dict[str, Any]:
        try:
            given = from_json(text.strip() or "{}", allow_inf_nan=False)
        except ValueError as error:
            raise ToolError(f"The arguments are not valid JSON ({error}), so nothing was run.") from None
        if not isinstance(given, dict):
            raise ToolError("The arguments must be a JSON object, so nothing was run.")
        # Models pad a call with nulls, and with blank parameters of other tools. Neither says anything.
        known = self._arguments.model_fields
        meant = {
            name: value for name, value in given.items() if value or (name in known and value is not None)
        }
        try:
            return dict(self._arguments.model_validate(meant))
        except ValidationError as error:
            problems = "; ".join(
                f"{json.dumps('.'.join(map(str, e['loc'])))}: {e['msg'].lower()}" for e in error.errors()[:10]
            )
            expected = ", ".join(known)
            raise ToolError(f"Invalid arguments ({problems}); {self.name} takes {expected}.") from None


def tool(effect: EffectRule, **traits: Any) -> Callable[[ToolFunction], Tool]:
    """Declare a tool. The traits are the fields of Tool."""
    return lambda function: Tool(function, effect, **traits)


class Registry:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self.definitions = [tool.definition() for tool in self._tools.values()]

    def resolve(self, call: ToolCall, blocked: Collection[str] = ()) -> tuple[Tool, dict[str, Any]]:
        if call.name in blocked:
            raise ToolError(f"{call.name} is not allowed in this session, so nothing was run.")
        if call.name not in self._tools:
            allowed = ", ".join(name for name in self._tools if name not in blocked)
            raise ToolError(f"There is no tool named {call.name!r}; the tools are {allowed}.")
        tool = self._tools[call.name]
        return tool, tool.parse(call.arguments)

    def plan(self, call: ToolCall) -> PlannedCall:
        """What a workflow may know of a call. An invented name is the model's text, so it is left out."""
        try:
            tool, arguments = self.resolve(call)
        except ToolError:
            name = call.name if call.name in self._tools else "unknown"
            return PlannedCall(tool=name, group="reads", pace="quick")
        group = "reads" if tool.effect(arguments) is Effect.READ else tool.name if tool.parallel else None
        # If another worker went on with one of these, it would pay again, or say that the outcome is unknown.
        is_unrepeatable = tool.asks_a_model or tool.effect(arguments) is Effect.ONCE
        pace = "quick" if tool.quick else "apart" if is_unrepeatable else "unknown"
        return PlannedCall(tool=tool.name, group=group, pace=pace)
