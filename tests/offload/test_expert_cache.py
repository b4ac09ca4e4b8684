"""The cache's kernels under random choices, against the rule of eviction written out in Python."""

import random

import pytest
import torch

from htserve.layers.moe.cache import HALF_LIFE_TOKENS, CachedLayer
from htserve.layers.moe.experts import find_ffns
from htserve.planning.plan import LayerShare
from htserve.specs import Experts
from htserve.specs.caches import CacheShare
from htserve.specs.span import Span
from tests.layers.quantization.test_stacks import random_stacks

N_EXPERTS, N_USED, OWNED = 40, 4, Span(3, 38)


class Step:
    def __init__(self, n_rows, decoding):
        self.n_rows, self.width, self.decoding = n_rows, 1, decoding


class Rig:
    def __init__(self, folder, gpu, n_lines):
        stack = (N_EXPERTS, 32, 256)
        matrices = {
            "blk.0.ffn_gate_up_exps": [("Q4_K", stack), ("Q8_0", stack)],
            "blk.0.ffn_down_exps": [("Q6_K", stack)],
        }
        weights, _ = random_stacks(folder, gpu, matrices, OWNED)
        self.stacks = [stack.data.flatten(1) for stack in find_ffns(weights, "blk.0.", "exps", len(OWNED))]
        line_bytes = sum(stack.shape[1] for stack in self.stacks)
        self.pool, self.buffer = (weights.buffer.new_zeros(n * line_bytes) for n in (n_lines, len(OWNED)))
        self.counters = torch.zeros(3, dtype=torch.int64, device=gpu.device)
        self.owners = torch.full((n_lines,), -1, dtype=torch.int32, device=gpu.device)
        share = LayerShare("target", 0, Span(), OWNED, CacheShare(), 0)
        self.layer = CachedLayer(
            gpu, weights, Experts(N_EXPERTS, N_USED, "softmax", True), share, self.owners, self.counters
        )
        self.layer.take_lines(self.pool, n_lines)
        self.line_bytes, self.memories = line_bytes, {"host": weights.buffer, "line": self.pool, "staged": self.buffer}

    def look_up(self, rows, decoding=True):
        """Where each chosen expert of this rank is, once its bytes there have been checked."""
        choices = torch.tensor([[[expert, 0] for expert in (*row, 0)] for row in rows], dtype=torch.int32)
        addresses = self.layer(choices.to(self.pool.device), Step(len(rows), decoding)).tolist()
        places = {}
        for expert in {expert - OWNED.start for row in rows for expert in row if OWNED.start <= expert < OWNED.stop}:
            for stack, address in zip(self.stacks, (each[expert] for each in addresses), strict=True):
                ((places[expert], memory),) = (
                    (name, memory)
                    for name, memory in self.memories.items()
                    if 0 <= address - memory.data_ptr() < len(memory)
                )
                assert torch.equal(memory[address - memory.data_ptr() :][: stack.shape[1]], stack[expert])
        return places

    @property
    def cached(self):
        return set(self.owners.tolist()) - {-1}


def random_rows(rng):
    """Low experts are likelier. Some rows are padding."""
    rows = [
        sorted(range(N_EXPERTS), key=lambda e: (e + 5) * rng.random())[:N_USED] for _ in range(rng.choice([1, 1, 2, 6]))
    ]
    return [[-1] * N_USED if rng.random() < 0.1 else row for row in rows]


@pytest.mark.parametrize("n_lines", [0, 3, 12, 35])
def test_misses_evict_the_least_used_and_the_rest_are_read_in_place(gpu, tmp_path, n_lines):
    rig, rng = Rig(tmp_path, gpu, n_lines), random.Random(n_lines)
    scores, totals = [0.0] * len(OWNED), [0, 0, 0]
    for _ in range(40):
        rows, before = random_rows(rng), rig.cached
        uses = [sum(row.count(expert) for row in rows) for expert in range(OWNED.start, OWNED.stop)]
        scores = [score * 0.5 ** (1 / HALF_LIFE_TOKENS) + n for score, n in zip(scores, uses, strict=True)]
        places, after = rig.look_up(rows), rig.cached

        assert places == {expert: "line" if expert in after else "host" for expert in places}
        assert len(after) == min(n_lines, len(before | places.keys()))
        assert len(after & places.keys()) == min(n_lines, len(places))
        evicted, spared = before - after, (before & after) - places.keys()
        assert not evicted & places.keys()
        assert all(scores[gone] <= scores[kept] + 1e-4 for gone in evicted for kept in spared)
        n_missed = len(places.keys() - before)
        totals = [sum(pair) for pair in zip(totals, (sum(uses), n_missed, n_missed * rig.line_bytes), strict=True)]
        assert rig.counters.tolist() == totals


def test_a_prompt_evicts_nothing_and_fetches_only_what_is_missing(gpu, tmp_path):
    rig, everything = Rig(tmp_path, gpu, 8), [list(range(first, first + N_USED)) for first in range(0, 40, N_USED)]
    rig.look_up([[3, 4, 5, 6], [7, 8, 9, 39]])
    hot, lookups = set(range(8)), rig.counters.tolist()[:2]

    assert rig.look_up([[3, 4, 10, 39]], decoding=False) == {0: "line", 1: "line", 7: "line"}
    assert rig.look_up([[3, 20, 21, 39]], decoding=False) == {0: "line", 17: "host", 18: "host"}
    assert rig.counters.tolist() == [*lookups, (8 + 2) * rig.line_bytes]
    rig.layer.stage(rig.buffer)
    assert rig.look_up(everything, decoding=False) == {e: "line" if e in hot else "staged" for e in range(len(OWNED))}
    assert rig.counters.tolist() == [*lookups, (8 + 2 + 27) * rig.line_bytes]
    assert rig.cached == hot
