"""Ends, preemptions, prefix hits and grammars with drafts on, against plain decoding with none of them."""

import json

import pytest
import torch

from htserve.checkpoint import open_checkpoint
from htserve.messages import Admit, Chunk, Constraint, MapPages, Prefill, Sampling, SaveState, Step
from htserve.scheduling import admission
from htserve.text.lark import Rules
from htserve.text.tokenizer import load_tokenizer
from tests.builders.synthetic import build_quick
from tests.driving import Driver, load_context, plan_for

PROMPT = [256 + 7 * index % 300 for index in range(100)]
SAMPLED = {"temperature": 0.9, "seed": 3, "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return build_quick(tmp_path_factory.mktemp("quick") / "model.gguf")


@pytest.fixture(scope="module")
def plain(quick):
    return Driver(quick).generate(PROMPT, 150, top_logprobs=2, **SAMPLED)


def test_a_run_is_cut_at_an_end_token_or_the_limit(quick, plain):
    """The next turn then finds the state at that very token."""
    driver = Driver(quick, speculative_algorithm="mtp", speculative_num_steps=5)
    for n in range(1, 9):
        ends = [plain.tokens[n - 1]] if n % 2 else []
        reply = driver.generate(PROMPT, 50 if ends else n, end_tokens=ends, top_logprobs=2, **SAMPLED)
        assert (reply.tokens, reply.finish) == (plain.tokens[:n], "stop" if ends else "length")
        assert reply.chosen == pytest.approx(plain.chosen[:n], abs=0.01)

        next_turn = [*PROMPT, *reply.tokens, 300, 301]
        hit, cold = (each.generate(next_turn, 3, top_logprobs=0) for each in (driver, Driver(quick)))
        assert hit.n_cached == len(PROMPT) + n - 1
        assert hit.chosen == pytest.approx(cold.chosen, abs=0.01)


@pytest.mark.slow
def test_kernels_cut_a_run_at_an_end_token_or_the_context(quick, gpu):
    driver = Driver(quick, gpu, context_length=16, speculative_algorithm="mtp")
    whole = driver.generate(PROMPT[:5], 11).tokens
    assert len(whole) == 11 and driver.scheduler.load.accepted > 3
    for n in 3, 4:
        assert driver.generate(PROMPT[:5], 11, end_tokens=[whole[n - 1]]).tokens == whole[:n]


def test_drafts_stop_at_the_end_of_a_context_of_whole_pages(quick):
    driver = Driver(quick, context_length=64, speculative_algorithm="mtp", speculative_num_steps=7)
    for n_prompt in range(54, 60):
        assert len(driver.generate(PROMPT[-n_prompt:], 64 - n_prompt).tokens) == 64 - n_prompt


def test_a_stage_without_recurrent_layers_keeps_the_last_hidden_row_of_a_hit(quick):
    ctx = load_context(quick, plan_for(quick, speculative_algorithm="mtp", rank_layer_ratio=(3, 1)), rank=1)
    ctx.caches.last_hidden[2] = 1.0
    ctx.requests.admit(Admit(0, 2, PROMPT, 100, 60, 200, Sampling(), [], None))
    assert ctx.caches.last_hidden[2].all()


def test_preempted_requests_resume_with_the_same_tokens(quick, plain):
    driver = Driver(quick, context_length=256, max_total_tokens=448, speculative_algorithm="mtp")
    for _ in range(4):
        driver.submit(PROMPT, 150, **SAMPLED)
    assert [reply.tokens for reply in driver.finish().values()] == [plain.tokens] * 4
    assert driver.scheduler.load.preempted > 0


@pytest.mark.parametrize("on_kernels", [False, True])
def test_a_grammar_holds_for_drafts_and_spares_its_neighbour(quick, gpu, on_kernels):
    tokenizer, device = load_tokenizer(open_checkpoint(quick)), gpu if on_kernels else None
    schema = {"type": "string", "minLength": 12, "maxLength": 20, "pattern": "^[a-z ]*$"}
    rules = Rules({})
    constraint = Constraint(rules.compile(rules.json(schema)))
    results = []
    for algorithm in "none", "mtp":
        driver = Driver(quick, device, speculative_algorithm=algorithm)
        driver.submit(PROMPT[:4], 30, end_tokens=tokenizer.end_tokens, constraint=constraint)
        driver.submit(PROMPT[:3], 6)
        results.append([reply for _, reply in sorted(driver.finish().items())])
    assert results[0] == results[1]
    bound, free = results[1]
    assert bound.finish == "stop" and 12 <= len(json.loads(tokenizer.decode(bound.tokens[:-1]))) <= 20
    assert '"' not in tokenizer.decode(free.tokens)


@pytest.mark.parametrize("on_kernels", [False, True])
def test_rope_positions_are_apart_from_places_in_the_cache(quick, gpu, monkeypatch, on_kernels):
    """RoPE is relative. So shifting all positions, in prefill and decoding alike, changes the keys and no logprob."""

    def run(rope_offset):
        monkeypatch.setattr(admission, "Admit", lambda *a, **kw: Admit(*a, **kw | {"rope_offset": rope_offset}))
        driver = Driver(quick, gpu if on_kernels else None)
        reply = driver.generate(PROMPT[:6], 3, top_logprobs=0)
        return reply.chosen, driver.ctx.caches.pages[0].cpu().view(torch.float16).float()

    (logprobs, page), (shifted_logprobs, shifted_page) = run(0), run(1000)
    assert shifted_logprobs == pytest.approx(logprobs, abs=0.01)
    assert (shifted_page - page).norm() > 0.1 * page.norm()


@pytest.mark.parametrize("on_kernels", [False, True])
def test_a_state_saved_in_mid_chunk_is_that_of_a_chunk_that_ends_there(quick, gpu, on_kernels):
    def prefill(*chunks):
        driver = Driver(quick, gpu if on_kernels else None, speculative_algorithm="mtp")
        setup = [Admit(i, i, PROMPT[i : i + 12], 12, 0, 20, Sampling(), [], None) for i in range(2)]
        driver.runner.launch(Step([*setup, MapPages(0, 0, [0]), MapPages(1, 0, [1])], Prefill(list(chunks))))
        caches, share = driver.ctx.caches, driver.plan.ranks[0].layers[2]
        matrices, rings = caches.gdn_heads(driver.plan.target.blocks[2].mixer.operator, share)
        return [view.float().cpu() for view in (caches.n_stored, caches.last_hidden, matrices, rings)]

    saved = prefill(Chunk(1, 0, 9, False), Chunk(0, 0, 11, False, [SaveState(5, 2), SaveState(11, 3)]))
    short, whole = prefill(Chunk(0, 0, 5, False)), prefill(Chunk(1, 0, 9, False), Chunk(0, 0, 11, False))
    for got, after_5, after_11 in zip(saved, short, whole, strict=True):
        expected = torch.stack([after_11[0], after_11[1], after_5[0], after_11[0]])
        torch.testing.assert_close(got[:4], expected, rtol=2e-3, atol=2e-3)
