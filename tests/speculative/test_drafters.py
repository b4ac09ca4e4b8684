"""Drafts are what an independent implementation proposes, and they never change the output."""

import itertools
import random

import pytest
import torch

from htserve.messages import Admit, Decode, Prefill, Sampling
from htserve.specs.draft import MAX_DRAFTS
from htserve.speculative.ngram import LONGEST, SHORTEST, Ngram
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick
from tests.driving import Driver
from tests.layers.contexts import context_pair
from tests.tiers import slow_except

DRAFTERS = [("mtp", 3), ("mtp", 15), ("ngram", 4), ("ngram", 15), ("auto", None)]
SAMPLINGS = [
    {},
    {"temperature": 0.8, "seed": 1, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.3, "seed": 2, "frequency_penalty": 0.4, "repetition_penalty": 1.1, "top_logprobs": 3},
    {"presence_penalty": 0.5},
]


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return build_quick(tmp_path_factory.mktemp("quick") / "model.gguf", n_vocab=320, noise=0.15)


def replies(driver, n_tokens, together):
    prompts = [[random.Random(index).randrange(256, 300) for index in range(length)] for length in (60, 5, 17, 1)]
    got = {}
    for prompt, sampling in zip(prompts, SAMPLINGS, strict=True):
        driver.submit(prompt, n_tokens, **sampling)
        got |= {} if together else driver.finish()
    return [reply.tokens for _, reply in sorted((got | driver.finish()).items())]


@pytest.fixture(scope="module")
def plain(quick):
    return replies(Driver(quick), 80, together=False)


@pytest.mark.parametrize(("algorithm", "depth"), slow_except(DRAFTERS, ("mtp", 3)))
def test_twins_give_the_same_tokens_with_drafts(quick, plain, algorithm, depth):
    for together in False, True:
        driver = Driver(quick, speculative_algorithm=algorithm, speculative_num_steps=depth)
        assert replies(driver, 80, together) == plain
        assert 0 < driver.scheduler.load.accepted < driver.scheduler.load.drafted


@pytest.mark.slow
def test_kernels_give_the_same_tokens_with_drafts(quick, gpu):
    n_tokens = 200 if gpu.device.type == "cuda" else 12
    plain = replies(Driver(quick, gpu), n_tokens, together=False)
    for algorithm, depth in ("mtp", 3), ("ngram", 15):
        driver = Driver(quick, gpu, speculative_algorithm=algorithm, speculative_num_steps=depth)
        assert replies(driver, n_tokens, together=True) == plain
        assert driver.scheduler.load.accepted > 0


@pytest.mark.parametrize("name", ["qwen35", "qwen35-fused", "qwen35-sidecar"])
def test_mtp_drafts_what_transformers_layers_would(tmp_path, name):
    """After chunks, after a prefix hit and after verified windows, each of which must leave it the right state."""
    model = models.build(path=tmp_path / "model.gguf", **models.CASES[name])
    driver = Driver(tmp_path / "model.gguf", changes={"chunk_tokens": 70}, speculative_algorithm="mtp")
    prompt = prompt_of(150)
    driver.generate(prompt, 1, branch_points=[149])
    requests, drafted = driver.ctx.requests, []
    window = driver.ctx.batches.window

    def spy(req_indices, drafts, start, stop):
        if stop - start > 1:
            req_index = req_indices[0]
            drafted.append(
                (
                    requests.history[req_index, : requests.host_records[req_index]["length"] + 1].tolist(),
                    drafts[0, 0].item(),
                )
            )
        return window(req_indices, drafts, start, stop)

    driver.ctx.batches.window = spy
    assert driver.generate(prompt, 8).n_cached > 100
    assert len(drafted) > 4
    for tokens, draft in drafted:
        assert draft == models.draft_logits(model, tokens)[-1].argmax()


