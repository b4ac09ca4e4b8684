"""Restores states that were parked under another draft depth.

The depth sizes the ring in which Gated DeltaNet keeps its recent inputs, and with that every slot. So a parked slot is
read piece by piece into its new places, and its rings are then turned to their new length.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from htserve.cuda.segments import Segments
from htserve.hibernate.blobs import OpenBlob
from htserve.hibernate.manifest import cache_layout
from htserve.planning.plan import LayerShare, Plan, RankPlan
from htserve.scheduling.image import CacheImage
from htserve.specs import GatedDeltaNet
from htserve.specs.caches import slot_header_bytes
from htserve.specs.draft import MAX_DRAFTS


def parked_plan(plan: Plan, layout: str) -> Plan | None:
    """`plan` with the depth that gives its caches this layout, if any does."""
    if cache_layout(plan) == layout:
        return plan
    others = (_with_depth(plan, depth) for depth in range(MAX_DRAFTS + 1))
    return next((other for other in others if cache_layout(other) == layout), None)


def _with_depth(plan: Plan, depth: int) -> Plan:
    ranks = []
    for rank in plan.ranks:
        layers, n_bytes = [], slot_header_bytes(plan.target.n_embd)
        for share in rank.layers:
            cache = plan.models.block(share.model, share.index).mixer.operator.cache(share.mixer, depth + 1)
            layers.append(share if cache.is_paged else replace(share, cache=cache, cache_offset=n_bytes))
            n_bytes += cache.slot_bytes(plan.kv_dtype)
        ranks.append(replace(rank, layers=tuple(layers), slot_bytes=n_bytes))
    return replace(plan, ranks=tuple(ranks), draft_depths=(depth,))


class _Rings(NamedTuple):
    """One layer's, in one slot: uint8 [heads, rows, row bytes]."""

    parked: Tensor
    new: Tensor
    n_tail: int  # rows before the stored state that the conv reads


class Rewindowing(NamedTuple):
    plan: Plan
    rank: RankPlan
    parked: RankPlan

    def read(self, blob: OpenBlob, slots: Tensor, image: CacheImage) -> CacheImage:
        """Leaves out a state whose last step accepted more drafts than the new rings hold. Earlier ones serve then."""
        rings: list[list[_Rings]] = [[] for _ in slots]
        blob.read(Segments((it for pair in zip(slots, rings, strict=True) for it in self._places(*pair)), slots.device))
        kept = []
        for state, slot, own in zip(image.states, slots, rings, strict=True):
            length = image.length_of(state, self.plan.page_tokens)
            n_to_replay = length - int(slot[:4].view(torch.int32))
            if all(it.n_tail + n_to_replay <= it.new.shape[1] for it in own):
                kept.append(state)
            for parked, new, _ in own:
                recent = torch.arange(length - min(parked.shape[1], new.shape[1]), length)
                new[:, recent % new.shape[1]] = parked[:, recent % parked.shape[1]].to(new.device)
        return replace(image, states=kept)

    def _places(self, slot: Tensor, rings: list[_Rings]) -> Iterator[Tensor]:
        """For a parked slot's bytes, in their order. Rings go to host memory, and are added to `rings`."""
        yield slot[: slot_header_bytes(self.plan.target.n_embd)]
        for share, parked in zip(self.rank.layers, self.parked.layers, strict=True):
            own = slot[share.cache_offset :][: share.cache.slot_bytes(self.plan.kv_dtype)]
            mixer = self.plan.models.block(share.model, share.index).mixer.operator
            if isinstance(mixer, GatedDeltaNet) and share.mixer:
                yield from _head_places(mixer, own, parked, rings)
            else:
                yield own


def _head_places(gdn: GatedDeltaNet, state: Tensor, parked: LayerShare, rings: list[_Rings]) -> Iterator[Tensor]:
    n_heads, matrix_bytes, row_bytes = gdn.count_value_heads(parked.mixer), 4 * gdn.head_dim**2, 2 * gdn.ring_row_values
    heads = state.view(n_heads, -1)
    waiting = torch.empty(n_heads, parked.cache.state_bytes // n_heads - matrix_bytes, dtype=torch.uint8)
    by_row = (each.view(n_heads, -1, row_bytes) for each in (waiting, heads[:, matrix_bytes:]))
    rings.append(_Rings(next(by_row), next(by_row), gdn.n_taps - 1))
    for head, ring in zip(heads, waiting, strict=True):
        yield from (head[:matrix_bytes], ring)
