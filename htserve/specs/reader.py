"""Sorts a file's tensors into groups, under the names that the layers look up, and checks every shape.

A fused tensor yields the same sources as separate ones, with other rows, so nothing later sees the file's layout.
"""

import math
from collections.abc import Mapping, Sequence

from htserve.checkpoint import TensorInfo
from htserve.checkpoint.blocks import HELD
from htserve.specs.header import Header
from htserve.specs.operator import Operator
from htserve.specs.span import Span
from htserve.specs.tensors import Cut, Kind, ModelName, Source, TensorGroup, UnitSlice

VOCAB_STEP = 32  # the tokens in one word of a grammar's mask

Matrices = Mapping[str, Sequence[Source]]  # each is the parts that share one input


class TensorReader:
    """Reads the tensors of one block, or those outside the blocks. Names are given without the block's prefix."""

    def __init__(self, gguf: Header, model: ModelName, block: int | None = None) -> None:
        self.gguf, self.n_embd = gguf, gguf.n_embd
        self._model, self._block = model, block
        self._prefix = "" if block is None else f"blk.{block}."

    # Groups

    def sharded(
        self, operator: Operator, n_units: int, step: int, matrices: Matrices, vectors: Mapping[str, Source] = {}
    ) -> TensorGroup:
        return self._group("sharded", matrices, vectors, n_units, step, operator)

    def replicated(self, matrices: Matrices, vectors: Mapping[str, Source] = {}) -> TensorGroup:
        return self._group("replicated", matrices, vectors)

    def table(self, matrices: Matrices, vectors: Mapping[str, Source] = {}) -> TensorGroup:
        return self._group("table", matrices, vectors)

    def norms(self, sizes: Mapping[str, int]) -> TensorGroup:
        return self.replicated({}, {f"{name}.weight": self.vector(f"{name}.weight", n) for name, n in sizes.items()})

    def vocabulary(
        self, kind: Kind, name: str, n_vocab: int, tensor: str | None = None, n_columns: int | None = None
    ) -> TensorGroup:
        """A drafter's file may be padded to a few tokens more or fewer than `n_vocab`, which is the target's."""
        n_own = self.gguf.n_vocab
        rows = self.cut(f"{tensor or name}.weight", [UnitSlice(1, most_units=n_own)], n_own, n_columns or self.n_embd)
        return self._group(kind, {name: [rows]}, {}, n_vocab, VOCAB_STEP)

    def _group(
        self,
        kind: Kind,
        matrices: Matrices,
        vectors: Mapping[str, Source],
        n_units: int = 1,
        step: int = 1,
        operator: Operator | None = None,
    ) -> TensorGroup:
        named_matrices = {self._prefix + name: tuple(sources) for name, sources in matrices.items()}
        named_vectors = {self._prefix + name: source for name, source in vectors.items()}
        return TensorGroup(kind, self._model, self._block, named_matrices, named_vectors, n_units, step, operator)

    # Sources

    def fusable(
        self, fused: str, cuts: Mapping[str, Sequence[UnitSlice]], n_units: int, suffix: str, *n_columns: int
    ) -> dict[str, Source]:
        """Tensors that the file holds apart, or one after another in the rows of `fused`."""
        if not self.has(fused + suffix):
            return {name + suffix: self.cut(name + suffix, runs, n_units, *n_columns) for name, runs in cuts.items()}
        tensor = self.tensor(fused + suffix, sum(_extent(runs, n_units) for runs in cuts.values()), *n_columns)
        sources, first_row = {}, 0
        for name, runs in cuts.items():
            rows = tuple(UnitSlice(run.width, first_row + run.start) for run in runs)
            sources[name + suffix] = Source(tensor, rows, _all(*n_columns))
            first_row += _extent(runs, n_units)
        return sources

    def interleaved(self, name: str, widths: Sequence[int], n_units: int) -> list[Source]:
        """Matrices that take turns in the rows of one: each unit has a run of each width."""
        stride = sum(widths)
        tensor = self.tensor(f"{name}.weight", n_units * stride, self.n_embd)
        runs = (UnitSlice(width, sum(widths[:i]), stride - width) for i, width in enumerate(widths))
        return [Source(tensor, (run,), _all(self.n_embd)) for run in runs]

    def cut(self, name: str, rows: Sequence[UnitSlice], n_units: int, *n_columns: int) -> Source:
        return Source(self.tensor(name, _extent(rows, n_units), *n_columns), tuple(rows), _all(*n_columns))

    def by_rows(self, name: str, n_units: int, width: int, n_columns: int) -> Source:
        return self.cut(f"{name}.weight", [UnitSlice(width)], n_units, n_columns)

    def by_columns(self, name: str, n_units: int, *columns: UnitSlice) -> Source:
        return Source(self.tensor(f"{name}.weight", self.n_embd, _extent(columns, n_units)), _all(self.n_embd), columns)

    def whole(self, name: str, n_rows: int, n_columns: int) -> Source:
        return Source(self.tensor(f"{name}.weight", n_rows, n_columns), _all(n_rows), _all(n_columns))

    def stack(self, name: str, n_units: int, n_rows: int, n_columns: int) -> Source:
        return Source(self.tensor(f"{name}.weight", n_units, n_rows, n_columns), _all(n_rows), _all(n_columns), True)

    def one_row(self, name: str) -> Source:
        shape = (1, self.n_embd)[-len(self.find(name).shape) :]  # llama-quantize drops the 1
        return Source(self.tensor(name, *shape), _all(1), _all(self.n_embd))

    def vector(self, name: str, *shape: int) -> Source:
        """A small tensor of any rank, which is kept whole and in fp32."""
        return Source(self.tensor(name, *shape), _all(shape[0]), ())

    def flat(self, name: str, size: int) -> Source:
        """So many values, in any shape."""
        tensor = self.find(name)
        if math.prod(tensor.shape) != size:
            raise self.gguf.damaged(f"{tensor.name} is {list(tensor.shape)}, where its metadata implies {size} values")
        return self.vector(name, *tensor.shape)

    # Tensors

    def tensor(self, name: str, *shape: int) -> TensorInfo:
        tensor = self.find(name)
        if tensor.shape != shape:
            raise self.gguf.damaged(f"{tensor.name} is {list(tensor.shape)}, where its metadata implies {list(shape)}")
        return tensor

    def find(self, name: str) -> TensorInfo:
        if not self.has(name):
            raise self.gguf.damaged(f"it lacks the tensor {self._prefix}{name}")
        return self.gguf.tensors[self._prefix + name]

    def pass_over(self, *names: str) -> None:
        """The file may have these, and nothing needs them."""
        self.gguf.tensors_read.update(self._prefix + name for name in names)

    def has(self, name: str) -> bool:
        return self._prefix + name in self.gguf.tensors


def block_step(source: Source, width: int) -> int:
    """The fewest units, of `width` columns each, that end on a boundary of the source's quant blocks."""
    return math.lcm(HELD[source.tensor.held_type].size, width) // width


def _all(*size: int) -> Cut:
    return tuple(Span(0, n) for n in size)


def _extent(runs: Sequence[UnitSlice], n_units: int) -> int:
    return n_units * sum(run.width for run in runs)
