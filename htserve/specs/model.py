"""A model as a list of blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from htserve.checkpoint.files import DRAFTER_PREFIX
from htserve.checkpoint.projectors import TENSOR_PREFIXES
from htserve.errors import UserError
from htserve.specs.attention import Attention
from htserve.specs.draft import Draft
from htserve.specs.encoder import MAX_INPUT_TOKENS, EncoderAttention, Mlp
from htserve.specs.ffn import FeedForward
from htserve.specs.gdn import GatedDeltaNet
from htserve.specs.header import Header
from htserve.specs.layer_inputs import LayerInput
from htserve.specs.mla import LatentAttention
from htserve.specs.moe import Experts
from htserve.specs.pooling import BertInput, Pooling, read_pooling
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import TensorGroup

MAX_CONTEXT = 1 << 22


class Sublayer(Struct, frozen=True, tag=True):
    """x = (x + post_norm(operator(norm(x)))) * stream_scale. The strings name tensors of the block."""

    operator: Attention | LatentAttention | GatedDeltaNet | FeedForward | Experts | EncoderAttention | Mlp
    norm: str
    post_norm: str | None = None
    post_eps: float | None = None  # if it is not the model's
    stream_scale: str | None = None  # only with a post-norm
    norms_sum: bool = False  # BERT's order: x = norm(x + operator(x)), where that is a LayerNorm

    @property
    def norms(self) -> list[str]:
        return [self.norm, self.post_norm] if self.post_norm else [self.norm]

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        """Its operator's. The block gathers the norms."""
        return self.operator.groups(tensors)


class Branches(Sublayer, frozen=True, kw_only=True):
    """Experts beside a dense FFN. Each has its own norms before and after, and `post_norm` takes their sum.

    The router has a third norm of the stream, whose weights are the tensor `ffn_gate_inp.scale`.
    """

    experts_post_norm: str
    dense: Sublayer

    @property
    def norms(self) -> list[str]:
        return [*super().norms, self.experts_post_norm, *self.dense.norms]

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        yield tensors.replicated({}, {"router_norm.weight": tensors.vector("ffn_gate_inp.scale", tensors.n_embd)})
        yield from self.operator.groups(tensors)
        yield from self.dense.groups(tensors)


class Block(Struct, frozen=True):
    mixer: Sublayer
    ffn: Sublayer | Branches
    layer_input: LayerInput | None = None

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        sizes = dict.fromkeys((*self.mixer.norms, *self.ffn.norms), tensors.n_embd)
        yield tensors.norms(sizes | {each.stream_scale: 1 for each in (self.mixer, self.ffn) if each.stream_scale})
        if biases := [f"{each.norm}.bias" for each in (self.mixer, self.ffn) if each.norms_sum]:
            yield tensors.replicated({}, {name: tensors.vector(name, tensors.n_embd) for name in biases})
        yield from self.mixer.groups(tensors)
        yield from self.ffn.groups(tensors)
        if self.layer_input:
            yield from self.layer_input.groups(tensors)


class Mtp(Draft, frozen=True):
    """A multi-token-prediction layer: one block, fed a token's embedding joined with the target's hidden state."""

    kind, title, noun, follows_hidden = "mtp", "MTP", "layer", True
    ranks_guesses = True

    index: int  # of the block in the file
    block: Block

    @property
    def blocks(self) -> dict[int, Block]:
        return {self.index: self.block}

    def groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        """Where the file gives it no embedding, final norm or head, it shares the target's."""
        tensors, n_embd = TensorReader(gguf, "draft", self.index), gguf.n_embd
        norms = ["nextn.enorm", "nextn.hnorm"]
        if tensors.has("nextn.shared_head_norm.weight"):
            norms.append("nextn.shared_head_norm")
        yield tensors.norms(dict.fromkeys(norms, n_embd))
        yield tensors.replicated({"nextn.eh_proj": [tensors.whole("nextn.eh_proj", n_embd, 2 * n_embd)]})
        yield from self.block.groups(tensors)
        if tensors.has("nextn.embed_tokens.weight"):
            yield tensors.vocabulary("embedding", "nextn.embed_tokens", n_vocab)
        if tensors.has("nextn.shared_head_head.weight"):
            yield tensors.vocabulary("head", "nextn.shared_head_head", n_vocab)


