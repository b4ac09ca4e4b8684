"""What a chat template can take, found by trying it on small conversations."""

from dataclasses import dataclass

from htserve.errors import UserError
from htserve.text.dialects import Dialect, find_dialect
from htserve.text.template import Template, Turn
from htserve.text.thoughts import THOUGHT_TAGS, ThoughtTags


@dataclass(frozen=True)
class Traits:
    dialect: Dialect | None  # None if it shows no tools, or shows calls in a way that cannot be read back
    thought_tags: ThoughtTags | None
    parallel_calls: bool
    system: bool  # it shows a system message that comes first
    late_system: bool  # it shows any other in its place
    any_order: bool  # users and assistants need not take turns
    tools_need_user: bool  # it puts the tools in the first turn, and takes that for a user's whoever spoke


def find_traits(template: Template, source: str) -> Traits:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}, "required": []}
    function = {"name": "probe_tool", "description": "probe_purpose", "parameters": parameters}

    def shown(*turns: Turn, tools: bool = False) -> str:
        """The prompt, or "" unless it has every turn's text, in order."""
        try:
            prompt = template.render(list(turns), [{"type": "function", "function": function}] if tools else None)
        except UserError:
            return ""
        places = [prompt.find(turn["content"]) for turn in turns if turn["content"]]
        return prompt if -1 not in places and places == sorted(places) else ""

    system, late = ({"role": "system", "content": text} for text in ("probe_rule", "probe_notice"))
    user, again = ({"role": "user", "content": text} for text in ("probe_question", "probe_request"))
    answer = {"role": "assistant", "content": "probe_answer"}

    with_call = shown(user, *_calls(1), tools=True)
    dialect = find_dialect(with_call) if "probe_purpose" in with_call else None
    return Traits(
        dialect=dialect,
        thought_tags=next((tags for tags in THOUGHT_TAGS if tags.opener in source or tags.closer in source), None),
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
