"""Rewrites a tool's JSON Schema into the subset that every provider accepts, with the same meaning."""

from typing import Any

_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")


def portable(schema: Any) -> Any:
    if isinstance(schema, list):
        return [portable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if "anyOf" in result and "type" in result:  # Kimi wants the type in each branch.
        shared = {key: result.pop(key) for key in ("type", "items") if key in result}
        result["anyOf"] = [shared | branch for branch in result["anyOf"]]
    kind = result.get("type")
    if kind == "array" or (isinstance(kind, list) and "array" in kind):  # Gemini wants `items`.
        result.setdefault("items", {})
    for key in result.keys() & _HOLD_SCHEMAS:
        result[key] = portable(result[key])
    for key in result.keys() & _HOLD_SCHEMAS_BY_NAME:
        result[key] = {name: portable(each) for name, each in result[key].items()}
    return result
