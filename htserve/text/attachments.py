"""Images travel inside a message's text, so that they keep their place however a history is reshaped.

An image lies between two marks that no user can know. First that is its source, and for the template only its number.
"""

import secrets
from typing import NamedTuple

MARK = f"image{secrets.token_hex(12)}"


class Attachment(NamedTuple):
    kind: str  # the protocol's name for the part
    source: str  # base64 or a data URL, if it is of any use


def attach(kind: str, source: str) -> str:
    return f"{MARK}{kind}:{source}{MARK}"


def detach(text: str) -> tuple[list[str], list[Attachment]]:
    """The texts around the attachments, of which there is one more."""
    parts = text.split(MARK)
    return parts[::2], [Attachment(*part.partition(":")[::2]) for part in parts[1::2]]


def note(kind: object, reason: str = "this model reads text only") -> str:
    return f"[{kind} left out: {reason}]"
