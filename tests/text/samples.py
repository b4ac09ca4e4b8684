"""Small vocabularies, and chat templates in the style of each family."""

import json
import random
from pathlib import Path

import gguf
import tokenizers

from htserve.checkpoint import open_checkpoint
from htserve.text.conversation import ArgumentsDelta, CallStart, ReasoningDelta, TextDelta, Tool
from htserve.text.reply import ReplyParser
from tests.builders.writer import finish

CONTROL = [
    "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>",
    "<|python_tag|>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]",
]  # fmt: skip
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ATOMS = [
    *"aZé ñß\n\t.,'1234<[]>_-/{}\"", "  ", "   ", " " * 19, "\n\n", "\r\n", "'s", "'LL", "hello", " World", "def f(x):",
    "e\u0301", "中文", "。", "こんにちは", "한국어", "😀", "👩\u200d👧", "\u00a0", "привет", "हिन्दी", "²", "<\u2980",
    "camelCase", "HTTPServer", "don't", "…", "ㄅㄆ", "𠀀", "/\n/",
]  # fmt: skip

WEATHER = Tool(
    "get_weather",
    "Gives a forecast.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city", "days"],
    },
)
PING = Tool("ping")
SCHEMA = {
    "type": "object",
    "properties": {
        "room": {"enum": ["attic", "ž🦩", 7]},
        "level": {"type": "integer", "minimum": 3, "maximum": 17},
        "note": {"type": "string", "minLength": 2, "maxLength": 8},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
        "lamps": {"type": "array", "items": {"$ref": "#/$defs/lamp"}, "maxItems": 2},
        "extra": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["level", "note", "code"],
    "additionalProperties": False,
    "$defs": {"lamp": {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": False}},
}

_CHATML = """
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- set last = namespace(user=0) %}
{%- for m in messages if m.role == 'user' %}{% set last.user = m %}{% endfor %}
{%- if not last.user %}{{ raise_exception('No user.') }}{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('A late system message.') }}{% endif -%}
<|im_start|>{{ m.role + '\n' + m.content | trim }}
{%- for c in m.tool_calls %}{{ '\n' }}CALL{% endfor %}<|im_end|>
{% endfor -%}
<|im_start|>assistant
HEADER"""
_XML_CALL = """<tool_call>
<function={{ c.function.name }}>
{% for key, value in c.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>"""
_JSON_CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
_OPEN_THOUGHT = r"{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
_OPTIONAL_THOUGHT = r"{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
_MISTRAL = """
{{- bos_token }}{{ tools | tojson if tools }}
{%- for m in messages | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls') %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate.') }}{% endif %}
{%- endfor %}
{%- for m in messages %}
{%- if m.tool_call_id and m.tool_call_id | length != 9 %}{{ raise_exception('A bad id.') }}{% endif %}
{%- if m.role == 'assistant' %}{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}{{ eos_token }}
{%- else %}[INST]{{ m.content }}[/INST]{% endif %}
{%- endfor %}"""

TEMPLATES = {
    "xml": _CHATML.replace("CALL", _XML_CALL).replace("HEADER", _OPEN_THOUGHT),
    "json": _CHATML.replace("CALL", _JSON_CALL).replace("HEADER", _OPTIONAL_THOUGHT),
    "llama": """
{{- bos_token }}{{ tools | tojson(indent=1) if tools }}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\n\n' + m.content }}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
{%- for c in m.tool_calls %}{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor -%}
<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}""",
    "mistral-list": _MISTRAL.replace(
        "CALLS", "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    ),
    "mistral-named": _MISTRAL.replace(
        "CALLS",
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    ),
    "plain": "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>{{ 'assistant\n' }}",
}
WITH_TOOLS = [name for name in TEMPLATES if name != "plain"]


def mixed_text(seed, n_atoms):
    return "".join(random.Random(seed).choices(ATOMS, k=n_atoms))


def train_bpe():
    """Trained on whole lines, so that its merges cross the boundaries that a wrong word rule would miss."""
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = spelling
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1200, initial_alphabet=spelling.alphabet(), show_progress=False)
    trained.train_from_iterator([mixed_text(seed, 12) for seed in range(2000)], trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": [*tokens, *CONTROL, *TAGS, "[PAD]"],
        "token_type": [1] * len(tokens) + [3] * len(CONTROL) + [4] * len(TAGS) + [5],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": len(tokens),
        "eos_token_id": len(tokens) + 1,
    }


def write_vocabulary(path: Path, fields, model_name="sample"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(model_name)
    adders = {str: writer.add_string, list: writer.add_array, int: writer.add_uint32, bool: writer.add_bool}
    for name, value in fields.items():
        adders[type(value)](f"tokenizer.ggml.{name}", value)
    finish(writer)
    return open_checkpoint(path)


def gather(events):
    """(thought, text, [(name, arguments as text)]), as a client puts them together."""
    thought, text, calls = "", "", []
    for event in events:
        match event:
            case ReasoningDelta(part) if part:
                thought += part
            case TextDelta(part) if part:
                text += part
            case CallStart(name):
                calls.append((name, ""))
            case ArgumentsDelta(part) if part:
                calls[-1] = (calls[-1][0], calls[-1][1] + part)
            case _:
                raise AssertionError(f"an empty event: {event}")
    return thought, text, calls


def read_reply(text, reply_format, is_cut=False):
    """What `gather` makes of a reply, which must be the same whole, character by character and in random chunks."""
    cuts = sorted(random.Random(text).choices(range(len(text) + 1), k=4))
    results = []
    for chunks in ([text], text, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
        parser = ReplyParser(reply_format)
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        results.append(gather(events + parser.finish(is_cut=is_cut)))
    assert results[0] == results[1] == results[2]
    return results[0]
