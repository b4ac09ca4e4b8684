"""What a kernel that includes routing.cuh is compiled and called with."""

from typing import NamedTuple

from torch import Tensor

from htserve import specs


def routing_macros(spec: specs.Experts) -> dict[str, int | str]:
    return {
        "EXPERTS": spec.n_experts, "USED": spec.n_used, "GROUPS": spec.n_groups, "GROUPS_USED": spec.n_groups_used,
        "SIGMOID": spec.scoring == "sigmoid", "NORMALIZE": spec.normalize, "SCORE_BIAS": spec.score_bias,
        "ADJUSTED": spec.biases or spec.logit_scale != 1,
    }  # fmt: skip


class Routing(NamedTuple):
    """All that choices are made from: ROUTING_PARAMETERS. The defaults stand for none."""

    seqs: Tensor | None = None
    n_seqs: int = 0
    logits: Tensor | None = None
    shared_logits: Tensor | None = None
    stride: int = 0
    bias: Tensor | None = None
    scale: float = 1.0
    logit_scale: float = 1.0
    logit_bias: Tensor | None = None
    factors: Tensor | None = None
