"""Where a weight lies changes no bit: offloaded plans against the same plan with everything on the card."""

import random
from unittest import mock

import pytest

from htserve.layers.quantization.gguf.calibration import PrefillPaths
from htserve.layers.quantization.gguf.int8.product import int8_launches
from htserve.messages import Fetched
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.driving import Driver, plan_for
from tests.offload.spilling import spilling

OPTIONS = {"speculative_algorithm": "mtp", "speculative_num_steps": 1, "changes": {"chunk_tokens": 32}}


def converse(driver):
    """A prompt of several chunks with a state saved between two, then two that go on from it or share nothing."""
    rng = random.Random(0)
    long, short = (rng.choices(range(256, 310), k=length) for length in (70, 3))
    first = driver.generate(long, 3, branch_points=[50], top_logprobs=0)
    driver.submit(long[:50] + short, 3, top_logprobs=0, temperature=1.0, seed=1)
    driver.submit(short, 4, top_logprobs=0)
    return [first, *driver.finish().values()]


@pytest.fixture(scope="module")
def resident(gpu):
    replies = {}
    return lambda path: replies.get(path) or replies.setdefault(path, converse(Driver(path, gpu, **OPTIONS)))


@pytest.mark.parametrize(
    ("model", "share", "n_staging", "n_streaming"),
    [
        ("sparse", 0.45, 2, 0),
        pytest.param("sparse", 1.0, 1, 3, marks=pytest.mark.slow),
        pytest.param("dense", 0.15, 0, 2, marks=pytest.mark.slow),
        ("dense", 1.0, 0, 3),
    ],
)
def test_tokens_and_logprobs_are_those_of_the_resident_model(
    request, gpu, resident, model, share, n_staging, n_streaming
):
    path = request.getfixturevalue(model)
    plan = spilling(plan_for(path, gpu, **OPTIONS), share)
    offload = plan.ranks[0].offload
    assert (offload.expert_cache.n_buffers, offload.streaming.n_buffers) == (n_staging, n_streaming)
    driver = Driver(path, gpu, plan=plan)
    replies = converse(driver)
    assert replies == resident(path)
    assert sorted(reply.n_cached for reply in replies) == [0, 0, 50]
    assert driver.runner.traffic.last != Fetched()
    if n_staging:
        n_chosen, n_missed, _ = driver.ctx.offloader.expert_cache.counters.tolist()
        assert n_chosen / 4 < n_missed < n_chosen  # it thrashes, and it is a cache


@pytest.mark.slow
def test_a_thrashing_cache_changes_no_reply_alone_or_eight_at_a_time(gpu, sparse):
    """Half of them are greedy, and half are sampled from a seed. test_long_runs.py has longer ones, for a card."""
    plan = plan_for(sparse, gpu, max_running_requests=8, **OPTIONS)
    requests = [([256 + i, 280 + i], {"temperature": i % 2, "seed": i, "top_logprobs": 0}) for i in range(8)]

    def replies(driver):
        alone = [driver.generate(prompt, 5, **sampling) for prompt, sampling in requests]
        ids = [driver.submit(prompt, 5, **sampling) for prompt, sampling in requests]
        with mock.patch.object(driver.runner, "launch", wraps=driver.runner.launch) as launch:
            together = driver.finish()
        assert max(len(getattr(call.args[0].work, "req_indices", ())) for call in launch.call_args_list) == 8
        return alone, [together[id] for id in ids]

    offloaded = Driver(sparse, gpu, plan=spilling(plan, 0.45))
    assert replies(offloaded) == replies(Driver(sparse, gpu, plan=plan))
    n_chosen, n_missed, _ = offloaded.ctx.offloader.expert_cache.counters.tolist()
    assert n_chosen / 4 < n_missed < n_chosen


@pytest.mark.slow
def test_streamed_weights_give_the_same_int8_products(gpu, dense):
    def replies(share, launch):
        plan = plan_for(dense, gpu, **OPTIONS)
        driver = Driver(dense, gpu, plan=spilling(plan, share) if share else plan)
        driver.ctx.weights.prefill = PrefillPaths(max_tiled_tokens=8)
        for linear in driver.ctx.weights.tolerating_int8():
            linear.use_int8(launch)
        return converse(driver)

    launch = int8_launches(gpu.target)[0]
    assert replies(1.0, launch) == replies(0, launch) != replies(0, None)


def test_chunks_that_share_a_pass_have_the_effect_of_a_step_each(dense):
    """On the plain twins."""
    together = OPTIONS | {"changes": {"chunk_tokens": 32, "pass_chunks": 4}}
    drivers = Driver(dense, **OPTIONS), Driver(dense, **together)
    assert converse(drivers[0]) == converse(drivers[1])
    assert drivers[0].ctx.caches.slots.equal(drivers[1].ctx.caches.slots)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("deepseek-v3", {"num_hidden_layers": 3}),  # a dense first block, and a draft model with its own embedding
        ("deepseek-v2-lite", {"num_hidden_layers": 4, "n_routed_experts": 4, "num_experts_per_tok": 4}),  # all active
        ("mixtral", {"num_hidden_layers": 4}),  # too few experts for a layer to have a line of its own
        ("qwen3", {"num_hidden_layers": 4}),  # a tied head
    ],
)
def test_other_architectures_keep_their_logprobs(tmp_path, gpu, name, config):
    path = tmp_path / "model.gguf"
    models.build(path=path, config=config, **models.CASES[name])
    drafts = {"speculative_algorithm": "auto", "speculative_num_steps": 1}
    plan = plan_for(path, gpu, {"chunk_tokens": 40}, **drafts)
    drivers = Driver(path, gpu, plan=plan), Driver(path, gpu, plan=spilling(plan, 1.0))
    assert drivers[1].plan.ranks[0].offload.streaming.sublayers
    resident, offloaded = (driver.generate(prompt_of(70), 3, top_logprobs=2) for driver in drivers)
    assert offloaded == resident
