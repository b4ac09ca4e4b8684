"""Phi-3, 3.5 and 4: Llama with fused matrices and, for long contexts, LongRoPE."""

from msgspec.structs import replace

from htserve.specs import Block, FeedForward, Header, ModelSpec, Sublayer, read_attention
from htserve.specs.rope import original_context

SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"


def read(gguf: Header) -> ModelSpec:
    # As in llama.cpp, the server's context picks the factors for every request, and the file's window is not applied.
    is_long = (gguf.asked_context or gguf.count("context_length")) > original_context(gguf)
    factors = LONG_FACTORS if is_long else SHORT_FACTORS
    gguf.tensors_read |= {SHORT_FACTORS, LONG_FACTORS}
    gguf.keys_read.add("attention.sliding_window")
    attention = read_attention(gguf, factors=factors)
    block = Block(Sublayer(attention, "attn_norm"), Sublayer(FeedForward(fused=True), "ffn_norm"))
    return replace(ModelSpec.of(gguf, lambda index: block), rope_choice=factors if factors in gguf.tensors else "")
