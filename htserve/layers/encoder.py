"""An encoder's operators. They have no cache and no decode step, so between the matmuls they are torch's own."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.norm import rms_norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.requests import RequestTable
from htserve.layers.residual import Delta
from htserve.layers.row_parallel import RowParallelLinear
from htserve.planning.plan import LayerShare
from htserve.specs import encoder as specs
from htserve.specs import pooling


class LayerNorm:
    def __init__(self, ctx: RankContext, name: str, eps: float) -> None:
        self._weight, self._bias = ctx.weights.vector(f"{name}.weight"), ctx.optional_vector(f"{name}.bias")
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class BertInput:
    """Adds each token's position and segment to its embedding, and norms the sum."""

    def __init__(self, ctx: RankContext, spec: pooling.BertInput) -> None:
        self._separator = spec.separator
        self._positions = ctx.optional_vector("position_embd.weight")
        self._segments = ctx.optional_vector("token_types.weight")
        self._norm = LayerNorm(ctx, "token_embd_norm", ctx.target.eps)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self._positions is not None:
            x += self._positions[batch.rope_positions]
        if self._segments is not None:
            segments = self._segments.view(-1, x.shape[1])
            if self._separator is not None and len(segments) > 1:
                x += segments[_segment_of(batch, self._separator)]
            else:
                x += segments[0]
        return self._norm(x)


def _segment_of(batch: Batch, separator: int) -> Tensor:
    """1 for the rows that follow a separator of their own input."""
    separators = (batch.tokens == separator).long()
    n_before = separators.cumsum(0) - separators
    first_rows = torch.arange(batch.n_rows, device=n_before.device) - batch.rope_positions
    return (n_before > n_before[first_rows]).long()


class EncoderAttention:
    def __init__(self, ctx: RankContext, spec: specs.EncoderAttention, share: LayerShare) -> None:
        prefix = f"blk.{share.index}."
        self._ctx, self._spec = ctx, spec
        self._qkv = ctx.weights.linear(prefix + "attn_qkv") if share.mixer else None
        self._biases = [ctx.optional_vector(f"{prefix}attn_{part}.bias") for part in "qkv"]
        self._norms = [ctx.weights.vector(f"{prefix}attn_{part}_norm.weight") for part in "qk" if spec.qk_norm]
        self._frequencies = torch.tensor(spec.rope.frequencies, device=ctx.requests.device) if spec.rope else None
        self._output = RowParallelLinear(ctx, prefix + "attn_output")

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        if not self._qkv:
            return self._output(None, batch)
        return self._output(Activations.of(self._ctx.gpu, self._attend(self._qkv(x), batch), batch.tiled), batch)

    def _attend(self, parts: Sequence[Tensor], batch: Batch) -> Tensor:
        spec = self._spec
        biased = (part if bias is None else part.add_(bias) for part, bias in zip(parts, self._biases, strict=True))
        q, k, v = (part.unflatten(1, (-1, spec.head_dim)) for part in biased)
        if self._norms:
            q, k = (rms_norm(x, weight, self._ctx.target.eps) for x, weight in zip((q, k), self._norms, strict=True))
        if self._frequencies is not None:
            angles = batch.rope_positions[:, None] * self._frequencies
            q, k = rotate_halves(q, angles), rotate_halves(k, angles)
        if (n_sharing := spec.n_heads // spec.n_kv_heads) > 1:  # only torch's slowest kernel shares heads under a mask
            k, v = (x.repeat_interleave(n_sharing, 1) for x in (k, v))
        result = self._ctx.empty(batch.n_rows + 1, *q.shape[1:])  # padding goes to the last row
        if (key := (_PaddedGroup, spec.radius)) not in batch.memo:
            batch.memo[key] = _padded_groups(self._ctx.requests, batch.lengths, spec.radius)
        for group in batch.memo[key]:
            padded = q[group.sources], k[group.sources], v[group.sources]
            result[group.targets] = attend(*padded, spec.scale, group.mask)
        return result[:-1].flatten(1)


class Mlp:
    def __init__(self, ctx: RankContext, spec: specs.Mlp, share: LayerShare) -> None:
        prefix = f"blk.{share.index}."
        self._gpu = ctx.gpu
        self._up = ctx.weights.linear(prefix + "ffn_up") if share.ffn else None
        self._bias = ctx.optional_vector(prefix + "ffn_up.bias")
        self._down = RowParallelLinear(ctx, prefix + "ffn_down")

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        if not self._up or self._bias is None:  # this rank has no unit of it
            return self._down(None, batch)
        return self._down(Activations.of(self._gpu, gelu(self._up(x)[0].add_(self._bias)), batch.tiled), batch)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """All fp32 [inputs, tokens, heads, dim]. A card's fused kernels, which keep no matrix of scores, take fp16."""
    dtype = torch.float16 if q.is_cuda else torch.float32
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).float()


def rotate_halves(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE over a whole head. x: [rows, heads, dim]. angles: [rows, dim / 2]."""
    (first, second), cos, sin = x.chunk(2, -1), angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class _PaddedGroup(NamedTuple):
    sources: Tensor  # [inputs, tokens]: the rows of the batch, where padding repeats an input's last
    targets: Tensor  # the same, where padding is the row after the batch
    mask: Tensor | None


def _padded_groups(requests: RequestTable, lengths: tuple[int, ...], radius: int | None) -> list[_PaddedGroup]:
    """Inputs whose lengths round up to one power of two attend in one call, so padding at most doubles the rows."""
    members = defaultdict(list)
    for first_row, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
        members[(length - 1).bit_length()].append((first_row, length))
    groups = []
    for pairs in members.values():
        first_rows, sizes = np.array(pairs).T[:, :, None]
        places = np.arange(sizes.max())
        sources = requests.upload(first_rows + np.minimum(places, sizes - 1), np.int64)
        targets = requests.upload(np.where(places < sizes, first_rows + places, sum(lengths)), np.int64)
        mask = (sources == targets)[:, None, None] if sizes.min() < sizes.max() else None
        if radius is not None and radius < len(places) - 1:
            # Padding stands in its input's last place, so that it too sees some token.
            near = (sources[:, None, :, None].int() - sources[:, None, None].int()).abs_() <= radius
            mask = near if mask is None else near & mask
        groups.append(_PaddedGroup(sources, targets, mask))
    return groups
