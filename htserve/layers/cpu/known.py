"""The fields of specs that the CPU's kernels have been taught. A new one must not be ignored in silence."""

from msgspec import Struct
from msgspec.structs import fields

from htserve import specs

KNOWN: dict[type, str] = {
    specs.Attention: "n_heads n_kv_heads head_dim scale rope window temperature qk_norm biases sinks lends_kv gated "
    "gate_apart output_bias v_norm v_from_k kv_from n_inputs causal skips_first",
    specs.Rope: "frequencies interleaved magnitude",
    specs.GatedDeltaNet: "n_key_heads n_value_heads head_dim n_taps grouped n_windows",
    specs.Experts: "n_experts n_used scoring normalize scale n_groups n_groups_used score_bias shared activation "
    "biases logit_scale",
}


def unknown_fields(spec: Struct) -> list[str]:
    """Those that do not have their default."""
    known = KNOWN[type(spec)].split()
    return [it.name for it in fields(spec) if it.name not in known and getattr(spec, it.name) != it.default]


def knows(*these: Struct) -> bool:
    """An operator for which this is false runs its twin: slowly, but right."""
    return not any(map(unknown_fields, these))


def require_known(spec: Struct) -> None:
    if unknown := unknown_fields(spec):
        raise NotImplementedError(f"the CPU's kernels do not compute {type(spec).__name__}.{unknown[0]}")
