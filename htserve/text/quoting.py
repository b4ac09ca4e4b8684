"""Keeps what users type from becoming a marker token.

Every marker starts with a bracket. Before a user's string meets the template, each of its brackets gets a guard
character behind it, so no marker can start there, however the template trims, joins or cuts it. The tokenizer finds
the markers, which are then all the template's own, and takes the guards out before it reads the rest.
"""

import re
from typing import Any

GUARD = "\u2980"  # printable, so repr() keeps it; without case; not white space
GUARD_PATTERN = rf"{GUARD}(?<=[<\[]{GUARD})"  # led by a literal, which regex engines find fast


def well_formed(text: str) -> str:
    """An emoji's two halves are joined, and a lone half becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def quote(value: Any) -> Any:
    """Guards every string in a JSON value, keys included."""
    if isinstance(value, str):
        return well_formed(value).replace("<", "<" + GUARD).replace("[", "[" + GUARD)
    if isinstance(value, dict):
        return {quote(key): quote(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [quote(item) for item in value]
    return value


def unquote(text: str) -> str:
    return re.sub(GUARD_PATTERN, "", text)


def trust(text: str) -> str:
    """A raw prompt in the quoted form: its markers count, and a guard character of its own survives."""
    return re.sub(GUARD_PATTERN, GUARD * 2, well_formed(text))
