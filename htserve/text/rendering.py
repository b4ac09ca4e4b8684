"""From a conversation to the text of its prompt, through one template."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from htserve.errors import UserError
from htserve.text.conversation import Conversation, Message, Tool
from htserve.text.history import split_thought, to_turns
from htserve.text.quoting import quote
from htserve.text.template import Template, Turn
from htserve.text.thoughts import EFFORT_KWARGS, THINKING_KWARGS, Thought, nearest_effort
from htserve.text.traits import find_traits

_SWITCH_WORDS = {"true": True, "1": True, "false": False, "0": False}
_QUESTION = {"role": "user", "content": "\u2981?"}  # starts as no real one does


@dataclass(frozen=True)
class Rendered:
    text: str  # quoted
    branch_places: list[int]
    thought: Thought | None  # the one that the reply may start with
    is_answer_begun: bool


class Renderer:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        self._template = Template(source, token_names)
        self.traits = find_traits(self._template, source)

    def render(self, conversation: Conversation) -> Rendered:
        history, begun = self._split_off_begun_reply(conversation)
        if begun.text or begun.reasoning:
            conversation = replace(conversation, thinking=bool(begun.reasoning))
        try:
            variables = self._variables(conversation)
            tools = [quote(_definition(tool)) for tool in conversation.offered]
            turns = to_turns(history, self.traits, tools)
        except RecursionError:
            raise UserError("the tools, arguments or template variables are nested too deeply") from None

        tools = tools if self.traits.lists_tools else []
        text = self._template.render(turns, tools, variables)
        header, n_passing = self._reply_header(tools, variables)
        if not text.endswith(header):  # after a tool's result, some templates let the model's turn go on
            header = header[len(header) - _shared_length(header[::-1], text[: -len(header) - 1 : -1]) :]
            n_passing = min(n_passing, len(header))
        places = self._branch_places(text, n_passing, turns, tools, variables)
        thought, opening = self._opening(header, begun, thinks=variables.get("enable_thinking") is not False)
        return Rendered(text + opening + quote(begun.text), places, thought, bool(begun.text))

    def close(self) -> None:
        self._template.close()

    def _split_off_begun_reply(self, conversation: Conversation) -> tuple[Sequence[Message], Message]:
        *earlier, last = conversation.messages
        if not conversation.continue_last or last.role != "assistant" or last.tool_calls:
            return conversation.messages, Message("assistant")
        return earlier, split_thought(last, self.traits.thought_tags, may_be_open=True)

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        """A null is left out, and a thinking switch such as "false" or 0 becomes the boolean that templates test."""
        given = conversation.template_kwargs
        variables: dict[str, Any] = quote({name: value for name, value in given.items() if value is not None})
        switches = [
            False if conversation.thinking_budget == 0 else conversation.thinking,
            *(_SWITCH_WORDS.get(str(given.get(name)).lower()) for name in THINKING_KWARGS),
        ]
        if (thinking := next((switch for switch in switches if switch is not None), None)) is not None:
            variables |= dict.fromkeys(THINKING_KWARGS, thinking)
        asked = next((variables[name] for name in EFFORT_KWARGS if name in variables), conversation.effort)
        if effort := nearest_effort(asked, self.traits.efforts):
            variables |= dict.fromkeys(EFFORT_KWARGS, effort)
        return variables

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

    def _opening(self, header: str, begun: Message, *, thinks: bool) -> tuple[Thought | None, str]:
        """The thought that the reply may start with, and what the prompt must hold of it after the `header`."""
        tags = self.traits.thought_tags
        if tags is None or (tags.closer in header and not tags.channels):
            return None, ""
        is_open = header.rstrip().endswith(tags.opener)
        so_far = ("" if is_open else tags.opening) + quote(begun.reasoning)
        if begun.text:
            return None, (so_far + tags.closing if begun.reasoning or is_open else "") + tags.answer_header
        if begun.reasoning:
            return Thought(tags, True, is_begun=True), so_far
        if tags.channels:  # these have no switch, but take an empty thought for one that is done
            return Thought(tags, False), "" if thinks else so_far + tags.closing
        if is_open and not thinks:
            return None, tags.closing
        return Thought(tags, is_open), ""


def _definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (characters are what is meant)
