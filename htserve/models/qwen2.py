"""Qwen2 and 2.5, whose query, key and value projections have biases."""

from msgspec.structs import replace

from htserve.specs import Block, FeedForward, Header, ModelSpec, Sublayer, read_attention


def read(gguf: Header) -> ModelSpec:
    attention = replace(read_attention(gguf), biases=True)
    block = Block(Sublayer(attention, "attn_norm"), Sublayer(FeedForward(), "ffn_norm"))
    return ModelSpec.of(gguf, lambda index: block)
