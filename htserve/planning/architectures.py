"""The supported architectures, and how a file's metadata becomes a `ModelConfig`."""

import math
from typing import Literal

from msgspec import Struct

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.planning.config import AttentionConfig, GdnConfig, LatentConfig, ModelConfig, MoeConfig
from htserve.planning.hyperparameters import Hyperparameters
from htserve.planning.rope import read_rope, yarn_softmax_gain


class Architecture(Struct, frozen=True, kw_only=True):
    """What a file leaves unsaid, because its architecture's name implies it."""

    interleaved_rope: bool = False
    qkv_bias: bool = False  # it may have them
    qk_norm: bool = False
    hybrid: bool = False  # Gated DeltaNet in most layers, gated attention in the others
    latent: bool = False
    experts: bool = False
    shared_expert: Literal["none", "plain", "gated"] = "none"
    mtp: bool = False  # it may have the layer
    ffn_norm: str = "ffn_norm"


ARCHITECTURES = {
    "llama": Architecture(interleaved_rope=True, qkv_bias=True),
    "qwen2": Architecture(qkv_bias=True),
    "qwen3": Architecture(qk_norm=True),
    "qwen3moe": Architecture(qk_norm=True, experts=True),
    "qwen35": Architecture(qk_norm=True, hybrid=True, mtp=True, ffn_norm="post_attention_norm"),
    "qwen35moe": Architecture(
        qk_norm=True, hybrid=True, mtp=True, ffn_norm="post_attention_norm", experts=True, shared_expert="gated"
    ),
    "deepseek2": Architecture(interleaved_rope=True, latent=True, experts=True, shared_expert="plain", mtp=True),
}

# Keys that change a model's equations unless they are zero, in ways that the layers do not follow.
UNSUPPORTED_KEYS = {
    "attention.clamp_kqv": "clamped projections",
    "attention.max_alibi_bias": "ALiBi",
    "attention.temperature_scale": "attention temperature scaling",
    "attn_logit_softcapping": "soft-capped attention",
    "embedding_scale": "a scaled embedding",
    "final_logit_softcapping": "soft-capped logits",
    "logit_scale": "scaled logits",
    "residual_scale": "scaled residuals",
    "swiglu_clamp": "a clamped FFN",
    "swiglu_clamp_exp": "clamped experts",
    "swiglu_clamp_shexp": "a clamped shared expert",
}

