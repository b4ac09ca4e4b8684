"""DFlash 2: DFlash with a short convolution around each sublayer, and a selector that scores pairs of drafts."""

from collections.abc import Iterator
from typing import Any

from htserve.specs.drafters.dflash import DFlash
from htserve.specs.header import LANES, Header
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import TensorGroup

SIDES = 2  # a sublayer's input and its output


class DFlash2(DFlash, frozen=True):
    title = "DFlash 2"

    n_conv_taps: int
    group_size: int  # channels that share a tap's dynamic part
    top_k: int  # candidates that the selector scores

    @classmethod
    def recognizes(cls, gguf: Header) -> bool:
        return super().recognizes(gguf) and "selector_hidden.weight" in gguf.tensors

    @classmethod
    def _read_head(cls, gguf: Header) -> tuple[Any, ...]:
        if gguf.n_embd % (group_size := gguf.count("conv_group_size")):
            raise gguf.damaged(f"its convolutions take groups of {group_size} among {gguf.n_embd} channels")
        return gguf.count("conv_kernel_size", most=16), group_size, gguf.count("selector_top_k", most=256)

    def own_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        yield from super().own_groups(gguf, n_vocab)
        n_embd, n_taps, rank = gguf.n_embd, SIDES * self.n_conv_taps, gguf.count("selector_rank")
        if rank % LANES:
            raise gguf.unsupported(f"a selector of rank {rank}, which is no multiple of {LANES}")
        for tensors in (TensorReader(gguf, "draft", index) for index in self.blocks):
            for base, proj in ("attn_conv_base", "attn_conv_proj"), ("ffn_conv_base", "ffn_conv_proj"):
                projection = tensors.whole(proj, n_taps * n_embd // self.group_size, n_embd)
                yield tensors.table({proj: [projection]}, {base: tensors.flat(base, n_taps * n_embd)})
        top, codebooks = TensorReader(gguf, "draft"), ("selector_predecessor", "selector_successor")
        yield top.table({name: [top.whole(name, n_vocab, rank)] for name in codebooks})
        yield top.table({"selector_hidden": [top.whole("selector_hidden", rank, n_embd)]})
