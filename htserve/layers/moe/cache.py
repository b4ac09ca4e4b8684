"""The card's cache of the routed experts that live in host memory.

The card always computes, and finds each expert through *addresses*: int64 [3, experts], of the gate, up and down
matrices. So where an expert lies changes the time and never a bit. A cache *line* holds one expert's three matrices.
There are three ways to an expert:

- Decoding copies each miss into the line of the expert with the lowest decayed count of uses, inside the graph.
- A short prefill fills only free lines, and reads its other misses in place, over the link. So does a step that misses
  more experts than it can evict.
- A long prefill needs nearly all, and has whole layers staged in buffers ahead of their use.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from htserve import specs
from htserve.cuda import Gpu
from htserve.layers.batch import Batch
from htserve.layers.moe.experts import find_ffns
from htserve.layers.prefetch import Prefetcher
from htserve.layers.quantization.gguf import Weights
from htserve.planning.offload import sublayer_position
from htserve.planning.plan import LayerShare, Plan, RankPlan

SOURCE = Path(__file__).with_suffix(".cu")
COPY_WORDS = 2  # the int64s in `struct Copy`
FETCH_BLOCKS = 16
HALF_LIFE_TOKENS = 16  # of an expert's count of uses
STAGING_USES = 16  # a pass with this many choices for each expert is long


class ExpertCache:
    """`counters` is int64 [3]: experts chosen in decoding, those of them that missed, and all bytes fetched."""

    def __init__(self, plan: Plan, rank: RankPlan, pool: Tensor, weights: Weights, gpu: Gpu) -> None:
        layout = rank.offload.expert_cache
        self.counters = torch.zeros(3, dtype=torch.int64, device=gpu.device)
        most_lines = max(lines.n_lent + lines.n_own for lines in layout.blocks.values())
        self._owners = torch.empty(len(layout.blocks), most_lines, dtype=torch.int32, device=gpu.device)
        self._is_lent = torch.zeros_like(self._owners, dtype=torch.bool)
        self.layers: dict[int, CachedLayer] = {}
        own, lent = pool[: layout.own_bytes], pool[layout.own_bytes :]
        buffers = lent.view(layout.n_buffers, layout.buffer_bytes)
        stagings: dict[int, Callable[[], None]] = {}
        for share in (share for share in rank.layers if share.index in layout.blocks):
            spec = plan.models.block(share.model, share.index).ffn.operator
            assert isinstance(spec, specs.Experts)
            row, lines = len(self.layers), layout.blocks[share.index]
            self._is_lent[row, : lines.n_lent] = True
            owners = self._owners[row, : lines.n_lent + lines.n_own]
            layer = CachedLayer(gpu, weights, spec, share, owners, self.counters)
            lent, own = layer.take_lines(lent, lines.n_lent), layer.take_lines(own, lines.n_own)
            self.layers[share.index] = layer
            if share.model == "target":  # prefill gives a draft model's experts nothing to do
                buffer = buffers[len(stagings) % layout.n_buffers]
                stagings[sublayer_position(share.index, is_ffn=True)] = functools.partial(layer.stage, buffer)
        self._prefetcher = Prefetcher(stagings, layout.n_buffers, gpu.device)
        self.clear()

    def clear(self) -> None:
        """For when the pool's bytes are lost."""
        self._owners.fill_(-1)

    def begin_prefill(self, n_rows: int) -> list[Prefetcher]:
        """Takes the buffers back from the layers if the pass is long, and then returns what fills them."""
        if any(n_rows * layer.active_share < STAGING_USES for layer in self.layers.values()):
            return []
        self._owners.masked_fill_(self._is_lent, -1)
        return [self._prefetcher]

    def end_pass(self) -> None:
        for layer in self.layers.values():
            layer.is_staged = False


class CachedLayer:
    def __init__(
        self, gpu: Gpu, weights: Weights, spec: specs.Experts, share: LayerShare, owners: Tensor, counters: Tensor
    ) -> None:
        ffns = find_ffns(weights, f"blk.{share.index}.", "exps", len(share.ffn))
        assert ffns
        self.active_share, self.is_staged = spec.active_share, False
        self._owned, self._counters = (share.ffn.start, len(share.ffn)), counters
        self._stacks: list[Tensor | int] = [*(it.data for it in ffns), *(it.data.stride(0) for it in ffns)]
        self._line_bytes = sum(stack.data.stride(0) for stack in ffns)
        self._owners = owners[: len(share.ffn)]  # the expert in each line, or -1
        self._lines = counters.new_empty(0)  # their addresses
        self._scores = torch.zeros(len(share.ffn), device=gpu.device)
        self._addresses = counters.new_zeros(3, len(share.ffn))
        self._copies = counters.new_zeros(len(share.ffn) + 1, COPY_WORDS)
        self._threads = spec.n_experts + -spec.n_experts % 32
        self._assign, self._stage, self._fetch = (
            gpu.kernel(SOURCE, name, USED=spec.n_used, THREADS=self._threads, COPY_BYTES=8 * COPY_WORDS)
            for name in ("assign", "stage", "fetch")
        )

    def take_lines(self, pool: Tensor, n_lines: int) -> Tensor:
        """From the start of `pool`. Returns the rest of it."""
        starts = pool.data_ptr() + self._line_bytes * torch.arange(n_lines, device=pool.device)
        self._lines = torch.cat([self._lines, starts])
        return pool[n_lines * self._line_bytes :]

    def __call__(self, choices: Tensor, batch: Batch) -> Tensor:
        """Addresses that hold for the chosen experts."""
        if not self.is_staged:
            decay = 0.5 ** (batch.width / HALF_LIFE_TOKENS) if batch.decoding else 0.0
            self._assign(
                (1,), self._threads, *self._stacks, self._lines, self._owners, len(self._owners), self._scores,
                *self._owned, choices, batch.n_rows, decay, self._addresses, self._copies, self._counters,
            )  # fmt: skip
            self._fetch((FETCH_BLOCKS,), 256, *self._stacks, self._copies)
        return self._addresses

    def stage(self, buffer: Tensor) -> None:
        self.is_staged = True
        self._stage(
            (1,), self._threads, *self._stacks, self._lines, self._owners, len(self._owners), self._owned[1], buffer,
            self._addresses, self._copies, self._counters,
        )  # fmt: skip
        self._fetch((FETCH_BLOCKS,), 256, *self._stacks, self._copies)
