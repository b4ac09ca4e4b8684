"""What several protocols spell alike."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from htserve.errors import UserError
from htserve.messages import MAX_TOP_LOGPROBS
from htserve.text.conversation import JsonSchema, ToolChoice

LOWEST_LOGPROB = -9999.0  # JSON has no infinity or NaN; as the first argument of max, it replaces both

Name = Annotated[str, Meta(min_length=1)]
Effort = Annotated[
    str, Meta(description='"none" and "off" turn thinking off, any other on. A level goes to the template.')
]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Texts = str | Annotated[list[int | str | list[int]], Meta(min_length=1)]


def each_text(texts: Texts) -> list[str | list[int]]:
    if isinstance(texts, str):
        return [texts]
    tokens = [item for item in texts if isinstance(item, int)]
    several = [item for item in texts if not isinstance(item, int)]
    if tokens and several:
        raise UserError("Give text, a list of token ids, or a list of either, but not a mixture.")
    return several or [tokens]


def choice_among(names: Collection[str], mode: Literal["auto", "required"], *, parallel: bool) -> ToolChoice:
    """OpenAI's `allowed_tools`."""
    if not names and mode == "required":
        raise UserError("tool_choice requires a call, but allows no function or custom tool.")
    return ToolChoice(mode, parallel=parallel, allowed=frozenset(names)) if names else ToolChoice("none")


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None

    def parsed(self) -> JsonSchema | None:
        if self.type == "json_schema" and self.schema is None:
            raise UserError("A json_schema format needs a schema.")
        if self.type == "text" and self.schema is not None:
            raise UserError('A format with a schema needs the type "json_schema".')
        return None if self.type == "text" else JsonSchema({"type": "object"} if self.schema is None else self.schema)


class FormatConfig(Struct):
    format: Format | None = None
