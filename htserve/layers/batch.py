"""The rows of one forward pass."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Run(NamedTuple):
    """One request's consecutive rows. Rows from `n_live` on are padding, which writes no KV and no state."""

    first_row: int
    n_rows: int
    n_live: int
    position: int  # of its first row
    seat: int
    slot: int

    @property
    def live_rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.n_live)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int32 [rows]
    runs: Tensor  # int32 [runs, fields of Run]
    width: int  # rows in the longest run
    decoding: bool  # rows after a run's first are drafts, and no row's result may depend on the batch
    tiled: bool  # matmuls take the fixed-order kernel, not cuBLAS
    drafts: Tensor | None = None  # int32 [runs, MAX_DRAFTS]: what follows each request's last token, or -1

    @property
    def n_rows(self) -> int:
        return self.tokens.shape[0]

    @property
    def n_runs(self) -> int:
        return self.runs.shape[0]

    def column(self, field: str) -> Tensor:
        return self.runs[:, Run._fields.index(field)]

    @functools.cached_property
    def host_runs(self) -> list[Run]:
        """For the plain twins only: on a GPU this would wait for the device."""
        return [Run(*fields) for fields in self.runs.tolist()]

    @property
    def live_runs(self) -> list[Run]:
        return [run for run in self.host_runs if run.n_live]
