"""Gumbel-max sampling: the argmax of the scores plus Gumbel noise, among those that the cut-offs keep.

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
from torch.nn.functional import pad

from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.cpu.sampler import CpuDraw
from htserve.layers.requests import ONE_GENERATED

SOURCE = Path(__file__).with_suffix(".cu")
BLOCKS, THREADS, BINS, ROUNDS = 64, 256, 1024, 3  # as in sampler.cu
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Sampler:
    def __init__(self, ctx: RankContext) -> None:
        self._ctx = ctx
        self._draw = CpuDraw(ctx.cpu, ctx.target.n_vocab) if ctx.cpu else _plain_draw
        if ctx.gpu:
            self._score, self._histogram, self._gumbel_argmax, self._choose = (
                ctx.gpu.kernel(SOURCE, name) for name in ("score", "histogram", "gumbel_argmax", "choose")
            )

    def __call__(self, logits: Tensor, batch: Batch, picks: Tensor, masks: Tensor | None = None) -> None:
        """Fills picks, int32 [rows], with the same tokens on every rank.

        logits: fp32 [rows, this rank's tokens], which become the scores. masks: int32 [rows, n_vocab / 32], the
        tokens that each row of a constrained request may pick.
        """
        ctx, requests, gather = self._ctx, self._ctx.requests, self._ctx.tp.all_gather
        if not ctx.gpu:
            return self._on_host(logits, batch, picks, masks)
        grid = (BLOCKS, batch.width, batch.n_seqs)
        rows = (batch.seqs, requests.records, logits, logits.stride(0), ctx.rank.vocab.start, logits.shape[1])
        peaks, leaders = ctx.empty(2, batch.n_rows, BLOCKS, dtype=torch.int64)
        histograms = ctx.empty(ROUNDS, batch.n_rows, BINS, dtype=torch.int64)
        mask_stride = 0 if masks is None else masks.stride(0)
        self._score(
            grid, THREADS, *rows, batch.drafts, requests.counts, requests.biases, masks, mask_stride, peaks, histograms
        )
        known: list[Tensor | None] = [gather(peaks), *[None] * ROUNDS]
        for index, histogram in enumerate(histograms):
            self._histogram(grid, THREADS, *rows, ctx.tp.size, *known, index, histogram)
            known[1 + index] = gather(histogram)
        self._gumbel_argmax(grid, THREADS, *rows, ctx.tp.size, *known, leaders)
        return self._choose((batch.n_rows,), 32, gather(leaders), ctx.tp.size, picks, picks.stride(0))

    def _on_host(self, logits: Tensor, batch: Batch, picks: Tensor, masks: Tensor | None) -> None:
        ctx, vocab, records = self._ctx, self._ctx.rank.vocab, self._ctx.requests.host_records
        live = [(i, seq, offset) for i, seq in enumerate(batch.host_seqs) for offset in range(seq.n_live)]
        for index, seq, offset in live:
            if records[seq.req_index]["adjusted"]:
                n_drafts = max(seq.position + offset - records[seq.req_index]["length"], 0)
                drafts = [] if batch.drafts is None else batch.drafts[index, :n_drafts].tolist()
                logits[seq.first_row + offset] = self._adjust(logits[seq.first_row + offset], seq, drafts)
        if ctx.tp.size > 1:
            logits = ctx.tp.all_reduce(pad(logits, (vocab.start, ctx.target.n_vocab - vocab.stop)).contiguous())

        picks.zero_()
        for _, seq, offset in live:
            request, row = records[seq.req_index], seq.first_row + offset
            mask = masks[row] if masks is not None and request["constrained"] else None
            self._draw(logits[row], mask, request, seq.position + offset + 1, picks[row : row + 1])

    def _adjust(self, logits: Tensor, seq: SeqSpan, drafts: list[int]) -> Tensor:
        requests, vocab = self._ctx.requests, self._ctx.rank.vocab
        request = requests.host_records[seq.req_index]
        counts = requests.counts[seq.req_index].clone()
        for draft in drafts:
            if vocab.start <= draft < vocab.stop:
                counts[draft - vocab.start] += ONE_GENERATED
        repetition, frequency = float(request["repetition_penalty"]), float(request["frequency_penalty"])
        presence, generated = float(request["presence_penalty"]), counts // ONE_GENERATED
        scores = logits.where(counts == 0, torch.where(logits > 0, logits / repetition, logits * repetition))
        penalties = frequency * generated + presence * (generated > 0)
        return scores - penalties + requests.biases[seq.req_index]


def _plain_draw(scores: Tensor, mask: Tensor | None, request: np.void, position: int, pick: Tensor) -> None:
    allowed = scores.nan_to_num(-np.inf, np.inf, -np.inf).double().numpy()
    if mask is not None:
        allowed[np.unpackbits(mask.numpy().view(np.uint8), count=len(allowed), bitorder="little") == 0] = -np.inf
    pick[0] = draw(allowed, request, position)


def draw(scores: NDArray[np.float64], request: np.void, position: int) -> int:
    """The token at `position`, from a whole row of scores."""
    if request["temperature"] == 0 or not np.isfinite(scores.max()):
        return int(scores.argmax())
    scaled = (scores - scores.max()) / request["temperature"]
    floor = np.log(request["min_p"]) if request["min_p"] else -np.inf
    if request["top_k"] or request["top_p"] < 1:
        best = np.sort(scaled)[::-1][: request["top_k"] or None]
        mass = np.exp(best).cumsum()
        floor = max(floor, best[-1] if request["top_p"] >= 1 else best[mass.searchsorted(request["top_p"] * mass[-1])])
    (kept,) = np.nonzero(scaled >= floor)
    return int(kept[(scaled[kept] + gumbel(int(request["seed"]), position, kept)).argmax()])


def gumbel(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed], np.uint64)) + np.array([position], np.uint64) * GOLDEN)
    uniform = ((_mix(key + tokens.astype(np.uint64) * GOLDEN) >> np.uint64(32)) + 0.5) / 2**32
    return np.asarray(-np.log(-np.log1p(-np.minimum(uniform, 1 - 2.0**-24))), np.float64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