@pytest.mark.parametrize("on_kernels", slow_except([False, True], False))
def test_a_shortlist_limits_the_drafts_and_follows_the_conversation(tmp_path, monkeypatch, gpu, on_kernels):
    """Only its moving quarter holds words, and those are too few for a new reply, though enough to say it again."""
    monkeypatch.setattr("htserve.planning.plan.SHORTLIST_TILES", 20)
    monkeypatch.setattr("htserve.scheduling.shortlist.MAX_MISS_RATE", 1.0)
    path, device = build_quick(tmp_path / "model.gguf", n_vocab=2000, noise=0.02), gpu if on_kernels else None
    plain = Driver(path, device).generate([301], 5).tokens
    assert min(plain) >= 20 * 16, "no token of the reply starts out on the list"
    driver, accepted = Driver(path, device, speculative_algorithm="mtp"), []
    for _ in range(2):
        assert driver.generate([301], 5).tokens == plain
        accepted.append(driver.scheduler.load.accepted)
    assert accepted == [0, 3]


def sketching(path, gpu, monkeypatch, **options):
    """A driver whose sketch picks 32 of 125 tiles."""
    for name, value in {"MIN_HEAD_BYTES": 0, "PICKS": 1, "LEAST_PICKS": 1}.items():
        monkeypatch.setattr(f"htserve.layers.quantization.gguf.sketch.{name}", value)
    return Driver(path, gpu, speculative_algorithm="mtp", **options)


@pytest.mark.slow
def test_a_sketch_drafts_as_the_whole_head_does(tmp_path, monkeypatch, gpu):
    path = build_quick(tmp_path / "model.gguf", n_vocab=2000, noise=0.02)
    whole, sketched = Driver(path, gpu, speculative_algorithm="mtp"), sketching(path, gpu, monkeypatch)
    assert sketched.ctx.weights.sketches and not whole.ctx.weights.sketches
    assert sketched.generate([301], 9).tokens == whole.generate([301], 9).tokens
    assert sketched.scheduler.load.accepted == whole.scheduler.load.accepted > 3


@pytest.mark.slow
@pytest.mark.parametrize("has_room", [True, False])
def test_a_sketch_gives_its_memory_back_to_prefill_logprobs_and_an_idle_rank(tmp_path, monkeypatch, gpu, has_room):
    """The long prompt's chunks come between the short one's decode steps. Logprobs may have room beside it."""
    if not has_room:
        monkeypatch.setattr("htserve.runtime.model.logprob_row_bytes", lambda plan: 1 << 30)
    path = build_quick(tmp_path / "model.gguf", n_vocab=2000, noise=0.02)
    driver = sketching(path, gpu, monkeypatch, changes={"chunk_tokens": 8})
    (sketch,), launch, held = driver.ctx.weights.sketches, driver.runner.launch, []

    def watching(step):
        launch(step)
        held.append((type(step.work), bool(sketch._pieces)))

    driver.runner.launch = watching
    for prompt in [301], range(300, 320):
        driver.submit(prompt, 6)
    driver.finish()
    assert (Decode, Prefill) in itertools.pairwise(kind for kind, _ in held)
    assert set(held) == {(Prefill, False), (Decode, has_room)} and not sketch._pieces


def test_a_long_copy_overrules_mtp(quick):
    """The MTP layer alone misses some of the loop."""
    loop = Driver(quick).generate([300], 120).tokens
    assert loop[-1] in loop[60:-1], "this model soon loops"
    driver = Driver(quick, speculative_algorithm="mtp")
    driver.generate([300, *loop], 41)
    assert driver.scheduler.load.accepted == driver.scheduler.load.drafted == 30


def copied(tokens, depth):
    for length in range(min(LONGEST, len(tokens)), SHORTEST - 1, -1):
        for stop in range(len(tokens) - 1, length - 1, -1):
            if tokens[stop - length : stop] == tokens[-length:]:
                return (tokens[stop:] * depth)[:depth]
    return [-1] * depth


def test_ngram_copies_the_longest_and_latest_match(tmp_path, gpu):
    rng = random.Random(0)
    for ctx in context_pair(tmp_path, gpu, {}, context_length=2048):
        for length in 1, 3, 4, 9, 40, 300, 1500:
            histories = [[rng.randrange(n_kinds) for _ in range(length)] for n_kinds in (1, 2, 5, 100)]
            for req_index, tokens in enumerate(histories):
                ctx.requests.admit(Admit(req_index, req_index, tokens, length, 0, 2048, Sampling(), [], None))
            drafts = ctx.empty(4, MAX_DRAFTS, dtype=torch.int32)
            Ngram(ctx).propose(ctx.requests.upload([0, 1, 2, 3]), drafts, 5, None)
            assert drafts[:, :5].tolist() == [copied(tokens, 5) for tokens in histories]
