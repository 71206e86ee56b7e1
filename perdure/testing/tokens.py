"""Token counts, at four bytes a token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from perdure.testing.script import Reply, Request
from perdure.testing.views import Json

_IMAGE_TOKENS = 1000


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    """Including those read from the cache and written to it."""
    completion_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def cache_details(self) -> dict[str, int]:
        """As both of OpenAI's APIs name them."""
        return {"cached_tokens": self.cached_tokens, "cache_write_tokens": self.cache_write_tokens}


def usage_of(request: Request, reply: Reply) -> Usage:
    output = reply.reasoning + reply.text + "".join(arguments for _, arguments in reply.calls)
    return replace(Usage(prompt_tokens(request), 1 + len(output) // 4), **(reply.usage or {}))


def prompt_tokens(request: Request) -> int:
    conversation = request.body["input" if request.api == "responses" else "messages"]
    images = [] if isinstance(conversation, str) else list(_images(conversation))
    return (request.size - sum(map(len, images))) // 4 + _IMAGE_TOKENS * len(images)


def _images(parts: list[Json]) -> Iterator[str]:
    """The base64 of each image, which is empty for a link."""
    for part in parts:
        match part.get("type"):
            case "image":
                yield part["source"].get("data", "")
            case "image_url":
                yield part["image_url"]["url"].partition(";base64,")[2]
            case "input_image":
                yield part["image_url"].partition(";base64,")[2]
            case _ if isinstance(inner := part.get("content") or part.get("output"), list):
                yield from _images(inner)
