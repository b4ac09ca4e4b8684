"""A file as an architecture reads it: the keys under its name, each checked for range, and its tensors."""

import functools
import math
from collections.abc import Mapping
from typing import TypeVar

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError

LANES = 32  # of a warp: the kernels take widths in multiples of this

Value = TypeVar("Value")


class Header:
    def __init__(self, checkpoint: Checkpoint, asked_context: int | None = None) -> None:
        self.asked_context = asked_context  # by the user; a model's RoPE may depend on it
        self.checkpoint, self.metadata, self.tensors = checkpoint, checkpoint.metadata, checkpoint.tensors
        self.architecture = self.metadata.string("general.architecture")
        self.keys_read: set[str] = set()  # or ignored on purpose, so that unread.py does not refuse them
        self.tensors_read: set[str] = set()  # folded into a spec, or known to be spare, so that no rank loads them

    def overruled(self, keys: Mapping[str, int | float | str]) -> "Header":
        """As if the file had these values."""
        other = Header(self.checkpoint, self.asked_context)
        other.metadata = self.metadata.overruled({self.full(key): value for key, value in keys.items()})
        return other

    @functools.cached_property
    def drafter(self) -> "Header | None":
        return Header(self.checkpoint.drafter, self.asked_context) if self.checkpoint.drafter else None

    @functools.cached_property
    def n_vocab(self) -> int:
        return self.metadata.length("tokenizer.ggml.tokens")

    @functools.cached_property
    def n_blocks(self) -> int:
        return self.count("block_count", most=1024)

    @functools.cached_property
    def n_layers(self) -> int:
        """The blocks before any MTP layer."""
        return self.n_blocks - self.count("nextn_predict_layers", 0, least=0, most=self.n_blocks - 1)

    @functools.cached_property
    def n_embd(self) -> int:
        n_embd = self.count("embedding_length")
        if n_embd % LANES:
            raise self.unsupported(f"a width of {n_embd}, which is no multiple of {LANES}")
        return n_embd

    def __contains__(self, key: str) -> bool:
        return self.full(key) in self.metadata

    def full(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 31) -> int:
        """One number, or a list that gives the same for each layer, but for zeros where it does not apply."""
        if self.is_list(key):
            value, *others = set(self.metadata.integers(self._read(key))) - {0} or {0}
            if others:
                raise self.unsupported(f"layers that differ in {self.full(key)}")
        else:
            value = self.metadata.integer(self._read(key), default)
        return self._within(key, value, least, most)

    def count_in(self, index: int, key: str, default: int | None = None) -> int:
        """For a key whose value may differ between layers."""
        if not self.is_list(key):
            return self.count(key, default)
        return self._within(key, self._per_layer(key, self.metadata.integers(self._read(key)))[index], 1, 1 << 31)

    def is_list(self, key: str) -> bool:
        return key in self and self.metadata.is_list(self.full(key))

    def windows(self, period: int) -> list[int | None]:
        """Each layer's sliding window. Unless the file says otherwise, the last of every `period` layers has none."""
        window, key = self.count("attention.sliding_window", 0, least=0) or None, "attention.sliding_window_pattern"
        if self.is_list(key):
            return [window if slides else None for slides in self._per_layer(key, self.booleans(key))]
        period = self.count(key, period, least=0)
        return [None if period and (index + 1) % period == 0 else window for index in range(self.n_layers)]

    def amount(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A positive number or, where `zero` says that files write it for "unset", zero."""
        value = self.metadata.number(self._read(key), default)
        if not (0 < value < math.inf or (zero and value == 0)):
            raise self.damaged(f"{self.full(key)} is {value}")
        return value

    def boolean(self, key: str, default: bool) -> bool:
        return self.metadata.boolean(self._read(key), default)

    def booleans(self, key: str) -> list[bool]:
        return self.metadata.booleans(self._read(key))

    def string(self, key: str, default: str) -> str:
        return self.metadata.string(self._read(key), default)

    def damaged(self, fault: str) -> UserError:
        return UserError(f"{self.metadata.source} is damaged: {fault}. Download or convert the model again.")

    def unsupported(self, feature: str) -> UserError:
        return UserError(
            f"{self.metadata.source} is a {self.architecture} model with {feature}, which htserve does not run. "
            "Use another model; docs/models.md lists those that work."
        )

    def _within(self, key: str, value: int, least: int, most: int) -> int:
        if not least <= value <= most:
            raise self.damaged(f"{self.full(key)} is {value:,}")
        return value

    def _per_layer(self, key: str, values: list[Value]) -> list[Value]:
        if len(values) < self.n_layers:
            raise self.damaged(f"{self.full(key)} has {len(values)} entries for {self.n_layers} layers")
        return values

    def _read(self, key: str) -> str:
        self.keys_read.add(key)
        return self.full(key)
