"""A GGUF header's key-value pairs, kept as the file's bytes and decoded when read."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from htserve.errors import UserError

STRING, ARRAY, INT64, FLOAT64 = 8, 9, 11, 12
FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
INTEGERS = frozenset({0, 1, 2, 3, 4, 5, 10, 11})
KINDS = {"integer": INTEGERS, "number": INTEGERS | {6, 12}, "boolean": {7}, "string": {STRING}}
LENGTH = struct.Struct("<Q")


class Field(NamedTuple):
    type: int  # of the value, or of an array's items
    length: int | None  # None unless it is an array
    payload: bytes


class Metadata:
    """Typed reads. A mistyped key, or a missing one without a default, raises `UserError`."""

    def __init__(self, source: str, fields: Mapping[str, Field]) -> None:
        self.source = source
        self._fields = fields

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._scalar(key, "integer", default))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._scalar(key, "number", default))

    def boolean(self, key: str, default: bool | None = None) -> bool:
        return bool(self._scalar(key, "boolean", default))

    def string(self, key: str, default: str | None = None) -> str:
        return str(self._scalar(key, "string", default))

    def integers(self, key: str) -> list[int]:
        return self._decode(key, "integer", array=True)

    def numbers(self, key: str) -> list[float]:
        return self._decode(key, "number", array=True)

    def booleans(self, key: str) -> list[bool]:
        return self._decode(key, "boolean", array=True)

    def strings(self, key: str) -> list[str]:
        return self._decode(key, "string", array=True)

    def is_list(self, key: str) -> bool:
        return self._field(key).length is not None

    def length(self, key: str) -> int:
        """An array's length, without decoding it."""
        length = self._field(key).length
        if length is None:
            raise self._damaged(f"{key} should be a list")
        return length

    def raw(self, key: str) -> bytes:
        """The value as the file stores it: what a cache should hash."""
        return self._field(key).payload

    def overruled(self, values: Mapping[str, int | float | str]) -> "Metadata":
        return Metadata(self.source, {**self._fields, **{key: _encode(value) for key, value in values.items()}})

    def _scalar(self, key: str, kind: str, default: object) -> Any:
        if default is not None and key not in self:
            return default
        return self._decode(key, kind, array=False)[0]

    def _decode(self, key: str, kind: str, *, array: bool) -> list[Any]:
        type, length, payload = self._field(key)
        if type not in KINDS[kind] or (length is not None) != array:
            raise self._damaged(f"{key} should be {f'a list of {kind}s' if array else f'one {kind}'}")
        if type == STRING:
            return list(_strings(payload))
        return list(struct.unpack(f"<{1 if length is None else length}{FORMATS[type]}", payload))

    def _field(self, key: str) -> Field:
        if key not in self:
            raise self._damaged(f"{key} is missing")
        return self._fields[key]

    def _damaged(self, fault: str) -> UserError:
        return UserError(f"{self.source} has bad metadata: {fault}. Download or convert the model again.")


def _encode(value: int | float | str) -> Field:
    if isinstance(value, str):
        return Field(STRING, None, LENGTH.pack(len(value.encode())) + value.encode())
    type = INT64 if isinstance(value, int) else FLOAT64
    return Field(type, None, struct.pack(f"<{FORMATS[type]}", value))


def _strings(payload: bytes) -> Iterator[str]:
    stop = 0
    while stop < len(payload):
        start = stop + LENGTH.size
        stop = start + LENGTH.unpack_from(payload, stop)[0]
        yield payload[start:stop].decode(errors="replace")
