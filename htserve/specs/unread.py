"""Refuses a file with a key that changes the model's arithmetic, unless its architecture has read that key."""

from collections.abc import Callable
from typing import NamedTuple

from htserve.specs.header import Header

SILU_NAMES = ("silu", "swish", "swiglu")


def _zero(gguf: Header, key: str) -> bool:
    return not any(gguf.metadata.raw(gguf.full(key)))


class Feature(NamedTuple):
    name: str
    is_off: Callable[[Header, str], bool] = _zero


FEATURES = {
    "attention.causal": Feature("bidirectional attention", lambda gguf, key: gguf.boolean(key, True)),
    "attention.clamp_kqv": Feature("clamped projections"),
    "attention.max_alibi_bias": Feature("ALiBi"),
    "attention.rope_pattern": Feature("layers without RoPE", lambda gguf, key: all(gguf.booleans(key))),
    "attention.temperature_scale": Feature("attention temperature scaling"),
    "attn_logit_softcapping": Feature("soft-capped attention"),
    "embedding_scale": Feature("a scaled embedding"),
    "expert_count": Feature("experts"),
    "final_logit_softcapping": Feature("soft-capped logits"),
    "hidden_activation": Feature("another activation", lambda gguf, key: gguf.string(key, "") in SILU_NAMES),
    "logit_scale": Feature("scaled logits"),
    "residual_scale": Feature("scaled residuals"),
    "rope.section_order": Feature("reordered RoPE sections", lambda gguf, key: gguf.string(key, "") == "tyxz"),
    "swiglu_clamp": Feature("a clamped FFN"),
    "swiglu_clamp_exp": Feature("clamped experts"),
    "swiglu_clamp_shexp": Feature("a clamped shared expert"),
}


def refuse_unread_keys(gguf: Header) -> None:
    for key, feature in FEATURES.items():
        if key in gguf and key not in gguf.keys_read and not feature.is_off(gguf, key):
            raise gguf.unsupported(f"{feature.name} ({gguf.full(key)})")
    if "prism.hadamard.version" in gguf.metadata:
        raise gguf.unsupported("Hadamard-folded weights")
