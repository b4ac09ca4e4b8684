"""The sampler's twin against transformers' processors, and its kernels against the twin."""

import random

import numpy as np
import pytest
import torch
from transformers import generation

from htserve.layers.sampler import Sampler, draw
from htserve.messages import Admit, Constraint, Sampling
from htserve.specs.draft import MAX_DRAFTS
from tests.layers.contexts import context_pair
from tests.tiers import slow_except

N_VOCAB = 1000


@pytest.fixture
def contexts(tmp_path, gpu):
    return context_pair(tmp_path, gpu, {"n_vocab": N_VOCAB})


def admit(ctx, index, sampling, tokens=(1, 2, 3), n_prompt=2, constraint=None):
    ctx.requests.admit(Admit(index, index, list(tokens), n_prompt, 0, 500, sampling, [], constraint))


def sample(ctx, logits, drafts, masks=None):
    """Request i verifies drafts[i]."""
    requests, width = ctx.requests, len(drafts[0]) + 1
    padded = requests.upload([(row + [-1] * MAX_DRAFTS)[:MAX_DRAFTS] for row in drafts])
    batch = ctx.batches.window(requests.upload(range(len(drafts))), padded, 0, width)
    picks = ctx.empty(batch.n_rows, dtype=torch.int32)
    Sampler(ctx)(
        logits.to(requests.device, copy=True), batch, picks, None if masks is None else masks.to(requests.device)
    )
    return picks.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=0.8),
        Sampling(temperature=1.3, top_k=7),
        Sampling(temperature=0.7, top_p=0.8),
        Sampling(temperature=1.5, top_k=12, top_p=0.7),
        Sampling(temperature=1.0, min_p=0.1),
    ],
)
def test_draws_follow_the_distribution(contexts, sampling):
    logits = 1.5 * torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    warpers = [
        generation.TemperatureLogitsWarper(sampling.temperature),
        generation.TopKLogitsWarper(sampling.top_k or 30),
    ]
    warpers += [generation.TopPLogitsWarper(sampling.top_p), generation.MinPLogitsWarper(sampling.min_p)]
    odds = generation.LogitsProcessorList(warpers)(None, logits.clone()).softmax(-1)[0].numpy()
    admit(contexts[0], 0, sampling)
    record, draws = contexts[0].requests.host_records[0], []
    for seed in range(60):
        record["seed"] = seed
        draws += [draw(logits[0].double().numpy(), record, position) for position in range(100)]
    counts, expected, kept = np.bincount(draws, minlength=30), len(draws) * odds, odds > 0
    assert not counts[~kept].any()
    chi_squared, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


def test_penalties_count_the_output_and_the_earlier_drafts(contexts):
    """Token 5 is in the prompt, 6 in the output and 7 is drafted twice. Each loses as soon as it is penalized."""
    logits = torch.zeros(3, N_VOCAB)
    logits[:, 5:9] = torch.tensor([4.0, 3.9, 3.8, 3.0])
    cases = [
        (Sampling(0, presence_penalty=1, logit_bias={5: -9}), [7, 8, 8]),
        (Sampling(0, frequency_penalty=0.5, logit_bias={5: -9, 6: -9}), [7, 7, 8]),
        (Sampling(0, repetition_penalty=1.5), [7, 8, 8]),
        (Sampling(0, presence_penalty=2), [5, 5, 5]),
    ]
    for ctx in contexts:
        for sampling, expected in cases:
            admit(ctx, 0, sampling, tokens=[5, 1, 6])
            assert sample(ctx, logits, [[7, 7]]) == expected


def test_ties_go_to_the_lowest_token_and_nan_never_wins(contexts):
    logits = torch.full((1, N_VOCAB), -1.0)
    logits[0, [3, 700, 900]] = torch.tensor([torch.nan, 0.0, 0.0])
    for ctx in contexts:
        admit(ctx, 0, Sampling(0))
        assert sample(ctx, logits, [[]]) == [700]
        admit(ctx, 0, Sampling(1, top_k=5, top_p=0.5))
        assert 0 <= sample(ctx, torch.full_like(logits, torch.nan), [[]])[0] < N_VOCAB


@pytest.mark.parametrize("seed", slow_except(range(6), 0, 1))
def test_kernels_match_the_twin(contexts, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for index in range(4):
        sampling = Sampling(
            temperature=rng.choice([0, 1e-30, 0.3, 1, 2]),
            top_k=rng.choice([0, 0, 1, 3, 200, 10**10]),
            top_p=rng.choice([1, 1, 0, 0.3, 0.95]),
            min_p=rng.choice([0, 0, 0.2, 1]),
            seed=rng.getrandbits(64),
            frequency_penalty=rng.choice([0, 1.5]),
            repetition_penalty=rng.choice([1, 1.3]),
            logit_bias=rng.choice([{}, {N_VOCAB - 1: 4.0}]),
        )
        tokens = [rng.randrange(N_VOCAB) for _ in range(400)]
        for ctx in contexts:
            admit(ctx, index, sampling, tokens, 100, Constraint("") if index == 3 else None)
    logits = rng.choice([0.01, 1, 4]) * torch.randn(12, N_VOCAB, generator=generator)
    masks = torch.randint(-(2**31), 2**31, (12, 32), dtype=torch.int32, generator=generator)
    drafts = [logits[3 * index + 2].topk(2).indices.tolist() for index in range(4)]
    assert sample(contexts[1], logits, drafts, masks) == sample(contexts[0], logits, drafts, masks)
