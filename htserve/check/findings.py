"""A line of the report."""

import getpass
import re
import socket
from contextlib import suppress

from msgspec import Struct

UUID = r"(?:\w+-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
PATH = r"(?<![\w.])[~.]*/\S+"
ADDRESS = r"\b[0-9]{1,3}(?:\.[0-9]{1,3}){3}\b"


class Finding(Struct, frozen=True):
    name: str
    ok: bool
    detail: str

    @classmethod
    def failure(cls, name: str, reason: object) -> "Finding":
        """Only here does the report quote other programs, so this is where it loses what they say of the owner."""
        return cls(name, False, anonymous(" ".join(str(reason).split()))[:400])


def anonymous(text: str) -> str:
    names = [socket.gethostname()]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    text = re.sub(r"(['\"])/.*?\1", "<path>", text)
    for pattern, mask in (PATH, "<path>"), (UUID, "<uuid>"), (ADDRESS, "<address>"):
        text = re.sub(pattern, mask, text, flags=re.IGNORECASE)
    return re.sub(rf"\b(?:{'|'.join(map(re.escape, names))})\b", "<name>", text)
