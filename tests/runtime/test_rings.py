"""Sliding windows in rings, with drafts, prefix hits and preemption, against the same windows over whole caches."""

import pytest

from tests.builders.synthetic import build_quick, change_attention
from tests.comparing import max_error
from tests.driving import Driver

PROMPT = [256 + 7 * index % 300 for index in range(100)]
SAMPLED = {"temperature": 0.9, "seed": 3, "frequency_penalty": 0.3, "top_logprobs": 0}


@pytest.fixture
def drivers(tmp_path, monkeypatch):
    """Makes a plain driver that keeps every token, and one with rings and these options."""
    path = build_quick(tmp_path / "model.gguf", noise=0.5, n_embd=64, ffn=64)

    def make(gpu=None, **options):
        change_attention(monkeypatch, window=16, lends_kv=True)
        whole = Driver(path, gpu, context_length=1200)
        change_attention(monkeypatch, window=16)
        return whole, Driver(path, gpu, **options)

    return make


def assert_alike(reply, expected):
    assert reply.tokens == expected.tokens
    assert max_error(reply.chosen, expected.chosen) < 0.02


@pytest.mark.parametrize("on_kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_next_turn_goes_on_from_the_ring_that_drafts_left(drivers, gpu, on_kernels):
    whole, ringed = drivers(gpu if on_kernels else None, speculative_algorithm="mtp", speculative_num_steps=7)
    prompt = PROMPT[:60]
    for n_cached in 0, 69:
        reply = ringed.generate(prompt, 10, **SAMPLED)
        assert_alike(reply, whole.generate(prompt, 10, **SAMPLED))
        assert reply.n_cached == n_cached
        prompt = [*prompt, *reply.tokens, 300, 301]
    assert 0 < ringed.scheduler.load.accepted < ringed.scheduler.load.drafted


def test_a_ring_saved_in_mid_chunk_serves_another_ending(drivers):
    whole, ringed = drivers(context_length=1200)
    ringed.generate(PROMPT * 11, 1)
    other = (PROMPT * 11)[:830] + PROMPT[:5]
    reply = ringed.generate(other, 4, **SAMPLED)
    assert reply.n_cached == 816  # three quarters, in whole chunks of a recurrence
    assert_alike(reply, whole.generate(other, 4, **SAMPLED))


def test_preempted_requests_resume_with_the_same_tokens(drivers):
    whole, ringed = drivers(context_length=192, max_total_tokens=320, speculative_algorithm="mtp")
    for _ in range(3):
        ringed.submit(PROMPT[:60], 75, **SAMPLED)
    expected = whole.generate(PROMPT[:60], 75, **SAMPLED).tokens
    assert [reply.tokens for reply in ringed.finish().values()] == [expected] * 3
    assert ringed.scheduler.load.preempted > 0
