"""DeepSeek V2 and V3: latent attention and, after the first dense blocks, routed and shared experts."""

from msgspec.structs import replace

from htserve.specs import Block, Experts, Header, ModelSpec, Sublayer, block_ffn, read_experts, read_latent_attention
from htserve.specs.rope import yarn_mscale


def read(gguf: Header) -> ModelSpec:
    # With this key, YaRN's gain goes to the whole score and not to the rotated dimensions alone.
    multiplier = gguf.amount("rope.scaling.yarn_log_multiplier", 0.0, zero=True)
    gain, magnitude = yarn_mscale(gguf, multiplier) ** 2, 1.0 if multiplier else None
    attention = Sublayer(read_latent_attention(gguf, score_gain=gain, yarn_magnitude=magnitude), "attn_norm")
    experts = _experts(gguf) if gguf.count("expert_count", 0, least=0) else None

    def block(index: int) -> Block:
        return Block(attention, Sublayer(block_ffn(gguf, index, experts), "ffn_norm"))

    return ModelSpec.of(gguf, block, mtp=True)


def _experts(gguf: Header) -> Experts:
    # The score bias came with sigmoid routers, and some of their files do not name the function.
    biased = any(name.endswith("exp_probs_b.bias") for name in gguf.tensors)
    experts = read_experts(gguf, scoring="sigmoid" if biased else "softmax", normalize=False)
    has_shared = gguf.count("expert_shared_count", 0, least=0)
    return replace(experts, score_bias=True, shared="plain" if has_shared else "none")
