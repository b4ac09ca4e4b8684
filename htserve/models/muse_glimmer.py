"""Muse Glimmer: gated attention, with RoPE only in its sliding-window layers, and norms around every sublayer."""

from msgspec.structs import replace

from htserve.specs import Block, FeedForward, Header, ModelSpec, Sublayer, read_attention, read_local_rope
from htserve.specs.rope import NO_ROPE

POST_EPS = 1e-8  # no file has it


def read(gguf: Header) -> ModelSpec:
    full = replace(read_attention(gguf), rope=NO_ROPE, qk_norm=True, gate_apart=True)
    rope = read_local_rope(gguf, full.head_dim, gguf.amount("rope.freq_base", 10_000.0), interleaved=True)
    windows, ffn = gguf.windows(period=4), Sublayer(FeedForward(), "ffn_norm", "post_ffw_norm", POST_EPS)

    def block(index: int) -> Block:
        attention = replace(full, rope=rope, window=windows[index]) if windows[index] else full
        return Block(Sublayer(attention, "attn_norm", "post_attention_norm", POST_EPS), ffn)

    return replace(
        ModelSpec.of(gguf, block),
        embedding_norm=True,
        logit_scale=gguf.amount("logit_scale"),
        logit_cap=gguf.amount("final_logit_softcapping", 0.0, zero=True),
    )
