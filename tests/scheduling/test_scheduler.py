"""Which steps are launched, and in what order."""

from itertools import groupby

import pytest

from htserve.messages import Admit, Decode, Prefill, StepResult, Submit
from htserve.planning.plan import PrefillCost
from htserve.scheduling.scheduler import Scheduler
from tests.scheduling.simulation import Device, Rig, make_plan
from tests.scheduling.test_prefix_reuse import text


def chunk_ends(rig, prompt):
    """Where the prompt's chunks ended."""
    prompts, stops = {}, []
    for step in rig.steps:
        prompts |= {order.req_index: order.tokens for order in step.setup if isinstance(order, Admit)}
        if isinstance(step.work, Prefill):
            stops += [chunk.stop for chunk in step.work.chunks if prompts[chunk.req_index] == prompt]
    return stops


def runs(rig, kind):
    return [len(list(run)) for key, run in groupby(type(step.work) for step in rig.steps) if key is kind]


@pytest.mark.parametrize(
    ("length", "points", "expected"),
    [
        (128, [], [128]),
        (4096, [], [2048, 4096]),
        (3000, [500, 2995], [500, 2548, 2995, 3000]),
        (3000, [], [2048, 3000]),
        (60, [20, 40], [60]),
        (600, [500, 520], [500, 600]),
        (600, [600], [600]),
    ],
)
def test_a_prompt_is_cut_only_where_that_pays(length, points, expected):
    rig = Rig(make_plan(chunk_tokens=2048))
    rig.run(text(0, length), branch_points=points)
    assert chunk_ends(rig, text(0, length)) == expected


def test_neighbours_do_not_move_a_prompts_boundaries():
    rig = Rig(make_plan())
    for name, length in enumerate([30, 100, 700, 333]):
        rig.submit(text(name, length), 50)
    rig.drain()
    assert chunk_ends(rig, text(2, 700)) == [256, 512, 700]
    assert chunk_ends(rig, text(3, 333)) == [256, 333]


def test_short_prompts_share_a_pass():
    rig = Rig(make_plan())
    for name in range(4):
        rig.submit(text(name, 60))
    rig.drain()
    assert runs(rig, Prefill) == [1]


def test_a_long_prompt_starves_neither_decoding_nor_a_short_prompt():
    rig = Rig(make_plan())
    rig.submit(text(0, 10), 400)
    rig.turn()
    long, short = rig.submit(text(1, 5120)), rig.submit(text(2, 256))
    while not rig.outputs[short]:
        rig.turn()
    assert len(chunk_ends(rig, text(1, 5120))) <= 2
    while not rig.outputs[long]:
        rig.turn()
    assert set(runs(rig, Prefill)) == {1} and max(runs(rig, Decode)) == 2


def test_the_next_step_is_launched_before_a_result_is_needed():
    rig = Rig(make_plan())
    rig.submit(text(0, 10), 100)
    assert isinstance(rig.scheduler.next_step().work, Prefill)
    assert isinstance(rig.scheduler.next_step().work, Decode)
    assert rig.scheduler.next_step() is None


def test_layer_stages_are_kept_full_of_chunks():
    rig = Rig(make_plan(n_ranks=3, pipeline_parallel=True))
    rig.submit(text(0, 256 * 9))
    for _ in range(4):
        rig.turn()
    assert len(rig.device.results) == 4

    rig = Rig(rig.plan)
    rig.submit(text(0, 10), 400)
    while len(rig.steps) < 3:
        rig.turn()
    rig.submit(text(1, 256 * 9))
    rig.drain()
    assert runs(rig, Prefill) == [1, 3, 3, 3]


@pytest.mark.parametrize("max_tokens", [1, 2, 9])
def test_no_step_is_launched_that_must_come_back_empty(max_tokens):
    plan = make_plan()
    rig = Rig(plan, Device(plan, acceptance=0))
    rig.run(text(0, 10), max_tokens)
    assert len(rig.steps) == max_tokens


def test_the_load_counts_drafts_and_only_the_gaps_between_decode_steps():
    plan = make_plan()
    rig = Rig(plan, Device(plan, acceptance=0))
    rig.run(text(0, 10), 6)
    rig.run(text(1, 10), 6)
    load = rig.scheduler.load
    assert (load.drafted, load.accepted, load.cached_pages, load.used_pages) == (30, 0, 2, 0)
    assert (load.busy_seconds, load.stalled_seconds) == pytest.approx((10 * 0.01, 8 * 0.001))


def test_chunks_shrink_with_depth_so_that_no_step_takes_long():
    """A prompt's last chunk of 4,096 would take this card half a minute."""
    cost, steps = PrefillCost(token_seconds=3e-4, pair_seconds=1e-7), []
    scheduler = Scheduler(make_plan(recurrent=False, n_pages=8192, chunk_tokens=4096, pass_chunks=8, prefill_cost=cost))
    scheduler.submit(Submit(0, [1] * 70_000, 1))
    while not (steps and steps[-1][-1].samples):
        work = scheduler.next_step().work
        steps.append([*work.earlier, *work.chunks])
        scheduler.complete(StepResult([], 0.0, 0.0))
    assert max(cost.seconds(chunks[0].start, chunks[-1].stop) for chunks in steps) <= 5
    assert [chunk.stop for chunk in steps[0]] == [4096]
    assert steps[-2][0].stop - steps[-2][0].start == 512


def test_an_offloaded_model_takes_several_chunks_in_a_step():
    scheduler = Scheduler(make_plan(chunk_tokens=256, pass_chunks=3))
    scheduler.submit(Submit(0, [1] * 900, 1, branch_points=[300]))
    first = scheduler.next_step().work
    assert [(it.stop, bool(it.saves)) for it in first.earlier] == [(256, False), (300, True)]
    assert [chunk.stop for chunk in first.chunks] == [556]
