"""What all separate drafters share: names apart from the target's, a vocabulary, and the checks against the target."""

from collections.abc import Callable, Iterator
from typing import Self

from msgspec.structs import replace

from htserve.checkpoint.files import DRAFTER_PREFIX
from htserve.errors import UserError
from htserve.specs.draft import Draft
from htserve.specs.header import Header
from htserve.specs.model import Block, ModelSpec
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import Source, TensorGroup

ReadModel = Callable[[Header], ModelSpec]

TOKENS = "tokenizer.ggml.tokens"
MAX_OTHER_TOKENS = 0.01  # of the vocabulary: a family's sizes pad it differently, and finetunes rename tokens


class Separate(Draft, frozen=True):
    model: ModelSpec
    target_layers: tuple[int, ...]

    @classmethod
    def recognizes(cls, gguf: Header) -> bool:
        raise NotImplementedError

    @classmethod
    def read(cls, gguf: Header, target: ModelSpec, read_model: ReadModel) -> Self:
        raise NotImplementedError

    def own_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        """Under the names that its own file, `gguf`, has for them."""
        raise NotImplementedError

    @property
    def blocks(self) -> dict[int, Block]:
        return self.model.blocks

    @property
    def taps(self) -> tuple[int, ...]:
        return self.target_layers

    def groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        assert gguf.drafter
        groups = list(self.own_groups(gguf.drafter, n_vocab))
        self.model.refuse_unclaimed(gguf.drafter, groups)
        for group in groups:
            matrices = {DRAFTER_PREFIX + name: tuple(map(_renamed, parts)) for name, parts in group.matrices.items()}
            vectors = {DRAFTER_PREFIX + name: _renamed(source) for name, source in group.vectors.items()}
            yield replace(group, model="draft", matrices=matrices, vectors=vectors)

    def _trunk_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        """Without an embedding or a head it uses the target's. With `d2t`, its head has rows for those tokens alone."""
        top = TensorReader(gguf, "draft")
        if top.has("token_embd.weight"):
            yield top.vocabulary("embedding", "token_embd", n_vocab)
        for index, block in self.blocks.items():
            yield from block.groups(TensorReader(gguf, "draft", index))
        yield top.norms({"output_norm": top.n_embd})
        if top.has("d2t"):
            n_rows = count_head_rows(top, n_vocab)
            yield top.table({"output": [top.whole("output", n_rows, top.n_embd)]}, {"d2t": top.vector("d2t", n_rows)})
        elif top.has("output.weight"):
            yield top.vocabulary("head", "output", n_vocab)


def count_head_rows(top: TensorReader, n_vocab: int) -> int:
    return top.find("d2t").shape[0] if top.has("d2t") else n_vocab


def read_taps(gguf: Header, target: ModelSpec) -> tuple[int, ...]:
    """Also refuses a drafter whose stream is not as wide as the target's."""
    for width in gguf.count("target_hidden_size", gguf.n_embd), gguf.n_embd:
        require_same_width(gguf, width, target)
    taps = tuple(gguf.metadata.integers(gguf.full("target_layers")))
    if not taps or min(taps) < 0:
        raise gguf.damaged(f"{gguf.full('target_layers')} is {list(taps)}")
    if max(taps) > target.n_layers:
        raise mismatch(gguf, f"it reads layer {max(taps)}, and the model has {target.n_layers}")
    return taps


def require_same_width(gguf: Header, width: int, target: ModelSpec) -> None:
    if width != target.n_embd:
        raise mismatch(gguf, f"its hidden states have {width:,} values, and the model's {target.n_embd:,}")


def require_same_tokens(gguf: Header, target: Header) -> None:
    if gguf.metadata.raw(TOKENS) == target.metadata.raw(TOKENS):
        return
    own, theirs = gguf.metadata.strings(TOKENS), target.metadata.strings(TOKENS)
    others = [token for token, pair in enumerate(zip(own, theirs, strict=False)) if pair[0] != pair[1]]
    if len(others) > MAX_OTHER_TOKENS * len(theirs):
        token = others[0]
        example = f"token {token} is {own[token]!r}, and the model's {theirs[token]!r}"
        raise mismatch(gguf, f"{len(others):,} of its tokens differ: {example}")
    if abs(len(own) - len(theirs)) > MAX_OTHER_TOKENS * len(theirs):
        raise mismatch(gguf, f"it has {len(own):,} tokens, and the model {len(theirs):,}")


def mismatch(gguf: Header, difference: str) -> UserError:
    return UserError(f"{gguf.metadata.source} drafts for another model: {difference}. Use one made for this model.")


def _renamed(source: Source) -> Source:
    return replace(source, tensor=replace(source.tensor, name=DRAFTER_PREFIX + source.tensor.name))
