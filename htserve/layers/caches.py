"""Typed views of a rank's KV pool and state pool. specs/caches.py fixes their layout."""

from collections.abc import Iterator

import torch
from torch import Tensor

from htserve.layers.batch import Batch
from htserve.layers.leaf_rows import LeafRows
from htserve.planning.plan import LayerShare, Plan
from htserve.specs import GatedDeltaNet
from htserve.specs import caches as sizes


class Caches:
    def __init__(self, plan: Plan, pages: Tensor, slots: Tensor) -> None:
        """pages: uint8 [n_pages, page_bytes]. slots: uint8 [n_slots, slot_bytes]."""
        self.pages, self.slots = pages, slots
        self._plan, self.leaf_rows = plan, LeafRows(plan)
        self.headers = slots[:, : sizes.slot_header_bytes(plan.target.n_embd)]
        # How many tokens a slot's matrices hold. Its rings hold the accepted drafts after those, which the next
        # pass replays.
        self.n_stored = self.headers[:, :4].view(torch.int32)[:, 0]
        self.last_hidden = self.headers[:, sizes.CACHE_ALIGNMENT :].view(torch.float32)[:, : plan.target.n_embd]

    def write_header(self, slot: int, n_stored: int, last_hidden: Tensor | None) -> None:
        self.n_stored[slot].fill_(n_stored)
        if last_hidden is not None:
            self.last_hidden[slot] = last_hidden

    def saving(self, share: LayerShare, batch: Batch) -> Iterator[Batch]:
        """Its rounds. Once one has been run, this layer's part of the states that it ends in is saved."""
        for part in batch.rounds or [batch]:
            yield part
            for save in part.saves:
                own = slice(share.cache_offset, share.cache_offset + share.cache.slot_bytes(self._plan.kv_dtype))
                self.slots[save.target, own] = self.slots[save.source, own]

    def kv_rows(self, share: LayerShare, n_kv_heads: int, n_tokens: int) -> Tensor:
        """uint8 [n_pages, n_kv_heads, n_tokens, row bytes]."""
        return self._rows(self.pages, share, n_kv_heads, n_tokens)

    def kv_rings(self, share: LayerShare) -> Tensor:
        """uint8 [n_slots, KV heads, the ring's tokens, row bytes]."""
        return self._rows(self.slots, share, len(share.cache.kv_heads), share.cache.ring_tokens)

    def _rows(self, pool: Tensor, share: LayerShare, n_kv_heads: int, n_tokens: int) -> Tensor:
        row_bytes = sizes.kv_row_bytes(share.cache.row_values, self._plan.kv_dtype)
        return torch.unflatten(_carve(pool, share.cache_offset, n_kv_heads, n_tokens * row_bytes), 2, (-1, row_bytes))

    def gdn_heads(self, gdn: GatedDeltaNet, share: LayerShare) -> tuple[Tensor, Tensor]:
        """The matrices, fp32 [n_slots, heads, key, value], and the rings, fp16 [n_slots, heads, rows, inputs]."""
        n_heads, head_bytes = gdn.count_value_heads(share.mixer), gdn.head_bytes(self._plan.max_window)
        heads = _carve(self.slots, share.cache_offset, n_heads, head_bytes)
        matrix_bytes = 4 * gdn.head_dim**2
        return (
            heads[..., :matrix_bytes].view(torch.float32).unflatten(2, (-1, gdn.head_dim)),
            heads[..., matrix_bytes:].view(torch.float16).unflatten(2, (-1, gdn.ring_row_values)),
        )


def _carve(pool: Tensor, offset: int, n_heads: int, head_bytes: int) -> Tensor:
    return torch.unflatten(pool[:, offset : offset + n_heads * head_bytes], 1, (n_heads, head_bytes))
