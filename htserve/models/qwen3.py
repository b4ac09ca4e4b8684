"""Qwen3, which norms each head's queries and keys."""

from msgspec.structs import replace

from htserve.specs import Block, Experts, Header, ModelSpec, Sublayer, block_ffn, read_attention


def read(gguf: Header, experts: Experts | None = None) -> ModelSpec:
    attention = Sublayer(replace(read_attention(gguf), qk_norm=True), "attn_norm")
    return ModelSpec.of(gguf, lambda index: Block(attention, Sublayer(block_ffn(gguf, index, experts), "ffn_norm")))
