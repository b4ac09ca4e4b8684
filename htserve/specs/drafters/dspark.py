"""DSpark: DFlash with a Markov head, which biases each draft by the one before, and perhaps a confidence head."""

from collections.abc import Iterator
from typing import Any

from htserve.specs.draft import MAX_DRAFTS
from htserve.specs.drafters.dflash import DFlash
from htserve.specs.drafters.separate import count_head_rows
from htserve.specs.header import LANES, Header
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import TensorGroup


class DSpark(DFlash, frozen=True):
    kind, title = "dspark", "DSpark"

    from_anchor: bool  # each row predicts the token after it, and not its own

    @classmethod
    def recognizes(cls, gguf: Header) -> bool:
        return super().recognizes(gguf) and "markov_w1.weight" in gguf.tensors

    @classmethod
    def _read_head(cls, gguf: Header) -> tuple[Any, ...]:
        return (gguf.boolean("sample_from_anchor", True),)

    def own_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        yield from super().own_groups(gguf, n_vocab)
        top = TensorReader(gguf, "draft")
        rank = top.find("markov_w1.weight").shape[-1]
        if rank % LANES:
            raise gguf.unsupported(f"a Markov head of rank {rank}, which is no multiple of {LANES}")
        yield top.table({"markov_w1": [top.whole("markov_w1", n_vocab, rank)]})
        if top.has("d2t"):
            yield top.table({"markov_w2": [top.whole("markov_w2", count_head_rows(top, n_vocab), rank)]})
        else:
            yield top.vocabulary("head", "markov_w2", n_vocab, n_columns=rank)
        if top.has("conf_proj.weight"):
            sizes = {"conf_proj.weight": gguf.n_embd + rank, "conf_proj.bias": 1}
            yield top.replicated({}, {name: top.flat(name, size) for name, size in sizes.items() if top.has(name)})

    @property
    def most_drafts(self) -> int:
        return min(self.block_size - (not self.from_anchor), MAX_DRAFTS)
