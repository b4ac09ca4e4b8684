"""Rotary position embeddings. A file's scaling (per-pair factors, linear or YaRN) is folded into plain frequencies."""

import math

from msgspec import Struct

from htserve.specs.header import Header

FACTORS_TENSOR = "rope_freqs.weight"  # how Llama 3's scaling is stored, and the pairs that Gemma 4 leaves unturned


class Rope(Struct, frozen=True):
    """Pair i turns by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    interleaved: bool  # pairs are dims (2i, 2i + 1), not (i, i + len(frequencies))
    magnitude: float = 1.0  # multiplies cos and sin


NO_ROPE = Rope((0.0,), interleaved=False)


def read_rope(
    gguf: Header,
    head_dim: int,
    *,
    interleaved: bool = False,
    yarn_magnitude: float | None = None,
    factors: str = FACTORS_TENSOR,
) -> Rope:
    """`yarn_magnitude` replaces that of YaRN's paper."""
    base = gguf.amount("rope.freq_base", 10_000.0)
    n_pairs, factor = _count_pairs(gguf, "rope.dimension_count", head_dim, base), _factor(gguf)
    magnitude = gguf.amount("rope.scaling.attn_factor", 1.0)
    stretched = [1.0] * n_pairs  # how far each pair follows the factor
    if _scaling(gguf) == "yarn":
        stretched = _yarn_ramp(gguf, n_pairs, base)
        magnitude *= yarn_magnitude or _yarn_magnitude(gguf)
    frequencies = (
        base ** (-pair / n_pairs) / divisor * (1 - stretched[pair] + stretched[pair] / factor)
        for pair, divisor in enumerate(_divisors(gguf, factors, n_pairs))
    )
    return Rope(tuple(frequencies), interleaved, magnitude)


def read_local_rope(gguf: Header, head_dim: int, default_base: float, *, interleaved: bool = False) -> Rope:
    """Of sliding-window layers, which no scaling applies to."""
    base = gguf.amount("rope.freq_base_swa", default_base)
    n_pairs = _count_pairs(gguf, "rope.dimension_count_swa", head_dim, base)
    return Rope(tuple(base ** (-pair / n_pairs) for pair in range(n_pairs)), interleaved)


def yarn_mscale(gguf: Header, multiplier: float = 0.1) -> float:
    """YaRN's 1 + multiplier * ln(factor), or 1 for a file without YaRN."""
    return 1 + multiplier * math.log(max(_factor(gguf), 1.0)) if _scaling(gguf) == "yarn" else 1.0


def is_scaled(gguf: Header) -> bool:
    return _factor(gguf) != 1 or any(name.startswith("rope_") for name in gguf.tensors)


def yarn_keys(factor: float, original: int) -> dict[str, int | float | str]:
    """Those of a file whose configuration had this YaRN when it was converted."""
    return {
        "context_length": int(factor * original),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }


def original_context(gguf: Header) -> int:
    return gguf.count("rope.scaling.original_context_length", gguf.count("context_length"))


def _count_pairs(gguf: Header, key: str, head_dim: int, base: float) -> int:
    n_dims = gguf.count(key, head_dim, most=head_dim)
    if n_dims % 2 or base <= 1:
        raise gguf.damaged(f"RoPE turns {n_dims} dimensions with the base {base}")
    return n_dims // 2


def _scaling(gguf: Header) -> str:
    scaling = gguf.string("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise gguf.unsupported(f"the RoPE scaling {scaling!r}")
    return scaling


def _factor(gguf: Header) -> float:
    key = "rope.scaling.factor" if "rope.scaling.factor" in gguf else "rope.scale_linear"
    return 1.0 if _scaling(gguf) == "none" else gguf.amount(key, 1.0, zero=True) or 1.0


def _yarn_ramp(gguf: Header, n_pairs: int, base: float) -> list[float]:
    """0 for pairs that turn many times within the original context, 1 for those that turn less than once."""
    if gguf.amount("rope.scaling.yarn_ext_factor", 1.0, zero=True) != 1:
        raise gguf.unsupported("a YaRN extrapolation factor")

    def pair_that_turns(n_turns: float) -> float:
        return n_pairs * math.log(original_context(gguf) / (n_turns * math.tau), base)

    low = pair_that_turns(gguf.amount("rope.scaling.yarn_beta_fast", 32.0))
    high = pair_that_turns(gguf.amount("rope.scaling.yarn_beta_slow", 1.0))
    if gguf.boolean("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * n_pairs - 1)
    return [min(max((pair - low) / max(high - low, 1e-3), 0.0), 1.0) for pair in range(n_pairs)]


def _yarn_magnitude(gguf: Header) -> float:
    # The converter writes two settings under this key. One replaces the usual magnitude and so is at least 1;
    # the other multiplies it, and is used to bring it down.
    usual = yarn_mscale(gguf)
    stated = gguf.amount("rope.scaling.yarn_attn_factor", usual)
    return stated if stated >= 1 else stated * usual


def _divisors(gguf: Header, name: str, n_pairs: int) -> list[float]:
    tensor = gguf.tensors.get(name)
    if tensor is None:
        return [1.0] * n_pairs
    gguf.tensors_read.add(name)
    if (tensor.type, tensor.shape) != ("F32", (n_pairs,)):
        raise gguf.damaged(f"{name} is not {n_pairs} F32 values")
    divisors: list[float] = gguf.checkpoint.data(name).view("<f4").tolist()
    if not all(divisor > 0 for divisor in divisors):
        raise gguf.damaged(f"{name} is not all positive")
    return divisors
