"""The depth chooser against simulated step times, with results arriving one step late as they do under overlap."""

import random
from collections import deque

import pytest

from htserve.scheduling.depth import Acceptance, DepthChooser
from tests.scheduling.simulation import make_plan

DEPTHS = (0, 1, 2, 3, 5, 7)
COSTS = {  # of a step, by its rows and its drafts
    "gpu": lambda n_rows, depth: max(1, 0.75 + 0.022 * n_rows) + 0.04 * depth,
    "sparse": lambda n_rows, depth: 0.85 + 0.15 * n_rows**0.9 + 0.1 * depth,
    "compute-bound": lambda n_rows, depth: 0.2 + 0.8 * n_rows + 0.1 * depth,
}


class Server:
    def __init__(self, cost, n_requests=1, seed=0):
        self.chooser = DepthChooser(make_plan(drafter="mtp", max_running=8, draft_depths=DEPTHS))
        self.batch = [Acceptance() for _ in range(n_requests)]
        self.cost = lambda depth: COSTS[cost](n_requests * (depth + 1), depth)
        self.rng = random.Random(seed)
        self.launched = deque()
        self.slowdown = 0.005

    def run(self, acceptance, n_steps, growth=1.0):
        """Returns its expected speed as a share of the best fixed depth's."""
        outputs = {depth: sum(acceptance**i for i in range(depth + 1)) for depth in DEPTHS}
        depths = []
        for _ in range(n_steps):
            depths.append(self.chooser.choose(self.batch))
            self.launched.append(depths[-1])
            self.slowdown *= growth
            if len(self.launched) == 2:
                self.collect(self.launched.popleft(), acceptance)
        speed = sum(map(outputs.get, depths)) / sum(map(self.cost, depths))
        return speed / max(outputs[depth] / self.cost(depth) for depth in DEPTHS)

    def collect(self, depth, acceptance):
        seconds = self.cost(depth) * self.slowdown * self.rng.gauss(1, 0.01)
        self.chooser.record_time(len(self.batch), depth, len(self.batch) * depth, seconds)
        for request in self.batch:
            n_accepted = next((i for i in range(depth) if self.rng.random() >= acceptance), depth)
            self.chooser.record_drafts(request, depth, depth, n_accepted)


@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("n_requests", [1, 8])
@pytest.mark.parametrize("cost", COSTS)
def test_it_soon_settles_near_the_best_depth(cost, n_requests, acceptance):
    server = Server(cost, n_requests)
    server.run(acceptance, 15)
    assert server.run(acceptance, 60) > 0.93
    assert server.run(acceptance, 600) > 0.96


@pytest.mark.parametrize("n_requests", [1, 8])
@pytest.mark.parametrize("cost", COSTS)
def test_drafts_that_never_match_cost_under_three_percent_and_come_back_when_they_do(cost, n_requests):
    server = Server(cost, n_requests)
    server.run(0, 50)
    assert server.run(0, 1000) > 0.97
    server.run(0.9, 200)
    assert server.run(0.9, 200) > 0.95


def test_a_new_request_starts_from_the_servers_recent_rate():
    server = Server("gpu")
    server.run(0, 1000)
    server.batch = [Acceptance()]
    assert server.run(0, 30) > 0.98
    server.run(0.9, 300)
    server.batch = [Acceptance()]
    assert server.run(0.9, 3) > 0.9


def test_a_growing_context_does_not_make_other_depths_look_cheap():
    server = Server("gpu")
    server.run(0.8, 50)
    assert server.run(0.8, 1000, growth=1.002) > 0.97


def test_one_slow_step_is_forgotten():
    for n_steps in range(1, 8):
        server = Server("gpu")
        server.run(0.8, n_steps)
        server.run(0.8, 1, growth=20)
        server.run(0.8, 1, growth=1 / 20)
        server.run(0.8, 100)
        assert server.run(0.8, 300) > 0.95


def test_a_depth_that_the_user_fixed_is_kept():
    chooser, request = DepthChooser(make_plan(draft_depths=(3,))), Acceptance()
    for _ in range(100):
        chooser.record_drafts(request, 3, 3, 0)
    assert chooser.choose([request]) == 3


@pytest.mark.parametrize(("row_miss_seconds", "best"), [(0.0, {5, 7}), (0.002, {1, 2}), (0.05, {0})])
def test_the_misses_of_rejected_drafts_shorten_the_depth(row_miss_seconds, best):
    """A row's misses vary as they do between topics: mostly few, and now and then many."""
    chooser, request, rng = DepthChooser(make_plan(draft_depths=DEPTHS)), Acceptance(), random.Random(0)
    depths = []
    for _ in range(600):
        depths.append(depth := chooser.choose([request]))
        missed = sum(rng.expovariate(1) for _ in range(depth + 1)) * row_miss_seconds
        chooser.record_time(1, depth, depth, 0.002 * COSTS["gpu"](depth + 1, depth) + missed, missed)
        chooser.record_drafts(request, depth, depth, next((i for i in range(depth) if rng.random() >= 0.8), depth))
    assert sum(depth in best for depth in depths[100:]) > 0.7 * 500


@pytest.mark.parametrize(("topk", "ends_early", "best"), [(1, False, {1, 2}), (1, True, {5, 7}), (2, False, {0, 1})])
def test_misses_are_charged_to_live_rows_alone(topk, ends_early, best):
    """A drafter that knows where it goes wrong wastes no fetch, however deep it may go. Leaves fetch too."""
    chooser, request = DepthChooser(make_plan(draft_depths=DEPTHS, draft_topk=topk)), Acceptance()
    rng, depths = random.Random(0), []
    for _ in range(600):
        depths.append(depth := chooser.choose([request]))
        n_accepted = next((i for i in range(depth) if rng.random() >= 0.8), depth)
        n_drafted = n_accepted if ends_early else depth
        missed = (1 + topk * n_drafted) * 0.002
        chooser.record_time(1, depth, n_drafted, 0.002 * COSTS["gpu"](topk * depth + 1, depth) + missed, missed)
        chooser.record_drafts(request, depth, n_drafted, n_accepted)
    assert sum(depth in best for depth in depths[100:]) > 0.7 * 500
