"""Picks a token for every row: the argmax of the scores plus Gumbel noise, among those that the cut-offs keep.

The noise is a function of (seed, position, token). So a pick depends on neither the batch nor the window that it
stands in, and a drafter that uses the same noise tends to guess it. Ties go to the lowest token.

Scores are the logits after the repetition, frequency and presence penalties, the bias and the grammar's mask.
Temperature applies next, then top-k, then top-p of what is left, and min-p.
"""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from htserve.layers.batch import Batch, Run
from htserve.layers.seats import ONE_GENERATED
from htserve.layers.shard import Shard

SOURCE = Path(__file__).with_suffix(".cu")
BLOCKS, THREADS, BINS, ROUNDS = 64, 256, 1024, 3  # as in sampler.cu
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Sampler:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        if shard.gpu:
            self._score, self._tally, self._race, self._choose = (
                shard.gpu.kernel(SOURCE, name) for name in ("score", "tally", "race", "choose")
            )

    def __call__(self, logits: Tensor, batch: Batch, picks: Tensor, masks: Tensor | None = None) -> None:
        """Fills picks, int32 [rows], with the same tokens on every rank.

        logits: fp32 [rows, this rank's tokens], which become the scores. masks: int32 [rows, n_vocab / 32], the
        tokens that each row of a constrained request may pick.
        """
        shard, seats, gather = self._shard, self._shard.seats, self._shard.group.all_gather
        if not shard.gpu:
            return self._plain(logits, batch, picks, masks)
        grid = (BLOCKS, batch.width, batch.n_runs)
        rows = (batch.runs, seats.records, logits, logits.stride(0), shard.rank.vocab.start, logits.shape[1])
        peaks, leaders = shard.empty(2, batch.n_rows, BLOCKS, dtype=torch.int64)
        tallies = shard.empty(ROUNDS, batch.n_rows, BINS, dtype=torch.int64)
        mask_stride = 0 if masks is None else masks.stride(0)
        self._score(grid, THREADS, *rows, batch.drafts, seats.counts, seats.biases, masks, mask_stride, peaks, tallies)
        known: list[Tensor | None] = [gather(peaks), *[None] * ROUNDS]
        for index, tally in enumerate(tallies):
            self._tally(grid, THREADS, *rows, shard.group.size, *known, index, tally)
            known[1 + index] = gather(tally)
        self._race(grid, THREADS, *rows, shard.group.size, *known, leaders)
        return self._choose((batch.n_rows,), 32, gather(leaders), shard.group.size, picks, picks.stride(0))

    def _plain(self, logits: Tensor, batch: Batch, picks: Tensor, masks: Tensor | None) -> None:
        shard, vocab = self._shard, self._shard.rank.vocab
        live = [(i, run, offset) for i, run in enumerate(batch.host_runs) for offset in range(run.n_live)]
        scores = torch.zeros(batch.n_rows, shard.config.n_vocab)
        for index, run, offset in live:
            n_drafts = max(run.position + offset - shard.seats.host_records[run.seat]["length"], 0)
            drafts = [] if batch.drafts is None else batch.drafts[index, :n_drafts].tolist()
            row = run.first_row + offset
            scores[row, vocab.start : vocab.stop] = self._adjust(logits[row], run, drafts)
        shard.group.all_reduce(scores)

        picks.zero_()
        for _, run, offset in live:
            seat, row = shard.seats.host_records[run.seat], run.first_row + offset
            allowed = scores[row].nan_to_num(-np.inf, np.inf, -np.inf).double().numpy()
            if masks is not None and seat["constrained"]:
                bits = np.unpackbits(masks[row].numpy().view(np.uint8), count=len(allowed), bitorder="little")
                allowed[bits == 0] = -np.inf
            picks[row] = draw(allowed, seat, run.position + offset + 1)

    def _adjust(self, logits: Tensor, run: Run, drafts: list[int]) -> Tensor:
        seats, vocab = self._shard.seats, self._shard.rank.vocab
        seat = seats.host_records[run.seat]
        if not seat["adjusted"]:
            return logits
        counts = seats.counts[run.seat].clone()
        for draft in drafts:
            if vocab.start <= draft < vocab.stop:
                counts[draft - vocab.start] += ONE_GENERATED
        repetition, generated = float(seat["repetition_penalty"]), counts // ONE_GENERATED
        scores = logits.where(counts == 0, torch.where(logits > 0, logits / repetition, logits * repetition))
        penalties = float(seat["frequency_penalty"]) * generated + float(seat["presence_penalty"]) * (generated > 0)
        return scores - penalties + seats.biases[run.seat]


def draw(scores: NDArray[np.float64], seat: np.void, position: int) -> int:
    """The token at `position`, from a whole row of scores."""
    if seat["temperature"] == 0 or not np.isfinite(scores.max()):
        return int(scores.argmax())
    scaled = (scores - scores.max()) / seat["temperature"]
    floor = np.log(seat["min_p"]) if seat["min_p"] else -np.inf
    if seat["top_k"] or seat["top_p"] < 1:
        best = np.sort(scaled)[::-1][: seat["top_k"] or None]
        mass = np.exp(best).cumsum()
        floor = max(floor, best[-1] if seat["top_p"] >= 1 else best[mass.searchsorted(seat["top_p"] * mass[-1])])
    (kept,) = np.nonzero(scaled >= floor)
    return int(kept[(scaled[kept] + gumbel(int(seat["seed"]), position, kept)).argmax()])


def gumbel(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed], np.uint64)) + np.array([position], np.uint64) * GOLDEN)
    uniform = ((_mix(key + tokens.astype(np.uint64) * GOLDEN) >> np.uint64(32)) + 0.5) / 2**32
    return np.asarray(-np.log(-np.log1p(-np.minimum(uniform, 1 - 2.0**-24))), np.float64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