# What the kernels are built for.
LANES = 32
HEAD_DIMS = range(LANES, 256 + 1, LANES)
LATENT_RANKS = range(LANES, 512 + 1, LANES)
LATENT_ROPE_DIMS = (32, 64)
GDN_HEAD_DIMS = (32, 64, 128)
MAX_EXPERTS, MAX_USED_EXPERTS, MAX_EXPERT_GROUPS = 1024, 16, 32
MAX_CONTEXT = 1 << 22
SCORINGS: dict[int, Literal["softmax", "sigmoid"]] = {0: "softmax", 1: "softmax", 2: "sigmoid"}


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    keys = Hyperparameters(checkpoint.metadata)
    if keys.architecture not in ARCHITECTURES:
        raise UserError(
            f"{checkpoint.files[0]} has the architecture {keys.architecture!r}, which htserve does not run. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    architecture = ARCHITECTURES[keys.architecture]
    _refuse_variants(keys, architecture)

    n_blocks = keys.count("block_count", most=1024)
    n_layers = n_blocks - keys.count("nextn_predict_layers", 0, least=0, most=n_blocks - 1)
    n_embd = keys.count("embedding_length")
    if n_embd % LANES:
        raise keys.unsupported(f"a width of {n_embd}, which is no multiple of {LANES}")
    latent = _latent(keys) if architecture.latent else None
    recurrent_layers = _recurrent_layers(keys, n_layers) if architecture.hybrid else frozenset()
    # Inside its window, sliding attention is full attention.
    window = keys.count("attention.sliding_window", 0, least=0) or MAX_CONTEXT
    return ModelConfig(
        architecture=keys.architecture,
        n_layers=n_layers,
        n_embd=n_embd,
        n_vocab=checkpoint.metadata.length("tokenizer.ggml.tokens"),
        context_length=min(keys.count("context_length", least=2), window, MAX_CONTEXT),
        eps=keys.amount("attention.layer_norm_rms_epsilon"),
        attention=_attention(checkpoint, keys, architecture, latent),
        recurrent_layers=recurrent_layers,
        gdn=_gdn(keys) if recurrent_layers else None,
        latent=latent,
        moe=_moe(checkpoint, keys, architecture) if keys.count("expert_count", 0, least=0) else None,
        has_mtp=architecture.mtp and f"blk.{n_layers}.nextn.eh_proj.weight" in checkpoint.tensors,
    )


def _refuse_variants(keys: Hyperparameters, architecture: Architecture) -> None:
    for key, feature in UNSUPPORTED_KEYS.items():
        if key in keys and any(keys.metadata.raw(keys.full(key))):
            raise keys.unsupported(f"{feature} ({keys.full(key)})")
    if not keys.boolean("attention.causal", True):
        raise keys.unsupported("bidirectional attention")
    if "attention.rope_pattern" in keys and not all(keys.metadata.booleans(keys.full("attention.rope_pattern"))):
        raise keys.unsupported("layers without RoPE")
    if (activation := keys.string("hidden_activation", "silu")) not in ("silu", "swish", "swiglu"):
        raise keys.unsupported(f"the activation {activation!r}")
    if "prism.hadamard.version" in keys.metadata:
        raise keys.unsupported("Hadamard-folded weights")
    if keys.count("expert_count", 0, least=0) and not architecture.experts:
        raise keys.unsupported("experts, as Mixtral has")


def _attention(
    checkpoint: Checkpoint, keys: Hyperparameters, architecture: Architecture, latent: LatentConfig | None
) -> AttentionConfig:
    n_heads = keys.count("attention.head_count")
    if latent:
        n_kv_heads, head_dim = 1, latent.nope_dim + latent.rope_dim
    else:
        n_kv_heads = keys.count("attention.head_count_kv", n_heads)
        head_dim = keys.count("attention.key_length", keys.count("embedding_length") // n_heads)
        if keys.count("attention.value_length", head_dim) != head_dim:
            raise keys.unsupported("keys and values of different sizes")
    if head_dim not in HEAD_DIMS:
        raise keys.unsupported(f"attention heads of size {head_dim} (multiples of {LANES} up to {HEAD_DIMS[-1]} work)")
    if n_heads % n_kv_heads:
        raise keys.unsupported(f"{n_heads} query heads over {n_kv_heads} KV heads")
    scale = keys.amount("attention.scale", 0.0, zero=True) or yarn_softmax_gain(keys) / math.sqrt(head_dim)
    rope = read_rope(checkpoint, keys, head_dim, architecture.interleaved_rope)
    return AttentionConfig(n_heads, n_kv_heads, head_dim, scale, rope, gated=architecture.hybrid)


def _latent(keys: Hyperparameters) -> LatentConfig:
    # Files with attn_k_b and attn_v_b give the latent's sizes under the plain keys, and a head's under these.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    rope_dim = keys.count("rope.dimension_count")
    latent = LatentConfig(
        q_rank=keys.count("attention.q_lora_rank", 0, least=0),
        kv_rank=keys.count("attention.kv_lora_rank"),
        nope_dim=keys.count(f"attention.key_length{suffix}") - rope_dim,
        rope_dim=rope_dim,
        value_dim=keys.count(f"attention.value_length{suffix}"),
    )
    heads_fit = latent.nope_dim in HEAD_DIMS and latent.value_dim in HEAD_DIMS and rope_dim in LATENT_ROPE_DIMS
    if not heads_fit or latent.kv_rank not in LATENT_RANKS or latent.q_rank % LANES:
        limits = f"a kv_rank up to {LATENT_RANKS[-1]} and a rope_dim up to {LATENT_ROPE_DIMS[-1]}"
        raise keys.unsupported(f"{latent} (multiples of {LANES} work, with {limits})")
    return latent


def _recurrent_layers(keys: Hyperparameters, n_layers: int) -> frozenset[int]:
    if "attention.recurrent_layers" in keys:
        flags = keys.metadata.booleans(keys.full("attention.recurrent_layers"))
        return frozenset(index for index, flag in enumerate(flags[:n_layers]) if flag)
    interval = keys.count("full_attention_interval", 4)
    return frozenset(index for index in range(n_layers) if (index + 1) % interval)


def _gdn(keys: Hyperparameters) -> GdnConfig:
    gdn = GdnConfig(
        n_key_heads=keys.count("ssm.group_count", most=1024),
        n_value_heads=keys.count("ssm.time_step_rank", most=1024),
        head_dim=keys.count("ssm.state_size"),
        n_taps=keys.count("ssm.conv_kernel", least=2, most=9),
    )
    if gdn.head_dim not in GDN_HEAD_DIMS:
        raise keys.unsupported(f"Gated DeltaNet heads of size {gdn.head_dim} (32, 64 and 128 work)")
    if gdn.n_value_heads % gdn.n_key_heads:
        raise keys.unsupported(f"{gdn.n_value_heads} value heads over {gdn.n_key_heads} key heads")
    if keys.count("ssm.inner_size") != gdn.n_value_heads * gdn.head_dim:
        raise keys.unsupported("Gated DeltaNet keys and values of different sizes")
    return gdn


def _moe(checkpoint: Checkpoint, keys: Hyperparameters, architecture: Architecture) -> MoeConfig:
    n_experts = keys.count("expert_count", least=2)
    n_groups = keys.count("expert_group_count", 1, least=0) or 1
    n_groups_used = keys.count("expert_group_used_count", most=n_groups) if n_groups > 1 else 1
    if n_experts % n_groups or n_experts < 2 * n_groups:
        raise keys.unsupported(f"{n_experts} experts in {n_groups} groups")
    n_used = keys.count("expert_used_count", most=n_experts // n_groups * n_groups_used)
    for count, most, what in (
        (n_experts, MAX_EXPERTS, "experts"),
        (n_used, MAX_USED_EXPERTS, "experts for each token"),
        (n_groups, MAX_EXPERT_GROUPS, "groups of experts"),
    ):
        if count > most:
            raise keys.unsupported(f"{count} {what} (up to {most} work)")
    scoring = keys.count("expert_gating_func", 0, least=0)
    if scoring not in SCORINGS:
        raise keys.unsupported(f"expert gating function {scoring} (softmax and sigmoid work)")
    if not scoring and any(name.endswith("exp_probs_b.bias") for name in checkpoint.tensors):
        scoring = 2  # the score bias came with sigmoid routers, and some of their files omit the function
    return MoeConfig(
        n_experts=n_experts,
        n_used=n_used,
        scoring=SCORINGS[scoring],
        normalize=keys.boolean("expert_weights_norm", not architecture.latent),
        scale=keys.amount("expert_weights_scale", 1.0, zero=True) or 1.0,
        n_groups=n_groups,
        n_groups_used=n_groups_used,
    )
