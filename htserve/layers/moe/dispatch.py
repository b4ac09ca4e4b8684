"""Expert parallelism under data-parallel attention, where each rank has rows of its own and only some of the experts.

Dispatch is an all-gather and combine an all-reduce. Unlike an all-to-all's, their shapes do not depend on the routing.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from htserve.distributed import Communicator
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.moe.experts import CHOICE_WORDS, Experts
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import evaluate


def dispatched(ctx: RankContext, experts: Experts, x: Activations, choices: Tensor, batch: Batch) -> Tensor:
    """What `experts` would give for this rank's rows if it held them all. A row travels with its choices."""
    ep, counts = ctx.ep, batch.rank_rows or (batch.n_rows,) * ctx.ep.size
    gathered = _all_rows(ep, torch.cat([x.to_float().view(torch.int32), choices.flatten(1)], 1), counts)
    rows, chosen = gathered[:, : x.n_columns].view(torch.float32), gathered[:, x.n_columns :].contiguous()
    tiled = batch.decoding or ctx.weights.prefers_tiled(len(rows))
    partial = experts(Activations.of(ctx.gpu, rows, tiled), chosen.unflatten(1, (-1, CHOICE_WORDS)), None)
    first = sum(counts[: ep.rank])
    return ep.all_reduce(evaluate(partial))[first : first + batch.n_rows]


def _all_rows(ep: Communicator, own: Tensor, counts: Sequence[int]) -> Tensor:
    """Unequal counts are not padded to the largest: often one rank has a long prompt, and the others none."""
    if len(set(counts)) == 1:
        return ep.all_gather(own).flatten(0, 1)
    gathered = own.new_empty(sum(counts), own.shape[1])
    parts = gathered.tensor_split(list(accumulate(counts[:-1])))
    parts[ep.rank].copy_(own)
    for rank, part in enumerate(parts):
        ep.broadcast(part, rank)
    return gathered
