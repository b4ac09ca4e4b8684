"""Ends a request's drafts where they become unlikely to be accepted. The device decides, so the host waits for nothing.

The rows after the end are padding. They choose no experts, but cost a dense matmul what any row does.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from htserve.distributed import Communicator
from htserve.planning.plan import Plan

# Over all tokens, a small MTP layer's probabilities were far below its acceptance. Among its best four they were near.
N_RIVALS = 4
LEAST_CHANCE = 0.2  # that a draft and all before it are accepted
LEAST_MISS_SHARE = 0.1  # of a plain step: with fewer misses, a row costs about what the drafts that are ended yield


def end_drafts(tp: Communicator, log_chances: Tensor, least_chance: float, drafts: Tensor) -> None:
    """log_chances: fp32 [requests, depth], that a draft is accepted if those before it are."""
    together = tp.all_gather(log_chances.cumsum(1))[0]  # ranks round differently
    drafts[:, : together.shape[1]].masked_fill_(together < math.log(least_chance), -1)


def has_costly_rows(plan: Plan) -> bool:
    """Whether a row's experts cost more than its small chance is worth: on a CPU, or if many cross the link."""
    if plan.device == "cpu" or not plan.estimate:
        return any(block.ffn.operator.active_share < 1 for block in plan.target.blocks.values())
    miss_seconds = sum(rank.offload.expert_cache.token_bytes / rank.card.link for rank in plan.ranks if rank.card)
    return miss_seconds * plan.estimate.decode >= LEAST_MISS_SHARE


def rivals(scores: Tensor) -> Tensor:
    """The best of each row of this rank's scores, which may be fewer."""
    n_missing = N_RIVALS - scores.shape[1]
    return (pad(scores, (0, n_missing), value=-torch.inf) if n_missing > 0 else scores).topk(N_RIVALS).values


def end_unsure_drafts(tp: Communicator, own_rivals: Tensor, drafts: Tensor) -> None:
    """For a drafter without a confidence head. own_rivals: fp32 [requests, depth, N_RIVALS]."""
    best = tp.all_gather(own_rivals).movedim(0, 2).flatten(2).topk(N_RIVALS).values
    end_drafts(tp, best.log_softmax(2)[..., 0], LEAST_CHANCE, drafts)
