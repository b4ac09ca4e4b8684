"""From what a model wrote for an argument to JSON."""

import contextlib
import json
import re

import json5
import msgspec

from htserve.text.notations import RAW_QUOTE
from htserve.text.quoting import well_formed
from htserve.text.schemas import type_name

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them, so models write them
# A known escape, or else a backslash that stands for itself.
_ESCAPE = re.compile(r"""(\\u[0-9a-fA-F]{4}|\\["'\\/bfnrt])|\\""")
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:\"'][^{}\[\],:]*):")
# A string, a comment or a word, so that words are seen only outside the other two.
_LEXEME = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//[^\n]*|/\*.*?\*/|\w+""", re.DOTALL)


def as_json(text: str, types: set[str]) -> str:
    """A value that was written bare: as JSON if it reads as one that may stand here, or else as a string."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        name = type_name(msgspec.json.decode(literal))
    except (msgspec.DecodeError, RecursionError):
        is_wanted = "string" not in types and {"[": "array", "{": "object"}.get(literal[:1]) in types
        return (is_wanted and mended_json(literal)) or json_string(text)
    if "string" in types and (name == "string" or name not in types):
        return json_string(text)
    return literal


def mended_json(text: str) -> str | None:
    """The one reading of a near-JSON text, if it has one.

    That covers raw line breaks, Python's words, and JSON5's single quotes, trailing commas and bare keys. An unknown
    escape, as in a regular expression or a Windows path, stands for itself. Libraries that repair any text are no use
    here: they guess, and a guess is a wrong call.
    """
    if RAW_QUOTE in text:
        text = _from_gemma(text)
    text = _ESCAPE.sub(lambda match: match[1] or r"\\", text)
    text = _LEXEME.sub(lambda match: _PYTHON_WORDS.get(match[0], match[0]), text)
    for read in (json.loads, json5.loads):  # the first reads less, but far faster
        with contextlib.suppress(ValueError, RecursionError):
            return well_formed(json.dumps(read(text, strict=False), ensure_ascii=False, allow_nan=False))
    return None


def _from_gemma(text: str) -> str:
    parts = text.split(RAW_QUOTE)
    parts[::2] = [_BARE_KEY.sub(lambda match: json_string(match[1]) + ":", part) for part in parts[::2]]
    parts[1::2] = map(json_string, parts[1::2])
    return "".join(parts)


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def json_string(text: str) -> str:
    return msgspec.json.encode(text).decode()
