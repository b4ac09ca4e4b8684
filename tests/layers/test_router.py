"""The router's choices against transformers' routers, at the real models' sizes."""

import pytest
import torch
import transformers
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.moe.router import Chooser
from htserve.specs import Experts

CONFIGS = {
    "qwen 35b": Experts(256, 8, "softmax", normalize=True),
    "deepseek v2": Experts(160, 6, "softmax", normalize=False, scale=16.0, n_groups=8, n_groups_used=3),
    "deepseek v3": Experts(256, 8, "sigmoid", normalize=True, scale=2.5, n_groups=8, n_groups_used=4),
    "ragged": Experts(70, 16, "sigmoid", normalize=False, n_groups=5, n_groups_used=2),
}
RUNS = [SeqSpan(0, 30, 30, 0, 0, 0), SeqSpan(30, 7, 2, 0, 1, 1), SeqSpan(37, 3, 0, 0, 0, 0)]
N_LIVE, N_ROWS = 32, 40


@pytest.fixture(params=["kernel", "twin"])
def device(request, gpu):
    return gpu if request.param == "kernel" else None


def choose(gpu, config, logits, bias=None, gated=False):
    """The last column of `logits` is the shared expert's."""
    device = gpu.device if gpu else "cpu"
    batch = Batch(*torch.zeros(2, N_ROWS), torch.tensor(RUNS, dtype=torch.int32, device=device), 30, False, False)
    choices = torch.full((N_ROWS, config.n_used + 1, 2), 9999, dtype=torch.int32, device=device)
    chooser = Chooser(gpu, config, None if bias is None else bias.to(device))
    chooser(choices, batch, *logits.to(device).split(config.n_experts, 1)[: 1 + gated])
    return choices[..., 0].cpu(), choices[..., 1].view(torch.float32).cpu()


def reference(config, logits, bias):
    fields = {
        "hidden_size": config.n_experts,
        "num_attention_heads": 2,
        "n_routed_experts": config.n_experts,
        "num_experts_per_tok": config.n_used,
        "n_group": config.n_groups,
        "topk_group": config.n_groups_used,
        "routed_scaling_factor": config.scale,
    }
    if config.scoring == "sigmoid":
        router = DeepseekV3TopkRouter(transformers.DeepseekV3Config(**fields, norm_topk_prob=config.normalize))
        router.e_score_correction_bias.copy_(bias)
    else:
        router = DeepseekV2TopkRouter(transformers.DeepseekV2Config(**fields, topk_method="group_limited_greedy"))
    router.requires_grad_(False).weight.copy_(torch.eye(config.n_experts))
    _, weights, experts = router(logits.contiguous())
    return experts, weights / weights.sum(1, keepdim=True) if config.normalize and bias is None else weights


@pytest.mark.parametrize("name", CONFIGS)
def test_choices_are_those_of_transformers(device, name):
    config, generator = CONFIGS[name], torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(N_ROWS, config.n_experts + 1, generator=generator)
    gated = config.scoring == "softmax"
    bias = None if gated else torch.randn(config.n_experts, generator=generator) - 2  # so some sums are negative
    experts, weights = choose(device, config, logits, bias, gated)

    def dense(experts, weights):
        return torch.zeros(N_LIVE, config.n_experts).scatter_(1, experts.long(), weights)

    expected = dense(*reference(config, logits[:N_LIVE, :-1], bias))
    torch.testing.assert_close(dense(experts[:N_LIVE, :-1], weights[:N_LIVE, :-1]), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(weights[:N_LIVE, -1], logits[:N_LIVE, -1].sigmoid() if gated else torch.ones(N_LIVE))
    assert (experts[:N_LIVE, -1] == 0).all() and (experts[N_LIVE:] == -1).all() and (weights[N_LIVE:] == 0).all()


@pytest.mark.parametrize("name", CONFIGS)
def test_ties_go_to_the_first_and_no_logit_leads_outside_the_experts(device, name):
    config = CONFIGS[name]
    logits = torch.zeros(N_ROWS, config.n_experts + 1)
    logits[1], logits[2], logits[3], logits[4, ::3] = torch.nan, torch.inf, -torch.inf, -torch.nan
    experts = choose(device, config, logits)[0][:5, :-1].tolist()
    assert experts[0] == list(range(config.n_used))
    assert all(len(set(row) & set(range(config.n_experts))) == config.n_used for row in experts)
