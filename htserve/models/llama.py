"""Llama and its many relatives: Mistral, SmolLM, and Mixtral, which has experts."""

from msgspec.structs import replace

from htserve.specs import Attention, Block, FeedForward, Header, ModelSpec, Sublayer, read_attention, read_experts


def read(gguf: Header) -> ModelSpec:
    return read_with(gguf, read_attention(gguf, interleaved=True))


def read_with(gguf: Header, attention: Attention) -> ModelSpec:
    ffn = read_experts(gguf) if gguf.count("expert_count", 0, least=0) else FeedForward()
    block = Block(Sublayer(replace(attention, biases=True), "attn_norm"), Sublayer(ffn, "ffn_norm"))
    return ModelSpec.of(gguf, lambda index: block)
