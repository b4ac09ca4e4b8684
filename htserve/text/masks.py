"""The tokens that a grammar allows, as bitmasks for a rank's sampler."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from htserve.checkpoint import Checkpoint
from htserve.messages import Constraint


class Matcher:
    """Follows one request's output. A grammar that fails raises `UserError` from any method."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Consumes committed output."""
        raise NotImplementedError

    def fill(self, drafts: Sequence[int], out: NDArray[np.int32]) -> None:
        """Writes into row i of `out` what may follow the first i drafts, and leaves the matcher as it was.

        out: [len(drafts) + 1, ceil(n_vocab / 32)], C-contiguous; token t is bit t % 32 of word t // 32.
        Rows are all ones until `after_token` has passed, and after a draft that is negative or not allowed.
        """
        raise NotImplementedError


class MaskFactory:
    """Cheap to construct: the vocabulary is prepared in the background."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def matcher(self, constraint: Constraint, end_tokens: Sequence[int]) -> Matcher:
        """Once the grammar is complete, only `end_tokens` are allowed, or the model's own if there are none."""
        raise NotImplementedError
