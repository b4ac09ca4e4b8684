"""The call formats that htserve knows, and which of them a template asks for."""

import re
from collections.abc import Callable
from dataclasses import replace

from htserve.text.dialects import Dialect
from htserve.text.notations import GemmaJson, Tags

_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_OBJECT_WITH_ID = '{"name": "NAME", "arguments": ARGUMENTS, "id": "ID"}'

QWEN_XML = Dialect(
    "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    Tags("<parameter=KEY>\nVALUE\n</parameter>\n"),
    between="\n",
)
JSON_IN_TAGS = Dialect(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n", kin=QWEN_XML)
LLAMA3 = Dialect('{"name": "NAME", "parameters": ARGUMENTS}', between=None, place="start", after_role=True)
MISTRAL_NAMED = Dialect(
    "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", variants=("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS",), place="anywhere"
)
MISTRAL_LIST = Dialect(
    _OBJECT,
    variants=(_OBJECT_WITH_ID,),
    before="[TOOL_CALLS][",
    between=", ",
    after="]",
    place="anywhere",
    kin=MISTRAL_NAMED,
)
GLM45 = Dialect(
    "<tool_call>NAME\nARGUMENTS</tool_call>",
    Tags("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
    between="\n",
    place="anywhere",
)
GLM47 = Dialect(
    "<tool_call>NAMEARGUMENTS</tool_call>", Tags("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"), place="anywhere"
)
KIMI = Dialect(
    "<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
    place="anywhere",
    call_id="functions.NAME:NUMBER",
)
DEEPSEEK_V31 = Dialect(
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    before="<｜tool▁calls▁begin｜>",
    after="<｜tool▁calls▁end｜>",
    place="anywhere",
)
DEEPSEEK_R1 = replace(
    DEEPSEEK_V31,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
    between="\n",
)
GEMMA4 = Dialect("<|tool_call>call:NAMEARGUMENTS<tool_call|>", GemmaJson(), place="anywhere")
HARMONY = Dialect(
    " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
    variants=(
        " to=functions.NAME<|channel|>commentary <|constrain|> json<|message|>ARGUMENTS",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    ),
    between=None,
    place="start",
)
MUSE = Dialect(
    '<atem:function_calls>\n<atem:invoke name="NAME">\nARGUMENTS</atem:invoke>\n</atem:function_calls>',
    Tags('<atem:parameter name="KEY">VALUE</atem:parameter>\n'),
    header=" to=NAME<|message|>",
    between="<|eom|><|start|>assistant",
)

DIALECTS = {
    "Qwen XML": QWEN_XML,
    "JSON in tags": JSON_IN_TAGS,
    "Llama 3": LLAMA3,
    "Mistral list": MISTRAL_LIST,
    "Mistral named": MISTRAL_NAMED,
    "GLM 4.5": GLM45,
    "GLM 4.7": GLM47,
    "Kimi": KIMI,
    "DeepSeek R1": DEEPSEEK_R1,
    "DeepSeek V3.1": DEEPSEEK_V31,
    "Gemma 4": GEMMA4,
    "Harmony": HARMONY,
    "Muse": MUSE,
    "MiniMax M2": Dialect(
        '<invoke name="NAME">\nARGUMENTS</invoke>\n',
        Tags('<parameter name="KEY">VALUE</parameter>\n'),
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "Seed-OSS": Dialect(
        "<seed:tool_call>\n<function=NAME>\nARGUMENTS</function>\n</seed:tool_call>",
        Tags("<parameter=KEY>VALUE</parameter>\n"),
        between="\n",
    ),
    "Nemotron Nano 2": Dialect(_OBJECT, before="<TOOLCALL>[", between=", ", after="]</TOOLCALL>"),
    "Functionary 3.1": Dialect("<function=NAME>ARGUMENTS</function>"),
}

# These families' templates list no tools, and write no calls or garble them. htserve does both for them.
_TAUGHT = {
    "<｜tool▁sep｜>.*```json": DEEPSEEK_R1,
    "<start_of_turn>": JSON_IN_TAGS,  # Gemma 2 and 3
    r"<\|assistant\|>.*<\|end\|>|<\|end\|>.*<\|assistant\|>|<\|im_sep\|>": JSON_IN_TAGS,  # Phi-3 and 4
}


def find_dialect(with_call: Callable[[Dialect], str], name: str, key: str) -> Dialect | None:
    """`with_call` renders a chat in which the tool `name` is called with the argument `key`."""
    for is_exact in (True, False):  # some formats differ only in white space, and some templates are careless of it
        for dialect in DIALECTS.values():
            if re.search(dialect.signature(name, key, is_exact=is_exact), with_call(dialect)):
                return dialect
    return None


def dialect_to_teach(source: str) -> Dialect | None:
    """The format for a template that lists no tools, if its family is known to learn one from the prompt."""
    return next((dialect for pattern, dialect in _TAUGHT.items() if re.search(pattern, source, re.DOTALL)), None)
