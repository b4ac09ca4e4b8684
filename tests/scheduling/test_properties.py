"""Random traffic on small pools. The simulated device checks every read, and the rig audits the accounts."""

import random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from htserve.messages import Cancel, Constraint, Sampling
from htserve.planning.plan import PrefillCost
from htserve.scheduling.image import CacheImage
from tests.scheduling.simulation import N_VOCAB, Device, Rig, answer, make_plan, scores_of, vector_of
from tests.tiers import slow_except


def random_plan(rng, **fields):
    page_tokens = rng.choice([1, 4, 16, 64])
    n_ranks = rng.choice([1, 1, 3])
    return make_plan(
        recurrent=rng.random() < 0.6,
        n_ranks=n_ranks,
        pipeline_parallel=n_ranks > 1,
        page_tokens=page_tokens,
        n_pages=rng.choice([192, 320, 640]) // page_tokens,
        max_running=rng.randint(1, 6),
        n_spare=rng.choice([0, 1, 4]),
        drafter=rng.choice(["mtp", "ngram"]),
        draft_depths=rng.choice([(0,), (3,), (7,), (0, 1, 2, 4)]),
        pass_chunks=rng.choice([1, 1, 4]),
        prefill_cost=rng.choice([PrefillCost(), PrefillCost(0.01, 2e-4)]),
        **{"chunk_tokens": rng.choice([24, 64, 256])} | fields,
    )


def submit_at_random(rig, rng):
    """New prompts, repeats, next turns and forks of earlier ones."""
    room = min(rig.plan.context_length, 300)
    prompt = []
    if rig.submits and rng.random() < 0.7:
        earlier = rng.choice(rig.submits[-5:])
        whole = earlier.prompt + rig.tokens(earlier.id)
        prompt = whole[: rng.choice([len(earlier.prompt), len(whole), rng.randint(1, len(whole))])]
    if not prompt or rng.random() < 0.7:
        prompt = prompt + rng.choices(range(rng.choice([2, N_VOCAB])), k=rng.randint(1, 100))
    prompt = prompt[: room - 1]
    rig.submit(
        prompt,
        0 if rig.plan.target.pooling else min(rng.choice([0, 1, 2, 10, 60, 60, room, room]), room - len(prompt)),
        sampling=Sampling(seed=rng.randrange(2), top_logprobs=rng.choice([None, 0])),
        end_tokens=rng.choice([[], [], [7]]),
        constraint=Constraint("a dead end") if rng.random() < 0.04 else None,
        branch_points=[rng.randint(0, len(prompt)) for _ in range(rng.randrange(4))],
        scores=rng.random() < 0.15 and not rig.plan.target.pooling,
    )


def drive(rig, rng):
    cancelled = {}
    first = len(rig.submits)
    while len(rig.submits) < first + 20:
        event = rng.random()
        if event < 0.08 or rig.scheduler.is_idle:
            for _ in range(rng.choice([1, 1, 3])):
                submit_at_random(rig, rng)
        elif event < 0.1:
            id = rng.choice(rig.submits[-6:]).id
            cancelled[id] = len(rig.tokens(id))
            rig.scheduler.cancel(Cancel(id, rng.choice([None, rng.randint(0, cancelled[id])])))
        elif event < 0.15 and rig.device.results:
            rig.collect()
        else:
            rig.turn()
        if event < 0.3:
            rig.audit()
    rig.drain()
    assert (rig.scheduler.load.used_pages, rig.scheduler.load.running) == (0, 0)

    for submit in rig.submits[first:]:
        outputs, tokens, expected = rig.outputs[submit.id], rig.tokens(submit.id), answer(submit)
        assert not any(output.finish or output.error for output in outputs[:-1])
        assert all(output.n_cached == outputs[0].n_cached < len(submit.prompt) for output in outputs)
        if submit.sampling.top_logprobs is not None:
            assert [-logprobs.chosen for output in outputs for logprobs in output.logprobs or []] == tokens
        if outputs:
            assert outputs[0].scores == (scores_of(submit.prompt) if submit.scores else None)
            assert all(output.scores is None for output in outputs[1:])
            assert outputs[0].vector == (vector_of(submit.prompt) if rig.plan.target.pooling else b"")
        if submit.id in cancelled:
            assert tokens == expected[: cancelled[submit.id]]
        elif outputs[-1].error:
            assert submit.constraint and tokens == expected[: len(tokens)]
        else:
            assert tokens == expected
            assert outputs[-1].finish == ("stop" if tokens and tokens[-1] in submit.end_tokens else "length")


def random_rig(rng):
    plan = random_plan(rng)
    return Rig(plan, Device(plan, rng.random(), acceptance=rng.choice([0, 0.6, 1])))


@pytest.mark.parametrize(
    "seeds", slow_except([range(start, start + 25) for start in range(0, 100, 25)], range(25)), ids=str
)
def test_random_traffic_gets_the_right_tokens_and_leaks_nothing(seeds):
    n_preempted = n_hits = 0
    for seed in seeds:
        rng = random.Random(seed)
        rig = random_rig(rng)
        drive(rig, rng)
        n_preempted += rig.scheduler.load.preempted
        n_hits += sum(outputs[0].n_cached > 0 for outputs in rig.outputs.values() if outputs)
    assert n_preempted > 10 and n_hits > 50, "the traffic no longer reaches the hard cases"


@pytest.mark.parametrize(("rows", "chunk_tokens"), [("last", 64), ("mean", 300)])
def test_inputs_are_pooled_and_only_a_last_row_allows_prefix_hits(rows, chunk_tokens):
    n_hits = 0
    for rng in map(random.Random, range(10)):
        rig = Rig(random_plan(rng, rows=rows, chunk_tokens=chunk_tokens))
        drive(rig, rng)
        n_hits += sum(outputs[0].n_cached > 0 for outputs in rig.outputs.values() if outputs)
    assert n_hits > 10 if rows == "last" else n_hits == 0


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_an_image_restores_into_pools_of_any_size(seed, moved):
    rng = random.Random(seed)
    old = random_rig(rng)
    drive(old, rng)
    stored = msgpack.decode(msgpack.encode(old.scheduler.export_cache()), type=CacheImage)

    n_pages = rng.choice([old.plan.n_pages, old.plan.n_pages // 2 + 1])
    n_slots = rng.choice([old.plan.n_slots, 1])
    plan = replace(
        old.plan, n_pages=n_pages, context_length=n_pages * old.plan.page_tokens, max_running=1, n_slots=n_slots
    )
    new = Rig(plan)
    image = stored.fitted(n_pages, n_slots) if moved else stored
    for source, target in zip(stored.pages, image.pages, strict=False):
        if target < n_pages:
            new.device.pages[target] = old.device.pages[source]
    for source, target in zip(stored.slots, image.slots, strict=False):
        if target < n_slots:
            new.device.slots[target] = old.device.slots[source]
    new.scheduler.import_cache(image)

    new.audit()
    if moved or n_pages == old.plan.n_pages:
        assert new.scheduler.export_cache().nodes == image.nodes
        assert len(image.nodes) == min(len(stored.nodes), n_pages)
    new.submits = old.submits
    drive(new, rng)
