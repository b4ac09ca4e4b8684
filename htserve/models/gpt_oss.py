"""gpt-oss: a short sliding window in every other layer, attention sinks, and experts with biases and clamped gates."""

from msgspec.structs import replace

from htserve.specs import Block, Header, ModelSpec, Sublayer, read_attention, read_experts


def read(gguf: Header) -> ModelSpec:
    attention = replace(read_attention(gguf), biases=True, output_bias=True, sinks=True)
    experts = Sublayer(replace(read_experts(gguf), activation="clamped_swiglu", biases=True), "post_attention_norm")
    windows = gguf.windows(period=2)
    return ModelSpec.of(gguf, lambda i: Block(Sublayer(replace(attention, window=windows[i]), "attn_norm"), experts))
