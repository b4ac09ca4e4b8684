"""Reshapes the histories that clients really send into one that the template takes, and drops none of their text.

A message is reshaped by what comes before it, so that a longer history starts with the same tokens.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, takewhile
from typing import Any

import xxhash

from htserve.text.conversation import Message, ToolCall
from htserve.text.dialects import Dialect
from htserve.text.patterns import fill
from htserve.text.quoting import quote, well_formed
from htserve.text.template import Turn
from htserve.text.thoughts import ThoughtTags
from htserve.text.traits import Traits

FILLER = "..."  # a turn that the template demands and nobody took; some refuse an empty one
# Claude Code opens its system prompt with this line, whose hash differs in every request and would defeat the cache.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*;)+|[^\n]*)\s*")


def to_turns(history: Sequence[Message], traits: Traits, tools: list[Turn]) -> list[Turn]:
    """The template's `messages`, quoted as the definitions in `tools` are."""
    opening = list(takewhile(lambda message: message.role == "system", history))
    system = quote(_join(*(_BILLING_HEADER.sub("", message.text) for message in opening)))
    if tools and traits.dialect and not traits.lists_tools:
        system = _join(system, _tools_prompt(tools, traits.dialect))
    messages = [split_thought(_signed(message), traits.thought_tags) for message in history[len(opening) :]]
    messages = _merge(map(_quoted, messages), ("assistant",))
    messages = [each for each in messages if each.role in ("user", "tool") or each.text or each.tool_calls]
    messages = list(_order_results(messages, one_by_one=not traits.parallel_calls))
    if not traits.shows_calls:
        messages = [_spell_out_tools(message, traits.dialect) for message in messages]
    if not traits.lone_results:
        messages = list(_spell_out_lone_results(messages))
    if not traits.text_with_calls:
        messages = list(map(_text_as_thought, messages))
    if not traits.late_system:
        messages = _fold_system(messages)
    if not traits.any_order:
        messages = list(_take_turns(_merge(messages, ("user", "assistant"))))
    if tools and traits.tools_need_user and messages and messages[0].role != "user":
        messages.insert(0, Message("user", FILLER))
    if not any(message.role == "user" for message in messages):
        messages.insert(0, Message("user"))
    if system and traits.system:
        messages.insert(0, Message("system", system))
    elif system and messages[0].role == "user":
        messages[0] = Message("user", _join(system, messages[0].text))
    elif system:
        messages.insert(0, Message("user", system))
    return list(_turns(messages, traits))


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


def _quoted(message: Message) -> Message:
    """Its calls are quoted later, once their arguments have been decoded."""
    return replace(message, text=quote(message.text), reasoning=quote(message.reasoning))


def _tools_prompt(tools: list[Turn], dialect: Dialect) -> str:
    definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = dialect.write([("tool_name", {"argument_name": "value"})])
    return (
        f"You can call these tools:\n{definitions}\n\n"
        f"To call one, end your reply in this form, outside any code block, and wait for the result:\n{example}"
    )


def _signed(message: Message) -> Message:
    """Templates show no names, and several users must be told apart."""
    if message.role == "user" and message.name:
        return replace(message, text=f"{message.name}: {message.text}")
    return message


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


def _spell_out_tools(message: Message, dialect: Dialect | None = None) -> Message:
    """Even without a dialect, a chat that used tools under another model can go on."""
    if message.role == "tool":
        return Message("user", f"Tool result: {message.text}")
    if dialect and message.tool_calls:
        calls = [dialect.write([(quote(call.name), _arguments(call)) for call in message.tool_calls])]
    else:
        calls = [quote(f"Tool call: {call.name}({call.arguments})") for call in message.tool_calls]
    return replace(message, text=_join(message.text, *calls), tool_calls=())


def _spell_out_lone_results(messages: Iterable[Message]) -> Iterator[Message]:
    follows_call = False
    for message in messages:
        if message.role != "tool":
            follows_call = bool(message.tool_calls)
        yield message if follows_call else _spell_out_tools(message)


def _text_as_thought(message: Message) -> Message:
    if not message.tool_calls:
        return message
    return replace(message, text="", reasoning=_join(message.reasoning, message.text))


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


def _turns(messages: Iterable[Message], traits: Traits) -> Iterator[Turn]:
    id_pattern, numbers = traits.dialect.call_id if traits.dialect else "ID", count()
    calls: dict[str, tuple[str, str]] = {}  # the name and the template's id of each call so far, by the client's id
    for message in messages:
        turn: Turn = {"role": message.role, "content": message.text}
        if message.reasoning:
            turn |= traits.thought_form(message.reasoning, message.text)
        for call in message.tool_calls:
            name = quote(call.name)
            call_id = fill(id_pattern, ID=_short_id(call.id), NAME=name, NUMBER=str(next(numbers)))
            calls[call.id] = name, call_id
            function = {"name": name, "arguments": _arguments(call)}
            turn.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        if message.role == "tool":
            name, call_id = calls.get(message.tool_call_id, (quote(message.name), _short_id(message.tool_call_id)))
            turn |= {"tool_call_id": call_id, "name": name}
        yield turn


def _arguments(call: ToolCall) -> dict[str, Any]:
    """Templates need an object. What is not one is still shown, so that the model sees what went wrong."""
    text = well_formed(call.arguments)
    try:
        value = json.loads(text.strip() or "null")
        if isinstance(value, str):  # encoded twice
            value = json.loads(value)
    except (ValueError, RecursionError):
        value = text
    arguments = {} if value is None else value if isinstance(value, dict) else {"invalid_arguments": text}
    return dict(quote(arguments))


def _short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return xxhash.xxh3_64_hexdigest(well_formed(call_id).encode())[:9]
