"""The pooling that stands in a head's place, in a model that embeds or scores."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.specs import pooling as specs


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
