"""Tree verification: a window whose chain of drafts has leaves beside it, each another guess at one draft.

A leaf has its draft's position, and attends to the drafts before that and to itself, in their order. So its bits are
those that it would have in the chain. If the model picks a leaf, that is grafted into the chain in its draft's place,
and the step ends as any other does.

The batch's first rows are all the leaves, by sequence and then by level. Its spans are the chains', which follow.
A request's row of `drafts` is its chain, and then its leaves by level.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.specs.draft import MAX_DRAFTS

SOURCE = Path(__file__).with_suffix(".cu")
HOME_WORDS, THREADS = 10, 256


class Trees:
    """Make it after the layers, whose `LeafRows` it moves."""

    def __init__(self, ctx: RankContext) -> None:
        self._ctx, self._n_siblings, self._homes = ctx, ctx.plan.draft_topk - 1, ctx.caches.leaf_rows.homes
        if ctx.gpu:
            macros = {"LEAVES": self._n_siblings, "HOME_BYTES": 8 * HOME_WORDS}
            self._branch, self._graft = (ctx.gpu.kernel(SOURCE, name, **macros) for name in ("branch", "graft"))
            self._table = ctx.requests.upload([home.fields for home in self._homes], np.int64)

    def branch(self, chain: Batch) -> Batch:
        """Adds the leaves to a verify window. Those beside a draft that is padding are padding too."""
        n_leaves = chain.n_seqs * (chain.width - 1) * self._n_siblings
        tokens, positions = (torch.nn.functional.pad(it, (n_leaves, 0)) for it in (chain.tokens, chain.rope_positions))
        seqs, nodes = (self._integers(n, len(SeqSpan._fields)) for n in (chain.n_seqs, len(tokens)))
        paths = self._integers(len(tokens), MAX_DRAFTS)
        tree = replace(chain, tokens=tokens, rope_positions=positions, seqs=seqs, nodes=nodes, paths=paths)
        if self._ctx.gpu:
            self._branch((chain.n_seqs,), 32, chain.seqs, chain.drafts, seqs, tokens, positions, nodes, paths)
        else:
            self._plain_branch(chain, tree, nodes, paths)
        return tree

    def graft(self, tree: Batch, picks: Tensor) -> tuple[Batch, Tensor]:
        """The chains to verify, and for each of their rows the tree's that it stands for.

        A leaf that the model picked takes its draft's place, in the caches too. No pick equals the tokens after it.
        """
        tokens, sources = self._integers(2, tree.n_rows - tree.n_leaves)
        positions, seqs = tree.rope_positions[tree.n_leaves :], self._integers(*tree.seqs.shape)
        chain = Batch(tokens, positions, seqs, tree.width, decoding=True, tiled=True)
        if self._ctx.gpu:
            tables = self._ctx.requests.page_tables
            self._graft(
                (len(self._homes) + 1, tree.n_seqs), THREADS, tree.seqs, tree.tokens, picks, self._table, tables,
                tables.stride(0), seqs, tokens, sources,
            )  # fmt: skip
        else:
            self._plain_graft(tree, picks.tolist(), chain, sources)
        return chain, sources

    def _integers(self, *shape: int) -> Tensor:
        return self._ctx.empty(*shape, dtype=torch.int32)

    def _plain_branch(self, chain: Batch, tree: Batch, nodes: Tensor, paths: Tensor) -> None:
        assert chain.drafts is not None
        for index, (seq, drafts) in enumerate(zip(chain.host_seqs, chain.drafts, strict=True)):
            first_row, guesses = tree.n_leaves + seq.first_row, iter(drafts[chain.width - 1 :].tolist())
            tree.seqs[index] = torch.tensor(seq._replace(first_row=first_row))
            for level in range(chain.width):
                node = seq._replace(n_rows=1, n_live=int(level < seq.n_live), position=seq.position + level)
                for row in first_row + level, *tree.leaves_beside(index, level):
                    nodes[row], paths[row] = torch.tensor(node._replace(first_row=row)), drafts
                for row in tree.leaves_beside(index, level):
                    paths[row, level - 1] = tree.tokens[row] = next(guesses) if node.n_live else 0
                    tree.rope_positions[row] = tree.rope_positions[first_row + level]

    def _plain_graft(self, tree: Batch, picks: list[int], chain: Batch, sources: Tensor) -> None:
        tokens = tree.tokens.tolist()
        sources.copy_(torch.arange(tree.n_leaves, tree.n_rows))
        chain.tokens.copy_(tree.tokens[tree.n_leaves :])
        for index, seq in enumerate(tree.host_seqs):
            first_row, own_picks = seq.first_row - tree.n_leaves, picks[seq.live_rows]
            chain.seqs[index] = torch.tensor(seq._replace(first_row=first_row))
            level = next((it for it in range(1, seq.n_live) if tokens[seq.first_row + it] != own_picks[it - 1]), 0)
            if picked := [row for row in tree.leaves_beside(index, level) if tokens[row] == own_picks[level - 1]]:
                sources[first_row + level], chain.tokens[first_row + level] = picked[0], tokens[picked[0]]
                chain.tokens[first_row + level + 1 : first_row + tree.width] = -1
                for home in self._homes:
                    home.move_in(tree.by_row.host_seqs[picked[0]], self._ctx.requests.page_tables)
