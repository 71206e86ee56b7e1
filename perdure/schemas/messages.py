"""The stored form of a conversation. It is the same whichever provider is, or will be, in use."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from perdure.schemas.base import Schema, Text

Unanswered = Literal["failed", "stopped", "paused", "timed out"]


class UserMessage(Schema):
    role: Literal["user"] = "user"
    content: Text
    speaker: Text = ""
    """In a group, who said it."""
    images: tuple[str, ...] = ()
    """URLs, usually `data:` ones."""
    piped_from: int | None = None
    """Where text that the user only passed on begins."""
    sent: str | None = None
    """The time as the model is told it. It goes here so that the system prompt never varies."""
    goal: Text = ""
    """What the model is told of the check that ends its turn."""
    events: tuple[Text, ...] = ()
    """What Perdure has to tell, such as a subagent's result. `content` is only ever the user's words."""
    interrupts: bool = False
    """It joined a turn at a point where the model was to speak next."""

    @property
    def request(self) -> str:
        said = f"[{self.speaker}] {self.content}" if self.speaker else self.content
        return "\n\n".join(filter(None, [said, self.goal]))

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.request, *self.events]))


class ToolCall(Schema):
    id: Text
    """Only for the provider that issued it. Calls are told apart by their step key."""
    name: Text
    arguments: Text
    """As the model wrote them, so not always JSON."""
    extra: dict[str, Any] | None = None
    """Gemini's thought signature."""


class Usage(Schema):
    prompt_tokens: int = 0
    """Including those read from or written to a cache."""
    completion_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | None = None
    """US dollars. None if the model's price is not known."""
    estimated: bool = False
    """The provider gave no counts."""


class AssistantMessage(Schema):
    role: Literal["assistant"] = "assistant"
    content: Text
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The model reached its output limit."""
    call_as_text: bool = False
    """It wrote a tool call as text, which was taken out and not run."""
    stands_for: Unanswered | None = None
    """Set on the note that closes a turn with no answer."""
    model: str | None = None
    """As `name@provider`."""
    usage: Usage = Usage()
    request_bytes: int = 0
    """With `usage`, tells how many tokens this conversation takes per byte."""
    reasoning: Text = ""
    reasoning_field: str | None = None
    """The Chat Completions field in which the reasoning came, and so goes back."""
    sealed: tuple[dict[str, Any], ...] = ()
    """Signed or encrypted parts in the provider's own form, replayed to the same model only."""

    @classmethod
    def closing(cls, ending: Unanswered, progress: str = "") -> Self:
        """Without this, the model takes up an abandoned request along with the next one."""
        return cls(
            content=f"{progress}\n\n[This turn ended unfinished: {ending}.]".lstrip(), stands_for=ending
        )


OUTCOME_UNKNOWN = (
    "This call was interrupted and its outcome is unknown: it may have had all, some or none of its "
    "effect. It was not run again. Check before you repeat it."
)


class ToolResult(Schema):
    role: Literal["tool"] = "tool"
    call_id: str
    name: str
    content: Text
    failed: bool = False
    keep: Literal["answer", "plan"] | None = None
    """Compaction keeps the user's answer to a question, and the latest to-do list."""
    ends_turn: str = ""
    """Why the model gets no further step, for the user."""


Message = Annotated[UserMessage | AssistantMessage | ToolResult, Field(discriminator="role")]
