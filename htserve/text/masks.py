"""The tokens that a grammar allows, as bitmasks for a rank's sampler."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.messages import Constraint
from htserve.text.guidance import fault_of, index_vocabulary, start_matcher
from htserve.text.vocabulary import find_end_tokens, load_vocabulary


class Matcher:
    """Follows one request's output. A grammar that fails raises `UserError` from any method."""

    def __init__(self, matcher: LLMatcher, after_token: int | None, end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self._awaited = after_token  # None once the grammar binds
        self._end_tokens = end_tokens
        _check(matcher)

    def advance(self, tokens: Sequence[int]) -> None:
        """Consumes committed output."""
        for token in tokens:
            if self._awaited is not None:
                self._awaited = None if token == self._awaited else self._awaited
            elif not (token in self._end_tokens and self._matcher.is_accepting()):
                self._matcher.consume_token(token)
        _check(self._matcher)

    def fill(
        self,
        drafts: Sequence[int],
        out: NDArray[np.int32],
        leaves: Sequence[Sequence[int]] = (),
        leaves_out: NDArray[np.int32] | None = None,
    ) -> None:
        """Writes into row i of `out` what may follow the first i drafts, and leaves the matcher as it was.

        out: [len(drafts) + 1, ceil(n_vocab / 32)], C-contiguous; token t is bit t % 32 of word t // 32.
        Rows are all ones until `after_token` has passed, and after a draft that is negative or not allowed.
        In a tree, leaves[i][j] may stand in for draft i. What may follow it replaces the ones in leaves_out[i, j].
        """
        out.fill(-1)
        n_real = next((index for index, draft in enumerate(drafts) if draft < 0), len(drafts))
        beside = [] if leaves_out is None else list(zip(leaves[:n_real], leaves_out, strict=False))
        first = 0
        if self._awaited is not None:
            first = 1 + (drafts.index(self._awaited) if self._awaited in drafts[:n_real] else n_real)
            for tokens, rows in beside[:first]:
                if self._awaited in tokens:
                    self._fill_row(rows, tokens.index(self._awaited))

        matcher, n_consumed = self._matcher, 0
        for row in range(first, n_real + 1):
            self._fill_row(out, row)
            if row < len(beside):
                self._fill_leaves(out[row], *beside[row])
            if row == n_real or not _is_set(out[row], drafts[row]):
                break
            if not (drafts[row] in self._end_tokens and matcher.is_accepting()):
                matcher.consume_token(drafts[row])
                n_consumed += 1
        if n_consumed:
            matcher.rollback(n_consumed)
        _check(matcher)

    def _fill_leaves(self, allowed: NDArray[np.int32], tokens: Sequence[int], out: NDArray[np.int32]) -> None:
        for row, token in enumerate(tokens):
            if not _is_set(allowed, token):
                continue
            if token in self._end_tokens and self._matcher.is_accepting():
                out[row] = allowed
                continue
            self._matcher.consume_token(token)
            self._fill_row(out, row)
            self._matcher.rollback(1)

    def _fill_row(self, out: NDArray[np.int32], row: int) -> None:
        fill_next_token_bitmask(self._matcher, out, row)
        _check(self._matcher)
        words = out[row].view(np.uint32)
        if self._matcher.is_accepting():
            for token in self._end_tokens:
                words[token // 32] |= 1 << token % 32


class MaskFactory:
    """Compiles grammars for one vocabulary, and keeps them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._metadata = checkpoint.metadata
        self._background = ThreadPoolExecutor(1, thread_name_prefix="masks")
        self._compiled: dict[str, Future[LLMatcher]] = {}

    def compile(self, grammar: str) -> Future[LLMatcher]:
        """In the background, without the GIL, and only once until the grammar is forgotten."""
        if grammar not in self._compiled:
            self._compiled[grammar] = self._background.submit(lambda: start_matcher(self._index, grammar))
        return self._compiled[grammar]

    def forget(self, grammar: str) -> None:
        del self._compiled[grammar]

    def matcher(self, constraint: Constraint, end_tokens: Sequence[int]) -> Matcher:
        """Waits for `compile`. Once the text is complete, only the model's end tokens and `end_tokens` are allowed."""
        matcher = self.compile(constraint.grammar).result().deep_copy()
        return Matcher(matcher, constraint.after_token, [*self._index.eos_tokens, *end_tokens])

    @cached_property
    def _index(self) -> LLTokenizer:
        """Left to the first grammar: llguidance holds the GIL for it, so nothing of a start could run meanwhile."""
        vocabulary = load_vocabulary(self._metadata)
        return index_vocabulary(vocabulary, find_end_tokens(self._metadata, vocabulary))


def _is_set(words: NDArray[np.int32], token: int) -> bool:
    return token // 32 < len(words) and bool(int(words[token // 32]) >> token % 32 & 1)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise UserError(f"the grammar failed: {fault_of(matcher)}")