class ModelSpec(Struct, frozen=True):
    architecture: str
    n_embd: int
    n_vocab: int
    context_length: int
    eps: float
    blocks: dict[int, Block]
    mtp: Mtp | None = None  # the drafter that comes with the file
    embedding_scale: float = 1.0
    embedding_norm: bool = False  # an RMS norm without weights
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # if set, the scaled logits become cap * tanh(logit / cap)
    bert_input: BertInput | None = None  # such a model has no final norm
    pooling: Pooling | None = None  # in the head's place: the model embeds or reranks, and generates nothing
    folded_tensors: tuple[str, ...] = ()  # see `Header.tensors_read`
    rope_choice: str = ""  # what the options made of the file's RoPE, if anything: parked keys serve only the same

    @classmethod
    def of(cls, gguf: Header, block: Callable[[int], Block], *, mtp: bool = False) -> Self:
        """`block` describes the block of an index. With `mtp`, the file may have an MTP layer after the others."""
        index = gguf.n_layers
        has_mtp = mtp and f"blk.{index}.nextn.eh_proj.weight" in gguf.tensors
        if has_mtp and not any(name.startswith("blk.0.") for name in gguf.tensors):
            raise UserError(
                f"{gguf.metadata.source} holds only an MTP layer. Put it beside its model, and name the model."
            )
        blocks = {index: block(index) for index in range(gguf.n_layers)}
        context_length = min(gguf.count("context_length", least=2), MAX_CONTEXT)
        if "attention.sliding_window" not in gguf.keys_read:
            # llama.cpp would ignore this window and transformers would not. Inside it, they agree.
            context_length = min(context_length, gguf.count("attention.sliding_window", 0, least=0) or MAX_CONTEXT)
        return cls(
            architecture=gguf.architecture,
            n_embd=gguf.n_embd,
            n_vocab=gguf.n_vocab,
            context_length=context_length,
            eps=gguf.amount("attention.layer_norm_rms_epsilon"),
            blocks=blocks,
            mtp=Mtp(index, block(index)) if has_mtp else None,
            folded_tensors=tuple(sorted(gguf.tensors_read)),
        ).pooled(gguf)

    def pooled(self, gguf: Header) -> Self:
        """With the pooling that the file names, if any."""
        if not (pooling := read_pooling(gguf, is_encoder=self.is_encoder)):
            return self
        spare_head = "output.weight"  # which it may have kept from the model that it was made of
        spec = replace(self, pooling=pooling, mtp=None, folded_tensors=(*self.folded_tensors, spare_head))
        return replace(spec, context_length=min(spec.context_length, MAX_INPUT_TOKENS)) if spec.reads_whole else spec

    @property
    def is_encoder(self) -> bool:
        return any(isinstance(block.mixer.operator, EncoderAttention) for block in self.blocks.values())

    @property
    def reads_whole(self) -> bool:
        """Whether an input must go through in one chunk, with no part of it from the prefix cache."""
        return self.is_encoder or bool(self.pooling and self.pooling.rows != "last")

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def stream_values(self) -> int:
        """What a token takes from block to block."""
        return self.n_embd + self.n_layer_inputs

    @property
    def n_layer_inputs(self) -> int:
        return sum(block.layer_input.width for block in self.blocks.values() if block.layer_input)

    def groups(self, gguf: Header) -> Iterator[TensorGroup]:
        top = TensorReader(gguf, "target")
        yield top.vocabulary("embedding", "token_embd", self.n_vocab)
        if layer_input := self.blocks[0].layer_input:
            yield from layer_input.embedding_groups(top, self.n_layers, self.n_vocab)
        if self.bert_input:
            yield self.bert_input.group(top)
        for index, block in self.blocks.items():
            yield from block.groups(TensorReader(gguf, "target", index))
        if not self.bert_input:
            yield top.norms({"output_norm": self.n_embd})
        if self.pooling:
            yield self.pooling.group(top)
            return
        yield top.vocabulary("head", "output", self.n_vocab, "output" if top.has("output.weight") else "token_embd")

    def refuse_unclaimed(self, gguf: Header, groups: Sequence[TensorGroup]) -> None:
        """A tensor that nothing reads may change the arithmetic. A drafter or a tower may be left out whole."""
        loaded = {name for group in groups for name in group.tensors}
        claimed = {*self.folded_tensors, *gguf.tensors_read, *loaded}
        after_the_last = range(self.n_layers, max(gguf.n_blocks, self.n_layers + 1))
        optional = [f"blk.{index}." for index in after_the_last if index < gguf.n_blocks or gguf.checkpoint.has_mtp]
        optional += TENSOR_PREFIXES if gguf.checkpoint.projector else ()
        unloaded = tuple(start for start in optional if not any(name.startswith(start) for name in loaded))
        for name in gguf.tensors:
            if name not in claimed and not name.startswith((DRAFTER_PREFIX, *unloaded)):
                raise gguf.unsupported(f"the tensor {name!r}")
