"""The stored form of a conversation."""

from typing import Annotated, Literal

from pydantic import Field

from perdure.schemas.base import Schema, Text


class UserMessage(Schema):
    role: Literal["user"] = "user"
    content: Text


class ToolCall(Schema):
    id: Text
    """Only for the provider. Calls are told apart by their step key."""
    name: Text
    arguments: Text
    """As the model wrote them, so not always JSON."""


class Usage(Schema):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class AssistantMessage(Schema):
    role: Literal["assistant"] = "assistant"
    content: Text
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The model reached its output limit."""
    model: str | None = None
    usage: Usage = Usage()


class ToolResult(Schema):
    role: Literal["tool"] = "tool"
    call_id: str
    name: str
    content: Text
    failed: bool = False


Message = Annotated[UserMessage | AssistantMessage | ToolResult, Field(discriminator="role")]
