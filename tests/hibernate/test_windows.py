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
from tests.tiers import slow_except

PROMPT = [256 + 7 * index % 60 for index in range(70)]


class Booted(Driver):
    def __init__(self, path, folder, depth):
        self.rig = Rig(path, folder, speculative_algorithm="mtp", speculative_num_steps=depth)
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
    assert max_error(*([step.chosen for step in reply.logprobs] for reply in replies)) < 1e-4
