"""What the cache offers the traffic that chat apps and agents really send."""

import random

import pytest

from htserve.messages import Cancel, Prefill, Sampling
from tests.scheduling.simulation import N_VOCAB, Device, Rig, answer, make_plan

both_kinds = pytest.mark.parametrize("recurrent", [False, True])


def text(name, length):
    """Texts of different names start with different tokens."""
    return [N_VOCAB + name, *random.Random(name).choices(range(N_VOCAB), k=length - 1)]


def n_prefilled(rig):
    return sum(c.stop - c.start for step in rig.steps if isinstance(step.work, Prefill) for c in step.work.chunks)


def chat(rig, system, history):
    """The template's reply header is three tokens, and the next turn does not repeat it."""
    prompt = system + history
    return rig.run([*prompt, 1, 2, 3], 60, branch_points=[len(system), len(prompt)])


def test_attention_alone_hits_to_the_exact_token():
    rig = Rig(make_plan(recurrent=False))
    assert rig.run(text(0, 100)) == 0
    assert rig.run(text(0, 100)[:37] + text(1, 20)) == 37
    assert rig.run(text(0, 100)) == 99


@pytest.mark.parametrize("n_shared", [1, 16, 17, 37])
def test_a_drafter_that_reads_the_state_before_a_token_repeats_a_hits_last_token(n_shared):
    rig = Rig(make_plan(recurrent=False, drafter="mtp"))
    rig.run(text(0, 100))
    assert rig.run(text(0, 100)[:n_shared] + text(1, 20)) == n_shared - 1


@both_kinds
def test_a_next_turn_starts_at_the_end_of_the_reply(recurrent):
    rig = Rig(make_plan(recurrent=recurrent))
    rig.run(text(0, 100), 500, end_tokens=[7])
    history = text(0, 100) + rig.tokens(0)
    assert history[-1] == 7
    assert rig.run(history + text(1, 30)) == len(history) - 1


def test_a_system_prompt_outlives_a_long_conversation_and_side_requests():
    rig = Rig(make_plan(max_running=1, n_spare=4, n_pages=4096))
    system, history = text(0, 500), []
    for turn in range(1, 20):
        expected = len(system) + len(history) if history else 0
        history = history + text(turn, 90)
        assert chat(rig, system, history) == expected
        chat(rig, text(100, 10), text(100 + turn, 60))
    assert chat(rig, system, text(50, 90)) == len(system)


def test_states_that_nobody_asks_for_any_more_make_room():
    rig = Rig(make_plan(max_running=1, n_spare=3))
    for name in range(3):
        chat(rig, text(name, 2000), text(10, 90))
    for turn in range(1, 12):
        n_cached = chat(rig, text(20, 10), text(21, 1000)[: 60 * turn])
    assert n_cached == 10 + 600


def test_a_fork_seen_once_is_a_hit_afterwards():
    rig = Rig(make_plan())
    hits = [rig.run(text(0, 150) + text(question, 40)) for question in (1, 2, 3)]
    assert hits == [0, 0, 150]


@pytest.mark.parametrize("chunk_tokens", [256, 2048, 4096])
@pytest.mark.parametrize("is_chat", [False, True])
def test_most_of_a_long_prompt_serves_the_same_with_another_ending(chunk_tokens, is_chat):
    rig = Rig(make_plan(chunk_tokens=chunk_tokens, max_running=4, n_spare=4))  # whose slots are soon all in use
    ask = (lambda prompt: chat(rig, text(0, 60), prompt)) if is_chat else rig.run
    for name, n_changed in enumerate([2, 30, 100, 400, 700] * 3, start=1):
        ask(text(name, 3000))
        assert ask(text(name, 3000)[:-n_changed] + text(100, 40)) >= 2000


def test_that_state_costs_no_pass_of_its_own():
    rig = Rig(make_plan(chunk_tokens=4096))
    rig.run(text(0, 4096))
    ((chunk,),) = (step.work.chunks for step in rig.steps if isinstance(step.work, Prefill))
    assert [save.length for save in chunk.saves] == [3072, 4096]


def test_a_long_prompt_leaves_checkpoints_on_boundaries_that_it_has_anyway():
    rig = Rig(make_plan(chunk_tokens=2048, n_pages=4096, n_spare=8))
    rig.run(text(0, 15000))
    assert rig.run(text(0, 15000)) == 14336
    assert rig.run(text(0, 15000)) == 14999
    assert rig.run(text(0, 15000)[:9000] + text(1, 10)) == 8192


@both_kinds
def test_siblings_that_arrive_together_share_one_prefill(recurrent):
    rig = Rig(make_plan(recurrent=recurrent))
    ids = [rig.submit(text(0, 200), 20, sampling=Sampling(seed=seed)) for seed in range(4)]
    rig.drain()
    assert [rig.outputs[id][0].n_cached for id in ids] == [0, 199, 199, 199]
    assert [rig.tokens(id) for id in ids] == [answer(submit) for submit in rig.submits]


@both_kinds
def test_a_retry_goes_on_where_a_cancelled_prefill_stopped(recurrent):
    rig = Rig(make_plan(recurrent=recurrent))
    id = rig.submit(text(0, 3000))
    while n_prefilled(rig) < 1024:
        rig.turn()
    rig.scheduler.cancel(Cancel(id))
    assert rig.run(text(0, 3000)) == 1024


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("n_kept", [0, 5, 12, 13])
@both_kinds
def test_a_stop_string_cuts_the_cache_at_its_token(recurrent, n_kept, finished):
    plan = make_plan(recurrent=recurrent)
    rig = Rig(plan, Device(plan, acceptance=1))
    id = rig.submit(text(0, 100), 60)
    while len(rig.tokens(id)) < (60 if finished else 20):
        rig.turn()
    rig.scheduler.cancel(Cancel(id, n_kept))
    rig.drain()
    assert sum(len(node.tokens) for node in rig.scheduler.export_cache().nodes) == 100 + n_kept
    assert rig.run(text(0, 100) + answer(rig.submits[id]) + [0]) == (100 if recurrent else 100 + n_kept)


@both_kinds
def test_a_preempted_request_resumes_from_what_is_left_of_its_cache(recurrent):
    rig = Rig(make_plan(recurrent=recurrent, n_pages=20))
    ids = [rig.submit(text(name, 100), 62) for name in range(2)]
    rig.drain()
    assert [rig.tokens(id) for id in ids] == [answer(submit) for submit in rig.submits]
    assert rig.scheduler.load.preempted == 1
    assert n_prefilled(rig) < 200 + 62


def test_pages_go_least_recently_used_first():
    rig = Rig(make_plan(recurrent=False, n_pages=16))
    for name in (0, 1, 0, 2):
        rig.run(text(name, 112), 1)
    assert rig.run(text(0, 112), 1) == 111
    assert rig.run(text(1, 112), 1) < 32


def test_a_late_stop_string_spares_what_another_request_has_built_on():
    rig = Rig(make_plan(recurrent=False))
    rig.run(text(0, 100), 60)
    next_turn = text(0, 100) + rig.tokens(0) + text(1, 40)
    rig.run(next_turn)
    rig.scheduler.cancel(Cancel(0, n_kept=0))
    assert rig.run(next_turn) == len(next_turn) - 1
