"""A range of rows, heads, experts or tokens."""

from msgspec import Struct


class Span(Struct, frozen=True, array_like=True):
    start: int = 0
    stop: int = 0

    def __len__(self) -> int:
        return self.stop - self.start
