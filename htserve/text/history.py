"""Reshapes the histories that clients really send into one that the template takes, and drops none of their text.

A message is reshaped by what comes before it, so that a longer history starts with the same tokens.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

import xxhash

from htserve.text.conversation import Message, ToolCall
from htserve.text.quoting import quote, well_formed
from htserve.text.template import Turn
from htserve.text.thoughts import ThoughtTags
from htserve.text.traits import ThoughtForm, Traits

FILLER = "..."  # a turn that the template demands and nobody took; some refuse an empty one
# Claude Code opens its system prompt with this line, whose hash differs in every request and would defeat the cache.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*;)+|[^\n]*)\s*")


def to_turns(history: Sequence[Message], traits: Traits, *, with_tools: bool) -> list[Turn]:
    """The template's `messages`, quoted."""
    opening = list(takewhile(lambda message: message.role == "system", history))
    system = _join(*(_BILLING_HEADER.sub("", message.text) for message in opening))
    messages = [split_thought(_signed(message), traits.thought_tags) for message in history[len(opening) :]]
    messages = _merge(messages, ("assistant",))
    messages = [
        message for message in messages if message.role in ("user", "tool") or message.text or message.tool_calls
    ]
    messages = list(_order_results(messages, one_by_one=not traits.parallel_calls))
    if traits.dialect is None:
        messages = list(map(_spell_out_tools, messages))
    if not traits.late_system:
        messages = _fold_system(messages)
    if not traits.any_order:
        messages = list(_take_turns(_merge(messages, ("user", "assistant"))))
    if with_tools and traits.tools_need_user and messages and messages[0].role != "user":
        messages.insert(0, Message("user", FILLER))
    if not any(message.role == "user" for message in messages):
        messages.insert(0, Message("user"))
    if system and traits.system:
        messages.insert(0, Message("system", system))
    elif system and messages[0].role == "user":
        messages[0] = Message("user", _join(system, messages[0].text))
    elif system:
        messages.insert(0, Message("user", system))
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    return [quote(_turn(message, names, traits.thought_form)) for message in messages]


def split_thought(message: Message, tags: ThoughtTags | None, *, may_be_open: bool = False) -> Message:
    """Some clients keep a thought in the text, tags and all."""
    if message.role != "assistant" or tags is None or not message.text.lstrip().startswith(tags.opener):
        return message
    thought, closer, text = message.text.lstrip().removeprefix(tags.opener).partition(tags.closer)
    if closer:
        return replace(message, text=text.lstrip(), reasoning=message.reasoning or thought.strip())
    return replace(message, text="", reasoning=thought.lstrip()) if may_be_open else message


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _signed(message: Message) -> Message:
    """Templates show no names, and several users must be told apart."""
    return (
        replace(message, text=f"{message.name}: {message.text}") if message.role == "user" and message.name else message
    )


def _merge(messages: Iterable[Message], roles: tuple[str, ...]) -> list[Message]:
    """Makes one message of each run that has one of these roles."""
    merged = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role in roles:
            text, reasoning = _join(*(each.text for each in run)), _join(*(each.reasoning for each in run))
            run = [Message(role, text, reasoning, tuple(call for each in run for call in each.tool_calls))]
        merged += run
    return merged


def _order_results(messages: Sequence[Message], *, one_by_one: bool) -> Iterator[Message]:
    """Puts results in the order of their calls, which is all that pairs them in most prompts."""
    index = 0
    while index < len(messages):
        message, first = messages[index], index + 1
        index = first
        while message.tool_calls and index < len(messages) and messages[index].role == "tool":
            index += 1
        places = {call.id: place for place, call in enumerate(message.tool_calls)}
        results = sorted(messages[first:index], key=lambda result: places.get(result.tool_call_id, len(places)))
        if one_by_one and len(message.tool_calls) > 1:
            for place, call in enumerate(message.tool_calls):
                yield replace(Message("assistant") if place else message, tool_calls=(call,))
                yield from results[place : place + 1]
            yield from results[len(message.tool_calls) :]
        else:
            yield from (message, *results)


def _spell_out_tools(message: Message) -> Message:
    """A chat that used tools under another model can go on under one that has none."""
    if message.role == "tool":
        return Message("user", f"Tool result: {message.text}")
    calls = (f"Tool call: {call.name}({call.arguments})" for call in message.tool_calls)
    return replace(message, text=_join(message.text, *calls), tool_calls=())


def _fold_system(messages: Iterable[Message]) -> list[Message]:
    """A late system message stays in its place, as part of the user's or tool's turn before it if there is one."""
    folded: list[Message] = []
    for message in _merge(messages, ("system",)):
        if message.role != "system":
            folded.append(message)
        elif folded and folded[-1].role != "assistant":
            folded[-1] = replace(folded[-1], text=_join(folded[-1].text, message.text))
        else:
            folded.append(Message("user", message.text))
    return folded


def _take_turns(messages: Iterable[Message]) -> Iterator[Message]:
    """Has users and assistants alternate, a user first. Calls and results belong to the assistant's turn."""
    is_users_turn = True
    for message in messages:
        if message.role != "system":
            if is_users_turn != (message.role == "user"):
                yield Message("user" if is_users_turn else "assistant", FILLER)
            is_users_turn = message.role == "assistant" and not message.tool_calls
        yield message


def _turn(message: Message, names: dict[str, str], thought_form: ThoughtForm) -> Turn:
    turn: Turn = {"role": message.role, "content": message.text}
    if message.reasoning:
        turn |= thought_form(message.reasoning, message.text)
    if message.tool_calls:
        turn["tool_calls"] = list(map(_call, message.tool_calls))
    if message.role == "tool":
        name = names.get(message.tool_call_id, message.name)
        turn |= {"tool_call_id": _short_id(message.tool_call_id), "name": name}
    return turn


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": _arguments(well_formed(call.arguments))}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def _arguments(text: str) -> dict[str, Any]:
    """Templates need an object. What is not one is still shown, so that the model sees what went wrong."""
    try:
        value = json.loads(text.strip() or "null")
        if isinstance(value, str):  # encoded twice
            value = json.loads(value)
    except (ValueError, RecursionError):
        value = text
    return {} if value is None else value if isinstance(value, dict) else {"invalid_arguments": text}


def _short_id(call_id: str) -> str:
    """Mistral's templates, the only ones to show ids, insist on nine letters or digits."""
    return xxhash.xxh3_64_hexdigest(well_formed(call_id).encode())[:9]
