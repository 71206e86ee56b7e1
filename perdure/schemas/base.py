from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)


def well_formed(text: str) -> str:
    """Replace the lone surrogates that JSON escapes and file names allow and UTF-8 does not."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


Text = Annotated[str, BeforeValidator(lambda value: well_formed(value) if isinstance(value, str) else value)]
"""Text from outside."""
