"""Gemma 4's assistant: a few narrow blocks that have no KV of their own, and attend to the target's."""

from collections.abc import Iterator
from typing import Self

from msgspec.structs import replace

from htserve.specs.attention import Attention, read_block_attention
from htserve.specs.drafters.separate import ReadModel, Separate, mismatch, require_same_width
from htserve.specs.ffn import FeedForward
from htserve.specs.header import Header
from htserve.specs.model import Block, ModelSpec, Sublayer
from htserve.specs.reader import TensorReader, block_step
from htserve.specs.tensors import TensorGroup


class Gemma4Assistant(Separate, frozen=True):
    kind, title, noun = "mtp", "Gemma 4", "assistant"  # it is published as the model's MTP layers
    ranks_guesses = True

    n_target_embd: int

    @classmethod
    def recognizes(cls, gguf: Header) -> bool:
        return gguf.architecture == "gemma4-assistant"

    @classmethod
    def read(cls, gguf: Header, target: ModelSpec, read_model: ReadModel) -> Self:
        require_same_width(gguf, gguf.count("embedding_length_out"), target)
        gguf.n_layers = gguf.n_blocks  # its file calls them all MTP layers
        gguf.keys_read |= {"hidden_activation", "final_logit_softcapping"}  # its file has them, and neither applies
        windows = gguf.windows(period=6)

        def block(index: int) -> Block:
            mixer = Sublayer(_attention(gguf, index, windows[index], target), "attn_norm", "post_attention_norm")
            ffn = Sublayer(FeedForward("geglu"), "ffn_norm", "post_ffw_norm")
            return Block(mixer, replace(ffn, stream_scale="layer_output_scale"))

        return cls(ModelSpec.of(gguf, block), (), target.n_embd)

    def own_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        """Its embedding serves only as its head. The centroids that could shorten that are left out."""
        top, pre, post = TensorReader(gguf, "draft"), "nextn.pre_projection", "nextn.post_projection"
        top.pass_over("masked_embd_centroids.weight", "masked_embd_ordering")
        yield top.table({pre: [top.whole(pre, gguf.n_embd, 2 * self.n_target_embd)]})
        for index, block in self.blocks.items():
            for group in block.groups(TensorReader(gguf, "draft", index)):
                _require_whole_blocks(gguf, group)
                yield group
        yield top.norms({"output_norm": gguf.n_embd})
        yield top.table({post: [top.whole(post, self.n_target_embd, gguf.n_embd)]})
        yield top.vocabulary("head", "output", n_vocab, "token_embd")

    def n_block_runs(self, depth: int) -> int:
        return depth * len(self.blocks)


def _attention(gguf: Header, index: int, window: int | None, target: ModelSpec) -> Attention:
    """It reads the target's last layer of its kind. Its own token has no row there, so its window is one shorter."""
    heads = read_block_attention(gguf, index, window)
    shape = window, heads.n_kv_heads, heads.head_dim
    lenders = [
        lender
        for lender, block in target.blocks.items()
        if isinstance(it := block.mixer.operator, Attention)
        if it.kv_from is None and (it.window, it.n_kv_heads, it.head_dim) == shape
    ]
    if not lenders:
        kind = f"{heads.n_kv_heads} KV heads of {heads.head_dim}" + (f" and a window of {window}" if window else "")
        raise mismatch(gguf, f"it reads a layer with {kind}, and the model has none")
    return replace(heads, window=window and window - 1, kv_from=lenders[-1])


def _require_whole_blocks(gguf: Header, group: TensorGroup) -> None:
    """Its heads are dealt out as the target's are, so a split may cut between any two."""
    if isinstance(it := group.operator, Attention):
        *_, (output,) = group.matrices.values()
        if block_step(output, it.n_heads // it.n_kv_heads * it.head_dim) > 1:
            raise gguf.unsupported(f"heads too small for the {output.tensor.type} blocks of {output.tensor.name}")
