"""BERT's way in, and the pooling that stands in a head's place."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.encoder import LayerNorm
from htserve.specs import pooling as specs


class BertInput:
    def __init__(self, ctx: RankContext, spec: specs.BertInput) -> None:
        self._separator = spec.separator
        self._positions = ctx.optional_vector("position_embd.weight")
        self._segments = ctx.optional_vector("token_types.weight")
        self._norm = LayerNorm(ctx, "token_embd_norm", ctx.target.eps)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self._positions is not None:
            x += self._positions[batch.rope_positions]
        if self._segments is not None:
            segments = self._segments.view(-1, x.shape[1])
            x += segments[
                _segment_of(batch, self._separator) if self._separator is not None and len(segments) > 1 else 0
            ]
        return self._norm(x)


def _segment_of(batch: Batch, separator: int) -> Tensor:
    """1 for the rows that follow a separator of their own input."""
    separators = (batch.tokens == separator).long()
    n_before = separators.cumsum(0) - separators
    first_rows = torch.arange(batch.n_rows, device=n_before.device) - batch.rope_positions
    return (n_before > n_before[first_rows]).long()


class Pooler:
    def __init__(self, ctx: RankContext, spec: specs.Pooling) -> None:
        self._rows = spec.rows
        self._layers = [
            (ctx.weights.vector(f"{name}.weight"), ctx.optional_vector(f"{name}.bias"), name == specs.POOLER)
            for name in spec.layers
        ]

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """fp32 [sequences, n_values]. Only "last" has a meaning for a chunk that is a part of its input."""
        first_rows, lengths = batch.column("first_row"), batch.column("n_rows")
        if self._rows == "mean":
            places = torch.arange(batch.n_rows, device=hidden.device) - first_rows[:, None]
            x = ((places >= 0) & (places < lengths[:, None])) / lengths[:, None] @ hidden
        else:
            x = hidden[first_rows if self._rows == "first" else first_rows + lengths - 1]
        for weight, bias, is_pooler in self._layers:
            x = linear(x, weight.view(-1, x.shape[1]), bias)
            x = x.tanh() if is_pooler else x
        return x
