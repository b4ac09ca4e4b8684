"""Lays what a rank holds out in its flat weight buffer, in its KV pages and in its state slots."""

import math
from collections.abc import Callable

from msgspec import Struct

from htserve.checkpoint.panels import panel_bytes
from htserve.checkpoint.tiles import tiled_bytes
from htserve.planning.plan import Device, LayerShare, Layout, Part, Vector
from htserve.planning.splits import Assignment
from htserve.specs import Models
from htserve.specs.caches import KvDtype, slot_header_bytes
from htserve.specs.span import Span
from htserve.specs.tensors import Source, spans

WEIGHT_ALIGNMENT = 256


def lay_out_weights(assignment: Assignment, device: Device, twins: bool = False) -> Layout:
    """A card holds tiles. A CPU holds panels, or for the `twins` fp32 matrices."""
    matrix_bytes = tiled_bytes if device == "cuda" else _float_bytes if twins else panel_bytes
    buffer = _Buffer(matrix_bytes)
    matrices: dict[str, tuple[Part, ...]] = {}
    vectors: dict[str, Vector] = {}
    for group, units in assignment:
        if units:
            for name, sources in group.matrices.items():
                matrices[name] = tuple(buffer.part(source, units) for source in sources)
            for name, source in group.vectors.items():
                vectors[name] = buffer.vector(source, units)
    return Layout(matrices, vectors, buffer.n_bytes, in_panels=matrix_bytes is panel_bytes)


def _float_bytes(type: str, n_rows: int, n_columns: int) -> int:
    return 4 * n_rows * n_columns


class _Buffer:
    def __init__(self, matrix_bytes: Callable[[str, int, int], int]) -> None:
        self.matrix_bytes = matrix_bytes
        self.n_bytes = 0
        self.parts: dict[object, Part] = {}  # so that a tied head lies where the embedding does

    def part(self, source: Source, units: Span) -> Part:
        tensor, rows, columns = source.tensor, spans(source.rows, units), spans(source.columns, units)
        key = (tensor.name, rows)
        if key not in self.parts:
            n_rows, n_columns = sum(map(len, rows)), sum(map(len, columns))
            one = self.matrix_bytes(tensor.held_type, n_rows, n_columns)
            stack = units if source.stacked else None
            n_bytes = one * len(stack) if stack else one
            self.parts[key] = Part(tensor.name, tensor.held_type, rows, columns, self.take(n_bytes), n_bytes, stack)
        return self.parts[key]

    def vector(self, source: Source, units: Span) -> Vector:
        rows = spans(source.rows, units)
        shape = (sum(map(len, rows)), *source.tensor.shape[1:])
        return Vector(source.tensor.name, rows, shape, self.take(4 * math.prod(shape)))

    def take(self, n_bytes: int) -> int:
        offset = self.n_bytes
        self.n_bytes += n_bytes + -n_bytes % WEIGHT_ALIGNMENT
        return offset


class CacheShape(Struct, frozen=True):
    kv_dtype: KvDtype
    context_parallel: bool
    max_window: int


class CacheLayout(Struct, frozen=True):
    layers: tuple[LayerShare, ...]
    page_bytes: int
    slot_bytes: int


def lay_out_caches(models: Models, assignment: Assignment, shape: CacheShape, n_tokens: int) -> CacheLayout:
    """`n_tokens` is how many tokens of each page the rank caches."""
    held = {(group.model, group.block, type(group.operator)): (group, units) for group, units in assignment}
    layers = []
    page_bytes, slot_bytes = 0, slot_header_bytes(models.target.n_embd)
    for model, index in dict.fromkeys((model, index) for model, index, _ in held if index is not None):
        block = models.block(model, index)
        mixer = block.mixer.operator
        (group, units), (_, ffn_units) = (held[model, index, type(each)] for each in (mixer, block.ffn.operator))
        cache = mixer.cache(units, shape.max_window)
        layers.append(LayerShare(model, index, units, ffn_units, cache, page_bytes if cache.is_paged else slot_bytes))
        paged = mixer.cache(group.all_units, shape.max_window) if shape.context_parallel else cache
        page_bytes += n_tokens * paged.token_bytes(shape.kv_dtype)
        slot_bytes += cache.slot_bytes(shape.kv_dtype)
    return CacheLayout(tuple(layers), page_bytes, slot_bytes)
