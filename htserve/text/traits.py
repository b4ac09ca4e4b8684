"""What a chat template can take, found by trying it on small conversations."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from htserve.errors import UserError
from htserve.text.dialects import Dialect
from htserve.text.formats import dialect_to_teach, find_dialect
from htserve.text.patterns import fill
from htserve.text.template import Template, Turn
from htserve.text.thoughts import EFFORT_KWARGS, EFFORTS, THINKING_KWARGS, THOUGHT_TAGS, ThoughtTags

ThoughtForm = Callable[[str, str], Turn]  # from a past thought and the text after it to the fields that hold them
THOUGHT_FORMS: tuple[ThoughtForm, ...] = (
    lambda thought, text: {"reasoning_content": thought},
    lambda thought, text: {"reasoning": thought},
    lambda thought, text: {"thinking": thought},
    lambda thought, text: {"content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]},
)


@dataclass(frozen=True)
class Traits:
    dialect: Dialect | None  # None if the model has no way to call tools that can be read back
    lists_tools: bool  # or else the system prompt must
    shows_calls: bool  # or else past calls and their results must be spelled out as text
    text_with_calls: bool  # it takes an assistant's text together with a thought and calls, and keeps their order
    lone_results: bool  # it shows a result that follows no call
    thought_tags: ThoughtTags | None
    thought_form: ThoughtForm
    efforts: tuple[str, ...]  # the levels that it takes, lowest first; none if it reads no effort
    ignores_user: bool  # it renders without the user's text, as a mere name does
    parallel_calls: bool
    system: bool  # it shows a system message that comes first
    late_system: bool  # it shows any other in its place
    any_order: bool  # users and assistants need not take turns
    tools_need_user: bool  # it puts the tools in the first turn, and takes that for a user's whoever spoke


def find_traits(template: Template, source: str) -> Traits:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}, "required": []}
    function = {"name": "probe_tool", "description": "probe_purpose", "parameters": parameters}

    def rendered(*turns: Turn, tools: bool = False, **variables: Any) -> str:
        try:
            return template.render(list(turns), [{"type": "function", "function": function}] * tools, variables)
        except UserError:
            return ""

    def shown(*turns: Turn, tools: bool = False) -> str:
        """The prompt, or "" unless it has every turn's text, in order."""
        prompt = rendered(*turns, tools=tools)
        places = [prompt.find(turn["content"]) for turn in turns if turn["content"]]
        return prompt if -1 not in places and places == sorted(places) else ""

    system, late = ({"role": "system", "content": text} for text in ("probe_rule", "probe_notice"))
    user, again = ({"role": "user", "content": text} for text in ("probe_question", "probe_request"))
    answer = {"role": "assistant", "content": "probe_answer"}

    @functools.cache
    def with_call(call_id: str) -> str:
        return shown(user, *_calls(1, call_id), tools=True)

    lists_tools = "probe_purpose" in shown(user, tools=True)
    taught = None if lists_tools else dialect_to_teach(source)
    own = None if taught else find_dialect(lambda dialect: with_call(dialect.call_id), "probe_tool", "key")
    call_id = own.call_id if own else "ID"
    call, result = _calls(1, call_id)

    def shows_thought(form: ThoughtForm) -> bool:
        """In a tool loop, where templates keep it. One that expects no list of blocks may print it as it is."""
        reply, *results = (call, result) if own else [answer]
        prompt = rendered(user, reply | form("probe_thought", reply["content"]), *results, tools=bool(own))
        return "probe_thought" in prompt and not re.search("probe_thought['\"]", prompt)

    def takes_effort(level: str) -> bool:
        variables: dict[str, Any] = dict.fromkeys(THINKING_KWARGS, True) | dict.fromkeys(EFFORT_KWARGS, level)
        return bool(rendered(user, **variables))

    tags = next((tags for tags in THOUGHT_TAGS if tags.is_in(source)), None)
    thought_form = next(filter(shows_thought, THOUGHT_FORMS), THOUGHT_FORMS[0])
    efforts = (tags.efforts if tags else EFFORTS) if any(name in source for name in EFFORT_KWARGS) else ()
    wordy = rendered(user, call | answer | thought_form("probe_thought", answer["content"]), result, tools=True)
    return Traits(
        dialect=own or taught,
        lists_tools=lists_tools,
        shows_calls=own is not None,
        text_with_calls=not own or wordy.find("probe_answer") < wordy.find("probe_result"),
        lone_results=bool(shown(user, answer, result, tools=True)),
        thought_tags=tags,
        thought_form=thought_form,
        efforts=tuple(filter(takes_effort, efforts)),
        ignores_user=bool(rendered(user)) and not shown(user),
        parallel_calls=bool(taught) or "probe_value1" in shown(user, *_calls(2, call_id), tools=True),
        system=bool(shown(system, user) and (not own or shown(system, user, call, result, tools=True))),
        late_system=bool(shown(system, user, answer, late, again) and shown(system, user, late)),
        any_order=bool(shown(answer, user, again)),
        tools_need_user=lists_tools and "probe_value0" not in shown(call, result, user, tools=True),
    )


def _calls(n_calls: int, id_pattern: str) -> list[Turn]:
    """An assistant's calls and their results."""
    calls, results = [], []
    for index in range(n_calls):
        function = {"name": "probe_tool", "arguments": {"key": f"probe_value{index}"}}
        call_id = fill(id_pattern, ID=f"probeid0{index}", NAME="probe_tool", NUMBER=str(index))
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(
            {"role": "tool", "tool_call_id": call_id, "name": "probe_tool", "content": f"probe_result{index}"}
        )
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
