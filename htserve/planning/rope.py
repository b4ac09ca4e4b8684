"""Folds a file's RoPE scaling (per-pair factors, linear or YaRN) into plain frequencies."""

import math

from htserve.checkpoint import Checkpoint
from htserve.planning.config import Rope
from htserve.planning.hyperparameters import Hyperparameters

FACTORS_TENSOR = "rope_freqs.weight"  # how Llama 3's scaling is stored


def read_rope(checkpoint: Checkpoint, keys: Hyperparameters, head_dim: int, interleaved: bool) -> Rope:
    n_dims = keys.count("rope.dimension_count", head_dim, most=head_dim)
    base = keys.amount("rope.freq_base", 10_000.0)
    if n_dims % 2 or base <= 1:
        raise keys.damaged(f"RoPE turns {n_dims} dimensions with the base {base}")
    n_pairs, factor = n_dims // 2, _factor(keys)
    magnitude = keys.amount("rope.scaling.attn_factor", 1.0)
    stretched = [1.0] * n_pairs  # how far each pair follows the factor
    if _scaling(keys) == "yarn":
        stretched = _yarn_ramp(keys, n_pairs, base)
        magnitude *= _yarn_magnitude(keys)
    frequencies = (
        base ** (-pair / n_pairs) / divisor * (1 - stretched[pair] + stretched[pair] / factor)
        for pair, divisor in enumerate(_divisors(checkpoint, keys, n_pairs))
    )
    return Rope(tuple(frequencies), interleaved, magnitude)


def yarn_softmax_gain(keys: Hyperparameters) -> float:
    """DeepSeek applies YaRN's temperature to the whole score, and not to the rotated dimensions alone."""
    return (1 + _log_multiplier(keys) * math.log(_factor(keys))) ** 2 if _scaling(keys) == "yarn" else 1.0


def _scaling(keys: Hyperparameters) -> str:
    scaling = keys.string("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise keys.unsupported(f"the RoPE scaling {scaling!r}")
    return scaling


def _factor(keys: Hyperparameters) -> float:
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    return 1.0 if _scaling(keys) == "none" else keys.amount(key, 1.0, zero=True) or 1.0


def _log_multiplier(keys: Hyperparameters) -> float:
    return keys.amount("rope.scaling.yarn_log_multiplier", 0.0, zero=True)


def _yarn_ramp(keys: Hyperparameters, n_pairs: int, base: float) -> list[float]:
    """0 for pairs that turn many times within the original context, 1 for those that turn less than once."""
    if keys.amount("rope.scaling.yarn_ext_factor", 1.0, zero=True) != 1:
        raise keys.unsupported("a YaRN extrapolation factor")
    original = keys.count("rope.scaling.original_context_length", keys.count("context_length"))

    def pair_that_turns(n_turns: float) -> float:
        return n_pairs * math.log(original / (n_turns * math.tau), base)

    low = pair_that_turns(keys.amount("rope.scaling.yarn_beta_fast", 32.0))
    high = pair_that_turns(keys.amount("rope.scaling.yarn_beta_slow", 1.0))
    if keys.boolean("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * n_pairs - 1)
    return [min(max((pair - low) / max(high - low, 1e-3), 0.0), 1.0) for pair in range(n_pairs)]


def _yarn_magnitude(keys: Hyperparameters) -> float:
    if _log_multiplier(keys):
        return 1.0
    usual = 1 + 0.1 * math.log(max(_factor(keys), 1.0))
    # The converter writes two settings under this key. One replaces the usual magnitude and so is at least 1;
    # the other multiplies it, and is used to bring it down.
    stated = keys.amount("rope.scaling.yarn_attn_factor", usual)
    return stated if stated >= 1 else stated * usual


def _divisors(checkpoint: Checkpoint, keys: Hyperparameters, n_pairs: int) -> list[float]:
    tensor = checkpoint.tensors.get(FACTORS_TENSOR)
    if tensor is None:
        return [1.0] * n_pairs
    if (tensor.type, tensor.shape) != ("F32", (n_pairs,)):
        raise keys.damaged(f"{FACTORS_TENSOR} is not {n_pairs} F32 values")
    divisors: list[float] = checkpoint.data(FACTORS_TENSOR).view("<f4").tolist()
    if not all(divisor > 0 for divisor in divisors):
        raise keys.damaged(f"{FACTORS_TENSOR} is not all positive")
    return divisors
