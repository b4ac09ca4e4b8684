"""What a chat template can take, found by trying it on small conversations."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from htserve.errors import UserError
from htserve.text.dialects import Dialect, find_dialect
from htserve.text.template import Template, Turn
from htserve.text.thoughts import EFFORT_KWARG, EFFORTS, THINKING_KWARGS, THOUGHT_TAGS, ThoughtTags

ThoughtForm = Callable[[str, str], Turn]  # from a past thought and the text after it to the fields that hold them
THOUGHT_FORMS: tuple[ThoughtForm, ...] = (
    lambda thought, text: {"reasoning_content": thought},
    lambda thought, text: {"reasoning": thought},
    lambda thought, text: {"thinking": thought},
    lambda thought, text: {"content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]},
)


@dataclass(frozen=True)
class Traits:
    dialect: Dialect | None  # None if it shows no tools, or shows calls in a way that cannot be read back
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

    with_call = shown(user, *_calls(1), tools=True)
    dialect = find_dialect(with_call) if "probe_purpose" in with_call else None

    def shows_thought(form: ThoughtForm) -> bool:
        """In a tool loop, where templates keep it. One that expects no list of blocks may print it as it is."""
        reply, *results = _calls(1) if dialect else [answer]
        prompt = rendered(user, reply | form("probe_thought", reply["content"]), *results, tools=bool(dialect))
        return "probe_thought" in prompt and not re.search("probe_thought['\"]", prompt)

    def takes_effort(level: str) -> bool:
        variables: dict[str, Any] = dict.fromkeys(THINKING_KWARGS, True) | {EFFORT_KWARG: level}
        return bool(rendered(user, **variables))

    return Traits(
        dialect=dialect,
        thought_tags=next((tags for tags in THOUGHT_TAGS if tags.opener in source or tags.closer in source), None),
        thought_form=next(filter(shows_thought, THOUGHT_FORMS), THOUGHT_FORMS[0]),
        efforts=tuple(filter(takes_effort, EFFORTS)) if EFFORT_KWARG in source else (),
        ignores_user=bool(rendered(user)) and not shown(user),
        parallel_calls="probe_value1" in shown(user, *_calls(2), tools=True),
        system=bool(shown(system, user) and (not dialect or shown(system, user, *_calls(1), tools=True))),
        late_system=bool(shown(system, user, answer, late, again) and shown(system, user, late)),
        any_order=bool(shown(answer, user, again)),
        tools_need_user="probe_value0" not in shown(*_calls(1), user, tools=True),
    )


def _calls(n_calls: int) -> list[Turn]:
    """An assistant's calls and their results."""
    calls, results = [], []
    for index in range(n_calls):
        function = {"name": "probe_tool", "arguments": {"key": f"probe_value{index}"}}
        calls.append({"id": f"probeid0{index}", "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": f"probeid0{index}", "content": f"probe_result{index}"})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
