"""Plans that offload much of a tiny model, which no real card would make the planner do."""

import math

from msgspec.structs import replace

from htserve.checkpoint import Checkpoint
from htserve.planning.plan import Speed
from htserve.planning.spill import Spiller
from htserve.planning.splits import Split, partition
from htserve.specs import Header


def spilling(plan, share, ram_bytes=math.inf):
    """The same plan, with this share of each rank's weights taken off its card, or as much as can be."""
    groups = plan.models.groups(Header(Checkpoint.from_files(plan.files)))
    split = Split(
        tuple(rank.card for rank in plan.ranks), plan.ratio, plan.pipeline_parallel, stage_ratios=plan.stage_ratios
    )
    ranks = []
    for rank, assignment in zip(plan.ranks, partition(groups, split, plan.target.n_layers), strict=True):
        offload = Spiller(plan.models, assignment, rank.layout)(int(share * rank.layout.n_bytes), ram_bytes, False)
        ranks.append(replace(rank, offload=offload, budget=rank.budget.with_offload(offload)))
    return replace(plan, ranks=tuple(ranks), pass_chunks=4)


def bound_by_misses(plan):
    """With all that can be off the card, and an estimate by which a step does little but fetch experts."""
    plan = spilling(plan, 1.0)
    (rank,) = plan.ranks
    return replace(plan, estimate=Speed(rank.card.link / rank.offload.expert_cache.token_bytes, plan.estimate.prefill))
