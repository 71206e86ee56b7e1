"""How much of a session's transcript the model is shown. The transcript itself is never changed."""

from typing import NamedTuple

from perdure.schemas.base import Schema, Text
from perdure.schemas.messages import Message

Position = tuple[int, int]
"""A turn and a step."""


class Step(NamedTuple):
    """An input, or a reply with its tool results. Compaction never parts these."""

    position: Position
    messages: tuple[Message, ...]
    stored_at: float
    seconds: float
    """From its first message to its last."""


class Context(Schema):
    summarised_before: Position = (0, 0)
    summary: Text = ""
    # The user's own words from the summarised part, which no model gets to paraphrase.
    opening: Text = ""
    constraints: tuple[Text, ...] = ()
    requests: tuple[Text, ...] = ()
    """Since the last answer: the open request, and any that it says to go on with."""
    request_images: tuple[str, ...] = ()

    pruned_before: Position = (0, 0)
    """Earlier tool output is replaced by placeholders."""
    unsealed_before: Position = (0, 0)
    """Earlier sealed reasoning is left out: Anthropic binds it to the exact text that preceded it."""
    unsigned_before: Position = (0, 0)
    """Earlier thought signatures are left out too, because the provider refused one."""
    imageless_before: Position = (0, 0)
    """Earlier images are left out, for the same reason."""
    dropped_turns: tuple[int, ...] = ()
