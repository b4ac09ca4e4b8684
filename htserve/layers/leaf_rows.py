"""Where a tree's leaves keep their KV and their recurrent inputs, since their places in the caches are the drafts'."""

from typing import NamedTuple

import torch
from torch import Tensor

from htserve.layers.batch import SeqSpan
from htserve.planning.plan import Plan


class Home(NamedTuple):
    """One layer's leaves, and the cache that an accepted one moves into.

    A ring is one page, the slot, in which every position has a place.
    """

    leaves: Tensor  # uint8 [leaves, heads, row bytes], by their rows in the batch
    rows: Tensor  # uint8 [pages or slots, heads, the tokens held of a page, row bytes]
    in_slot: bool
    page_tokens: int
    first_held: int

    @property
    def fields(self) -> list[int]:
        """As tree.cu reads them."""
        (_, n_heads, n_held, row_bytes), (page_bytes, head_bytes, _, _) = self.rows.shape, self.rows.stride()
        sizes = page_bytes, head_bytes, n_heads, row_bytes, self.in_slot, self.page_tokens, self.first_held, n_held
        return [self.leaves.data_ptr(), self.rows.data_ptr(), *sizes]

    def move_in(self, leaf: SeqSpan, page_tables: Tensor) -> None:
        """The plain twin of what `graft` does for it."""
        page_number, place = divmod(leaf.position, self.page_tokens)
        if 0 <= place - self.first_held < self.rows.shape[2]:
            page = leaf.slot if self.in_slot else int(page_tables[leaf.req_index, page_number])
            self.rows[page, :, place - self.first_held] = self.leaves[leaf.first_row]


class LeafRows:
    def __init__(self, plan: Plan) -> None:
        self._n_leaves = plan.max_running * (plan.max_rows - plan.max_window)
        self._homes: dict[int, Home] = {}  # by address, since layers may share their KV

    @property
    def homes(self) -> list[Home]:
        return list(self._homes.values())

    def beside(self, rows: Tensor, in_slot: bool, page_tokens: int, first_held: int = 0) -> Tensor | None:
        """A `Home`'s leaves, if the plan has trees. Ask in a constructor."""
        if not self._n_leaves:
            return None
        if rows.data_ptr() not in self._homes:
            leaves = rows.new_zeros(self._n_leaves, rows.shape[1], rows.shape[3], dtype=torch.uint8)
            self._homes[rows.data_ptr()] = Home(leaves, rows, in_slot, page_tokens, first_held)
        return self._homes[rows.data_ptr()].leaves
