"""EAGLE-3: one block, whose attention reads a token's embedding beside a projection of three of the target's layers."""

from collections.abc import Iterator
from typing import Self

from msgspec.structs import replace

from htserve.specs.attention import read_attention
from htserve.specs.drafters.separate import ReadModel, Separate, read_taps
from htserve.specs.ffn import FeedForward
from htserve.specs.header import Header
from htserve.specs.model import Block, ModelSpec, Sublayer
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import TensorGroup


class Eagle3(Separate, frozen=True):
    kind, title, follows_hidden = "eagle3", "EAGLE-3", True
    ranks_guesses = True

    norm_before_residual: bool
    norm_before_fc: bool

    @classmethod
    def recognizes(cls, gguf: Header) -> bool:
        return gguf.architecture == "eagle3"

    @classmethod
    def read(cls, gguf: Header, target: ModelSpec, read_model: ReadModel) -> Self:
        if gguf.n_layers != 1:
            raise gguf.unsupported(f"{gguf.n_layers} layers")
        # The first token has no state before it, and so no row in the cache that it was trained with.
        attention = replace(read_attention(gguf, interleaved=True), n_inputs=2 * gguf.n_embd, skips_first=True)
        block = Block(Sublayer(attention, "attn_norm"), Sublayer(FeedForward(), "ffn_norm"))
        norms = (gguf.boolean(key, False) for key in ("norm_before_residual", "norm_before_fc"))
        return cls(ModelSpec.of(gguf, lambda index: block), read_taps(gguf, target), *norms)

    def own_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        top, n_tapped = TensorReader(gguf, "draft"), len(self.taps) * gguf.n_embd
        if self.norm_before_fc:
            yield top.norms({"enc.output_norm": n_tapped})
        yield top.replicated({"fc": [top.whole("fc", gguf.n_embd, n_tapped)]})
        yield TensorReader(gguf, "draft", 0).norms({"attn_norm_2": gguf.n_embd})
        yield from self._trunk_groups(gguf, n_vocab)
