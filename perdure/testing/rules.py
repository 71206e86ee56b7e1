"""The checks that the APIs have in common. Each raises `ViolationError`."""

import base64
import json
import re
from collections.abc import Collection

from perdure.testing.views import Json

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


class ViolationError(Exception):
    """Why a real provider would refuse the request."""


class ExtraFieldError(ViolationError):
    def __init__(self, where: str, name: str, value: object) -> None:
        self.path = f"{where}.{name}" if where else name
        self.value = value
        super().__init__(f"{self.path}: Extra inputs are not permitted")


def require(condition: object, where: str, problem: str) -> None:
    if not condition:
        raise ViolationError(f"{where}: {problem}")


def check_fields(given: Json, known: Collection[str], where: str) -> None:
    for name, value in given.items():
        if name not in known:
            raise ExtraFieldError(where, name, value)


def check_streaming(body: Json) -> None:
    require(body.get("stream"), "stream", "the scripted model serves this API only as a stream")


def check_name(name: str, where: str) -> None:
    require(_NAME.fullmatch(name), where, f"invalid tool name {name!r}")


def check_tool(name: str, schema: Json, where: str) -> None:
    check_name(name, where)
    require(schema.get("type") == "object", where, f"the schema of {name!r} must be of type object")


def check_call(function: Json, where: str) -> None:
    check_name(function["name"], where)
    try:
        json.loads(function["arguments"])
    except (ValueError, TypeError):
        raise ViolationError(f"{where}: a tool call's arguments must be a string of JSON") from None


def check_length(value: str, limit: int, where: str) -> None:
    if len(value) > limit:
        raise ViolationError(
            f"Invalid '{where}': string too long. Expected a string with maximum length {limit}, "
            f"but got a string with length {len(value)} instead."
        )


def check_image(media_type: str, data: str, where: str) -> None:
    require(media_type in _IMAGE_TYPES, where, f"an image's media type must be one of {_IMAGE_TYPES}")
    try:
        decoded = base64.b64decode(data, validate=True)
    except ValueError:
        decoded = b""
    require(decoded, where, "an image's data must be valid base64")


def check_link(url: str, where: str) -> None:
    require(url.startswith(("http://", "https://")), where, "invalid image URL")


def check_image_url(url: object, where: str) -> None:
    if not isinstance(url, str):
        raise ViolationError(f"{where}: an image's URL must be a string")
    if url.startswith("data:"):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        check_image(media_type, data, where)
    else:
        check_link(url, where)
