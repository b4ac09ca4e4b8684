"""From a conversation to the prompt that the model reads."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.messages import Constraint
from htserve.text.constraints import Constrainer
from htserve.text.conversation import Conversation, Message, OutputFormat, Tool
from htserve.text.detokenizer import Detokenizer
from htserve.text.history import to_turns
from htserve.text.quoting import quote, well_formed
from htserve.text.reply import ReplyFormat, ReplyParser
from htserve.text.template import Template, Turn
from htserve.text.thoughts import Thought
from htserve.text.tokenizer import Tokenizer
from htserve.text.traits import find_traits

RESERVED_KWARGS = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})
THINKING_KWARGS = ("enable_thinking", "thinking")  # Qwen's name and DeepSeek's
_SWITCH_WORDS = {"true": True, "1": True, "false": False, "0": False}
_QUESTION = {"role": "user", "content": "\u2981?"}  # starts as no real one does


@dataclass(frozen=True)
class Prompt:
    """Each choice of a reply is read by its own pair: `parser.feed(detokenizer.feed(tokens))`."""

    tokens: list[int]
    branch_points: list[int]
    constraint: Constraint | None
    _tokenizer: Tokenizer
    _reply: ReplyFormat

    def detokenizer(self, stop: Sequence[str] = ()) -> Detokenizer:
        """It keeps the control tokens that the parser needs, and looks for `stop` only outside the thought."""
        thought, dialect, markers = self._reply.thought, self._reply.dialect, self._tokenizer.vocabulary.markers
        needed = [
            *(dialect.markers if dialect else ()),
            *((thought.tags.opener, thought.tags.closer) if thought else ()),
        ]
        shown = [markers[text] for text in needed if text in markers]
        return Detokenizer(self._tokenizer, stop, shown=shown, thought=thought)

    def parser(self) -> ReplyParser:
        return ReplyParser(self._reply)


class Chat:
    """Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, template: str | None = None) -> None:
        """`template` is Jinja source to use in place of the file's. One that does not compile raises `UserError`.

        A file without a template is accepted, and `prepare` then says that only text completions work.
        """
        source = checkpoint.metadata.string("tokenizer.chat_template", "") if template is None else template
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        token_names = {name: "" if token is None else tokenizer.decode([token]) for name, token in named.items()}
        self._tokenizer = tokenizer
        self._has_template = bool(source)
        self._template = Template(source, token_names)
        self._traits = find_traits(self._template, source)
        self._constrainer = Constrainer(tokenizer)

    def prepare(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        """Blocks, so call it off the event loop.

        Raises `PromptTooLong` beyond `limit` tokens, and `UserError` for what the template or the grammar cannot do:
        tools without a way to call them, a choice of a tool that is not offered, a schema that cannot be enforced.
        A billing header that opens the system prompt is dropped here, so protocols pass it on as it came.
        """
        self._check(conversation)
        choice = conversation.tool_choice
        history, begun = _split_off_begun_reply(conversation)
        try:
            variables = _variables(replace(conversation, thinking=False) if begun else conversation)
            offered = () if choice.mode == "none" else conversation.tools
            turns = to_turns(history, self._traits, with_tools=bool(offered))
            tools = [quote(_definition(tool)) for tool in offered]
        except RecursionError:
            raise UserError("the tools, arguments or template variables are nested too deeply") from None

        text = self._template.render(turns, tools, variables)
        header, n_passing = self._reply_header(tools, variables)
        places = self._branch_places(text, n_passing, turns, tools, variables)
        thought, closing = self._thought(header, wanted=variables.get("enable_thinking") is not False)
        tokens, branch_points = self._tokenizer.encode_quoted(text + closing + quote(begun), places, limit=limit)
        if not tokens:
            raise UserError("the chat template made an empty prompt of this conversation")

        dialect = self._traits.dialect if conversation.tools else None
        output_format = conversation.output_format
        constraint: Constraint | None
        if dialect and offered and conversation.promises_a_form:
            constraint = self._constrainer.for_tools(dialect, offered, choice, output_format, thought)
        else:
            constraint = self._constrainer.for_format(output_format, thought) if output_format else None
        if constraint and begun:
            raise UserError("a reply that is already begun cannot be constrained; remove the last assistant message")
        reply = ReplyFormat(
            thought=None if begun else thought,
            dialect=dialect if offered or not constraint else None,
            schemas={tool.name: tool.parameters for tool in conversation.tools},
            offered_only=constraint is not None,
            max_calls=0 if choice.mode == "none" else None if choice.parallel else 1,
            verbatim=output_format is not None,
            leading_space=self._tokenizer.adds_space and not (begun or constraint),
        )
        return Prompt(tokens, sorted(set(branch_points) - {0}), constraint, self._tokenizer, reply)

    def constrain(self, output_format: OutputFormat) -> Constraint:
        """The checked constraint for a text completion. Blocks, like `prepare`."""
        return self._constrainer.for_format(output_format)

    def close(self) -> None:
        """Fails the calls that are still rendering, or that wait for the process that tries grammars."""
        self._template.close()
        self._constrainer.close()

    def _check(self, conversation: Conversation) -> None:
        choice, names = conversation.tool_choice, [tool.name for tool in conversation.tools]
        if not self._has_template:
            raise UserError("this model has no chat template; use text completions, or serve it with --chat-template")
        if not conversation.messages:
            raise UserError("the conversation is empty; send at least one message")
        if reserved := RESERVED_KWARGS & conversation.template_kwargs.keys():
            raise UserError(f"chat_template_kwargs cannot set {min(reserved)!r}, which the server sets itself")
        for name in names:
            if not name or name != well_formed(name).strip() or not set(name).isdisjoint("<>[\n"):
                raise UserError(f"{name!r} cannot be a tool's name; use letters, digits, '_', '-' and '.'")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"two tools are named {repeated[0]!r}; give each its own name")
        if choice.name is not None and choice.name not in names:
            raise UserError(f"tool_choice names {choice.name!r}, which is not among the tools")
        if choice.mode == "required" and not names:
            raise UserError("tool_choice requires a call, but no tools are offered")
        if names and choice.mode != "none" and self._traits.dialect is None:
            raise UserError(
                "this model's chat template has no way to call tools that htserve can read; send the request without "
                "tools, or serve the model with a --chat-template that has one"
            )

    def _reply_header(self, tools: list[Turn], variables: dict[str, Any]) -> tuple[str, int]:
        """What follows the last user's text in a prompt, and how much of its end is gone once the reply is history."""
        next_turn = [_QUESTION, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        header, later = (
            self._template.render(turns, tools[:1], variables).rpartition(_QUESTION["content"])[2]
            for turns in ([_QUESTION], next_turn)
        )
        return header, len(header) - _shared_length(header, later)

    def _branch_places(
        self, text: str, n_passing: int, turns: list[Turn], tools: list[Turn], variables: dict[str, Any]
    ) -> list[int]:
        """The last character that the next turn shares, and the last that a new chat with this system prompt shares.

        The token that holds such a character may merge with what follows, so a branch point lies just before it.
        """
        places = [len(text) - n_passing - 1]
        system = turns[:1] if turns[0]["role"] == "system" else []
        if system or tools:
            new_chat = self._template.render([*system, _QUESTION], tools, variables)
            places.append(_shared_length(text, new_chat) - 1)
        return [place for place in places if place > 0]

    def _thought(self, header: str, *, wanted: bool) -> tuple[Thought | None, str]:
        """The thought that the reply may start with, and the text that closes one that is open but not wanted."""
        tags = self._traits.thought_tags
        if tags is None or tags.closer in header:
            return None, ""
        is_open = header.rstrip().endswith(tags.opener)
        if is_open and not wanted:
            return None, f"\n{tags.closer}{tags.gap}"
        return Thought(tags, is_open), ""


def _split_off_begun_reply(conversation: Conversation) -> tuple[Sequence[Message], str]:
    *earlier, last = conversation.messages
    if conversation.continue_last and last.role == "assistant" and not last.tool_calls:
        return earlier, last.text
    return conversation.messages, ""


def _variables(conversation: Conversation) -> dict[str, Any]:
    """A null is left out, and a thinking switch such as "false" or 0 becomes the boolean that templates test for."""
    given = conversation.template_kwargs
    variables: dict[str, Any] = quote({name: value for name, value in given.items() if value is not None})
    switches = [conversation.thinking, *(_SWITCH_WORDS.get(str(given.get(name)).lower()) for name in THINKING_KWARGS)]
    if (thinking := next((switch for switch in switches if switch is not None), None)) is not None:
        variables |= dict.fromkeys(THINKING_KWARGS, thinking)
    return variables


def _definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (characters are what is meant)
