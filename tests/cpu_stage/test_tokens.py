"""A rank with a CPU stage, against itself and against the card alone."""

import pytest

from htserve.scheduling.image import CacheImage
from tests.builders import families, models
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick
from tests.comparing import max_error
from tests.driving import Driver, load_context, plan_for
from tests.emulator import EmulatedGpu
from tests.models.logprobs import reply_error
from tests.offload.conftest import SHAPE
from tests.offload.test_residency import Rank
from tests.offload.test_same_tokens import converse
from tests.threads import drivers_of, generate_together

STAGED = {"device": "cuda+cpu", "cpu_offload_gb": 1.0}
DRAFTS = {"speculative_algorithm": "mtp", "speculative_num_steps": 2}
CHUNKS = {"chunk_tokens": 32}
INT8_ERROR = 0.2  # of a logprob


def error_against(on_card, reply):
    """Until a near tie parts them, which must leave a decoded token to compare."""
    pairs = enumerate(zip(reply.tokens, on_card.tokens, strict=True))
    n_alike = next((index for index, (own, other) in pairs if own != other), len(reply.tokens))
    assert n_alike > 1
    return max_error(reply.chosen[:n_alike], on_card.chosen[:n_alike])


def test_drafts_change_no_bit_and_only_prefill_crosses_the_link(dense, gpu):
    plain, drafting = (Driver(dense, gpu, **STAGED, **drafts) for drafts in ({}, DRAFTS))
    prompt = [256 + 7 * i for i in range(5)]
    expected, reply = (it.generate(prompt, 4, top_logprobs=0) for it in (plain, drafting))
    assert reply == expected and drafting.runner.traffic.last.n_bytes == 0

    on_card = Driver(dense, gpu).generate(prompt, 4, top_logprobs=0)
    assert 0 < error_against(on_card, reply) < INT8_ERROR

    plain.generate(prompt[::-1], 1)
    assert plain.runner.traffic.last.n_bytes == plain.plan.ranks[0].offload.streaming.host_bytes > 0


@pytest.mark.slow
@pytest.mark.parametrize("ffn", [32, 256])
def test_chunks_batches_and_the_prefix_cache(tmp_path, gpu, ffn):
    """With narrow FFNs the mixers go to the CPU too."""
    path = build_quick(tmp_path / "model.gguf", noise=0.5, **SHAPE | {"ffn": ffn})
    replies = converse(Driver(path, gpu, CHUNKS, **STAGED))
    assert replies == converse(Driver(path, gpu, CHUNKS, **STAGED, **DRAFTS))
    assert sorted(reply.n_cached for reply in replies) == [0, 0, 50]
    for reply, on_card in zip(replies, converse(Driver(path, gpu, CHUNKS)), strict=True):
        assert error_against(on_card, reply) < INT8_ERROR


@pytest.mark.slow
def test_a_model_keeps_to_its_reference(tmp_path, gpu):
    path, prompt = tmp_path / "model.gguf", prompt_of(70)
    reference = models.build(path=path, config={"num_hidden_layers": 4}, **models.CASES["qwen3"])
    driver = Driver(path, gpu, {"chunk_tokens": 40}, **STAGED)
    assert driver.plan.cpu_stages
    assert reply_error(reference, prompt, driver.generate(prompt, 4, top_logprobs=2)) < INT8_ERROR


@pytest.mark.slow
def test_so_does_one_that_norms_its_sublayers_results(tmp_path, gpu):
    (reference, path), prompt = families.convert("gemma3", tmp_path), prompt_of(20)
    driver = Driver(path, gpu, **STAGED)
    assert driver.plan.cpu_stages
    assert reply_error(reference, prompt, driver.generate(prompt, 4, top_logprobs=2)) < INT8_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("split", [{"rank_tp_ratio": (2, 1)}, {"rank_layer_ratio": (1, 1)}])
def test_each_rank_of_a_split_has_a_stage(tmp_path, split):
    """Ranks that are threads cannot share a real card."""
    path, gpu = build_quick(tmp_path / "model.gguf", noise=0.5, n_layers=8, **SHAPE | {"ffn": 96}), EmulatedGpu()
    plan, prompt = plan_for(path, gpu, rank_gpu_id=("0", "0"), **STAGED, **DRAFTS, **split), list(range(256, 262))
    assert len(plan.cpu_stages) == 2
    drivers = drivers_of(path, [load_context(path, plan, EmulatedGpu(), rank) for rank in range(2)])
    reply = generate_together(drivers, prompt, 4, top_logprobs=0)
    assert error_against(Driver(path, gpu).generate(prompt, 4, top_logprobs=0), reply) < INT8_ERROR


def test_its_snapshot_is_its_own_and_it_wakes_with_its_panels(dense, gpu, tmp_path):
    plan = plan_for(dense, gpu, **STAGED)
    on_card = Rank(plan_for(dense, gpu), gpu, tmp_path)
    on_card.residency.park(CacheImage())
    first = Rank(plan, gpu, tmp_path)
    weights = first.weights
    assert first.boot == "cold" and weights != on_card.weights
    for action in first.residency.sleep, first.residency.hibernate:
        action(CacheImage())
        first.residency.wake()
        assert first.weights == weights
    second = Rank(plan, gpu, tmp_path)
    assert (second.boot, second.weights) == ("restored", weights)
