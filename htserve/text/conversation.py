"""A request and its reply as every protocol means them."""

from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text; in a history it may be empty or broken


@dataclass(frozen=True)
class Message:
    """A developer message is a system message. Any order of roles is accepted."""

    role: Role
    text: str = ""
    reasoning: str = ""  # an assistant's thought
    tool_calls: tuple[ToolCall, ...] = ()  # an assistant's
    tool_call_id: str = ""  # the call that a tool message answers
    name: str = ""  # of the user who speaks, or of the tool that answers


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # a JSON schema; empty for a tool that takes none
    strict: bool = False  # its calls must match the schema, even when the model is free not to call


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # with "required", the one tool to call
    parallel: bool = True  # whether a reply may hold several calls
    allowed: frozenset[str] | None = None  # the tools that may be called, if not all; the prompt still lists all

    def allows(self, name: str) -> bool:
        return self.name in (None, name) and (self.allowed is None or name in self.allowed)


@dataclass(frozen=True)
class JsonSchema:
    """JSON-object mode is the schema `{"type": "object"}`."""

    schema: dict[str, Any]


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Grammar:
    text: str  # Lark or GBNF


OutputFormat = JsonSchema | Regex | Grammar


@dataclass(frozen=True)
class Conversation:
    """Strings may hold lone surrogates, which become U+FFFD."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_format: OutputFormat | None = None
    thinking: bool | None = None  # None leaves it to `template_kwargs`, and then to the template
    effort: str | None = None  # a level such as "low", for a template that reads one
    thinking_budget: int | None = None  # the tokens after which a thought is closed
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    continue_last: bool = False  # the reply goes on from the last message, if that is an assistant's

    @property
    def offered(self) -> tuple[Tool, ...]:
        """The tools that the prompt lists."""
        return () if self.tool_choice.mode == "none" else self.tools

    @property
    def promises_a_form(self) -> bool:
        """Whether a grammar may have to bind the reply."""
        strict = any(tool.strict for tool in self.tools)
        is_chosen = self.tool_choice.mode == "required" or self.tool_choice.allowed is not None
        return strict or is_chosen or self.output_format is not None


# A reply streams as these events. None of them holds an empty string.


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """Of the latest call. Its fragments add up to a JSON object, unless the call was left unfinished."""

    text: str


Event = ReasoningDelta | TextDelta | CallStart | ArgumentsDelta
