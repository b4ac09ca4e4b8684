"""Conversations outlast a change of the draft depth, which moves everything in a slot."""

import pytest

from htserve.checkpoint import open_checkpoint
from htserve.distributed import Communicator
from htserve.runtime.runner import Runner
from htserve.scheduling.scheduler import Scheduler
from htserve.text.masks import MaskFactory
from tests.builders.synthetic import build_quick, change_attention
from tests.comparing import max_error
from tests.driving import Driver
from tests.hibernate.rig import Rig
from tests.speculative.watching import watch_grafts
from tests.tiers import slow_except

PROMPT = [256 + 7 * index % 60 for index in range(70)]


class Booted(Driver):
    def __init__(self, path, folder, depth, **options):
        self.rig = Rig(path, folder, speculative_algorithm="mtp", speculative_num_steps=depth, **options)
        self.plan, self.ctx = self.rig.plan, self.rig.memories[0].context(Communicator.solo())
        self.runner = Runner(self.ctx, Communicator.solo(), MaskFactory(open_checkpoint(path)))
        self.scheduler, self._wants_logprobs = Scheduler(self.plan), {}
        self.scheduler.import_cache(self.rig.image)

    def park(self):
        self.rig.image = self.scheduler.export_cache()
        self.rig.order("park")


CASES = [(3, 15, None, 74), (15, 3, 16, 74), (15, 2, None, 70)]  # the last step accepted three drafts


@pytest.mark.parametrize(("before", "after", "window", "n_cached"), slow_except(CASES, CASES[0]))
def test_the_next_turn_goes_on_as_it_would_have(tmp_path, folder, monkeypatch, before, after, window, n_cached):
    change_attention(monkeypatch, window=window)
    path = build_quick(tmp_path / "model.gguf", n_vocab=320, noise=0.02)
    first = Booted(path, folder, before)
    next_turn = [*PROMPT, *first.generate(PROMPT, 5).tokens, 300]
    assert first.scheduler.load.accepted == 3
    first.park()
    replies = [each.generate(next_turn, 3, top_logprobs=0) for each in (Booted(path, folder, after), first)]
    assert replies[0].n_cached == n_cached
    assert max_error(replies[0].chosen, replies[1].chosen) < 1e-4


@pytest.mark.slow
def test_a_state_that_ends_in_a_leaf_goes_on_without_a_tree(tmp_path, folder):
    path = build_quick(tmp_path / "model.gguf", n_vocab=320, noise=1.0)
    first, plain = Booted(path, folder, 1, speculative_eagle_topk=4), Driver(path)
    grafts, few = watch_grafts(first), {"logit_bias": dict.fromkeys(range(270, 274), 60.0)}
    for index in range(40):  # a reply of three tokens has one verify step
        prompt = [260 + index, *PROMPT, 260 + index]
        answer = first.generate(prompt, 3, **few).tokens
        if grafts:
            break
    assert grafts and answer == plain.generate(prompt, 3, **few).tokens
    first.park()
    next_turn = [*prompt, *answer, 300]
    replies = [each.generate(next_turn, 3, top_logprobs=0) for each in (Booted(path, folder, 3), plain)]
    assert replies[0].n_cached == len(prompt) + 2
    assert max_error(replies[0].chosen, replies[1].chosen) < 0.01
