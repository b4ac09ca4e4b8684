"""GLM-4.5 to 4.7, and Air: plain attention with half of each head rotated, before DeepSeek V3's experts and MTP."""

from msgspec.structs import replace

from htserve.specs import Block, Header, ModelSpec, Sublayer, block_ffn, read_attention, read_experts


def read(gguf: Header) -> ModelSpec:
    attention = replace(read_attention(gguf), biases=True, qk_norm="blk.0.attn_q_norm.weight" in gguf.tensors)
    experts = replace(
        read_experts(gguf, scoring="sigmoid", normalize=False),
        score_bias=True,
        shared="plain" if gguf.count("expert_shared_count", 0, least=0) else "none",
    )

    def block(index: int) -> Block:
        return Block(Sublayer(attention, "attn_norm"), Sublayer(block_ffn(gguf, index, experts), "post_attention_norm"))

    return ModelSpec.of(gguf, block, mtp=True)
