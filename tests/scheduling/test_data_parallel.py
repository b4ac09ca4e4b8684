"""Ranks in lockstep, each on a simulated device."""

import itertools
import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from htserve.messages import Cancel, Decode, StepResult, Submit
from htserve.scheduling.data_parallel import DataParallelScheduler
from tests.scheduling.simulation import Device, answer, make_plan
from tests.tiers import slow_except

ACTIVITIES = "idle", "prefill", "verify"


class Ranks:
    def __init__(self, **fields):
        self.plan = make_plan(n_ranks=3, dp_attention=True, draft_depths=(0, 1, 3), chunk_tokens=32, **fields)
        self.scheduler, self.devices = DataParallelScheduler(self.plan), [Device(self.plan) for _ in range(3)]
        self.launched, self.outputs, self.mixes = [], defaultdict(list), set()

    def turn(self):
        mix = tuple(map(activity, self.scheduler.schedulers))
        if step := self.scheduler.next_step():
            self.mixes.add(mix)
            steps = [step.of(rank) for rank in range(3)]
            assert len({(type(it.work), getattr(it.work, "n_drafts", None), it.sizes) for it in steps}) == 1
            assert tuple(map(size, steps)) == step.sizes and any(step.sizes)
            self.launched.append(steps)
            for device, own in zip(self.devices, steps, strict=True):
                if size(own):
                    device.launch(own)
        elif not self.scheduler.is_idle:
            pairs = zip(self.devices, self.launched.pop(0), strict=True)
            first, *others = (device.collect() if size(own) else StepResult([], 0.01, 0) for device, own in pairs)
            for output in self.scheduler.complete(replace(first, others=others)):
                self.outputs[output.id].append(output)

    def drain(self):
        for _ in range(100_000):
            if self.scheduler.is_idle:
                return
            self.turn()
        raise AssertionError("the ranks make no progress")


def size(step):
    return (
        len(step.work.req_indices)
        if isinstance(step.work, Decode)
        else sum(it.stop - it.start for it in step.work.chunks)
    )


def activity(scheduler):
    if scheduler.admission.waiting or scheduler.admission.prefilling():
        return "prefill"
    return "verify" if scheduler.decoders() else "idle"


@pytest.mark.parametrize("seed", slow_except(range(6), 0))
def test_every_mix_of_idle_prefill_and_verify_is_served_in_one_shape(seed):
    rng, ranks, submits, cancelled = random.Random(seed), Ranks(n_pages=12, recurrent=bool(seed % 2)), [], set()
    for id in range(400):
        prefix = rng.choice(submits).prompt[: rng.randrange(64)] if submits else []
        submits.append(Submit(id, prefix + rng.choices(range(40), k=rng.randint(1, 60)), rng.randint(1, 60)))
        ranks.scheduler.submit(submits[-1])
        if rng.random() < 0.1:
            cancelled.add(victim := rng.randint(max(0, id - 3), id))
            ranks.scheduler.cancel(Cancel(victim))
        for _ in range(rng.choice([0, 0, 2, 10, 30, 100])):
            ranks.turn()
    ranks.drain()
    assert ranks.mixes >= set(itertools.product(ACTIVITIES, repeat=3)) - {("idle",) * 3}
    assert ranks.scheduler.load.preempted and not ranks.scheduler.load.used_pages
    for submit in submits:
        tokens = [token for output in ranks.outputs[submit.id] for token in output.tokens]
        assert tokens == answer(submit)[: len(tokens) if submit.id in cancelled else None]


def test_a_prompt_goes_to_a_busier_rank_if_only_that_has_room():
    ranks = Ranks(n_pages=12)
    for id, n_tokens in enumerate([190, 190, 10, 10, 100]):
        ranks.scheduler.submit(Submit(id, [id] * n_tokens, 1))
    assert [len(it.admission.waiting) for it in ranks.scheduler.schedulers] == [1, 1, 3]


def test_conversations_spread_and_stay_with_their_ranks_through_a_snapshot():
    ranks = Ranks(recurrent=False, drafter="ngram")
    for id in range(3):
        ranks.scheduler.submit(Submit(id, [id] * 100, 1))
        ranks.drain()
    image = ranks.scheduler.export_cache()
    assert [image.of(rank).n_tokens for rank in range(3)] == [100] * 3 and image.n_tokens == 300
    ranks.scheduler = DataParallelScheduler(ranks.plan)
    ranks.scheduler.import_cache(image)
    for id in 2, 0, 1:
        ranks.scheduler.submit(Submit(10 + id, [id] * 101, 1))
        ranks.drain()
        assert ranks.outputs[10 + id][0].n_cached == 100
