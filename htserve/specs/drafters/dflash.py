"""DFlash: a few blocks that fill in masked tokens all at once, and whose KV comes from some of the target's layers."""

from collections.abc import Iterator
from typing import Any, Self

from msgspec.structs import replace

from htserve.specs.attention import read_attention
from htserve.specs.draft import MAX_DRAFTS
from htserve.specs.drafters.separate import ReadModel, Separate, read_taps
from htserve.specs.ffn import Activation, FeedForward
from htserve.specs.header import Header
from htserve.specs.model import Block, ModelSpec, Sublayer
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import TensorGroup

ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu"}
OTHER_BACKBONES = ("hyper_connection.count", "attention.kv_lora_rank", "attention.value_scale")


class DFlash(Separate, frozen=True):
    """Its rows are the last token, called the anchor, and then masks."""

    kind, title = "dflash", "DFlash"

    block_size: int  # the rows that it was trained with
    mask_token: int

    @classmethod
    def recognizes(cls, gguf: Header) -> bool:
        return gguf.architecture == "dflash"

    @classmethod
    def read(cls, gguf: Header, target: ModelSpec, read_model: ReadModel) -> Self:
        if other := next((key for key in OTHER_BACKBONES if key in gguf), None):
            raise gguf.unsupported(gguf.full(other))
        mask_token = gguf.metadata.integer("tokenizer.ggml.mask_token_id")
        if not 0 <= mask_token < target.n_vocab:
            raise gguf.damaged(f"its mask token is {mask_token}")
        block_size = gguf.count("block_size", 16, least=2)
        return cls(_read_model(gguf), read_taps(gguf, target), block_size, mask_token, *cls._read_head(gguf))

    @classmethod
    def _read_head(cls, gguf: Header) -> tuple[Any, ...]:
        """The fields that a variant adds."""
        return ()

    def own_groups(self, gguf: Header, n_vocab: int) -> Iterator[TensorGroup]:
        top = TensorReader(gguf, "draft")
        yield top.replicated({"fc": [top.whole("fc", gguf.n_embd, len(self.taps) * gguf.n_embd)]})
        yield top.norms({"enc.output_norm": gguf.n_embd})
        yield from self._trunk_groups(gguf, n_vocab)

    @property
    def most_drafts(self) -> int:
        return min(self.block_size - 1, MAX_DRAFTS)

    @property
    def depths(self) -> tuple[int, ...]:
        return (*(depth for depth in (0, 3, 7, 11) if depth < self.most_drafts), self.most_drafts)

    def n_block_runs(self, depth: int) -> int:
        return len(self.blocks)


def _read_model(gguf: Header) -> ModelSpec:
    """Qwen3's blocks, or Gemma's where the file has their tensors."""
    attention = replace(read_attention(gguf), qk_norm=True, causal=gguf.boolean("attention.causal", False))
    windows, activation = gguf.windows(period=0), gguf.string("hidden_activation", "silu")
    if activation not in ACTIVATIONS:
        raise gguf.unsupported(f"the activation {activation!r}")

    def block(index: int) -> Block:
        def optional(name: str) -> str | None:
            return name if f"blk.{index}.{name}.weight" in gguf.tensors else None

        from_k = not optional("attn_v")
        own = replace(attention, window=windows[index], sinks=bool(optional("attn_sinks")))
        mixer = Sublayer(replace(own, v_from_k=from_k, v_norm=from_k), "attn_norm", optional("post_attention_norm"))
        ffn = Sublayer(FeedForward(ACTIVATIONS[activation]), "ffn_norm", optional("post_ffw_norm"))
        return Block(mixer, replace(ffn, stream_scale=ffn.post_norm and optional("layer_output_scale")))

    return replace(
        ModelSpec.of(gguf, block),
        embedding_scale=gguf.amount("embedding_scale", 0.0, zero=True) or 1.0,
        logit_scale=gguf.amount("logit_scale", 0.0, zero=True) or 1.0,
        logit_cap=gguf.amount("final_logit_softcapping", 0.0, zero=True),
    )
