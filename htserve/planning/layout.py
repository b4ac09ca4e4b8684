"""Lays what a rank holds out in its flat weight buffer, in its KV pages and in its state slots."""

import math

from msgspec import Struct

from htserve.checkpoint.tiles import tiled_bytes
from htserve.planning import caches
from htserve.planning.config import ModelConfig
from htserve.planning.groups import Source, spans
from htserve.planning.plan import Device, KvDtype, LayerShare, Layout, Part, Span, Vector
from htserve.planning.splits import Assignment

WEIGHT_ALIGNMENT = 256


def lay_out_weights(assignment: Assignment, device: Device) -> Layout:
    buffer = _Buffer(device)
    matrices: dict[str, tuple[Part, ...]] = {}
    vectors: dict[str, Vector] = {}
    for group, units in assignment:
        if units:
            for name, sources in group.matrices.items():
                matrices[name] = tuple(buffer.part(source, units) for source in sources)
            for name, source in group.vectors.items():
                vectors[name] = buffer.vector(source, units)
    return Layout(matrices, vectors, buffer.n_bytes)


class _Buffer:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.n_bytes = 0
        self.parts: dict[object, Part] = {}  # so that a tied head lies where the embedding does

    def part(self, source: Source, units: Span) -> Part:
        tensor, rows, columns = source.tensor, spans(source.rows, units), spans(source.columns, units)
        key = (tensor.name, rows)
        if key not in self.parts:
            n_rows, n_columns = sum(map(len, rows)), sum(map(len, columns))
            one = 4 * n_rows * n_columns if self.device == "cpu" else tiled_bytes(tensor.type, n_rows, n_columns)
            stack = units if source.stacked else None
            n_bytes = one * len(stack) if stack else one
            self.parts[key] = Part(tensor.name, tensor.type, rows, columns, self.take(n_bytes), n_bytes, stack)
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
    layers: tuple[LayerShare, ...]  # the MTP layer's too
    page_bytes: int
    slot_bytes: int


def lay_out_caches(config: ModelConfig, assignment: Assignment, shape: CacheShape, n_tokens: int) -> CacheLayout:
    """`n_tokens` is how many tokens of each page the rank caches."""
    attention, gdn = config.attention, config.gdn
    head_bytes = n_tokens * caches.kv_row_bytes(caches.kv_row_values(config), shape.kv_dtype)
    experts = {group.block: units for group, units in assignment if group.kind == "experts"}
    layers = []
    page_bytes, slot_bytes = 0, caches.slot_header_bytes(config)
    for group, units in assignment:
        if group.block is None:
            continue
        own = experts.get(group.block, Span())
        if group.kind == "attention":
            per_unit = attention.n_heads // group.n_units
            heads = Span(units.start * per_unit, units.stop * per_unit)
            kv_heads = Span(0, 1 if units else 0) if config.latent else units
            layers.append(LayerShare(group.block, heads, kv_heads, experts=own, cache_offset=page_bytes))
            page_bytes += head_bytes * (attention.n_kv_heads if shape.context_parallel else len(kv_heads))
        elif group.kind == "gdn" and gdn:
            layers.append(LayerShare(group.block, gdn_heads=units, experts=own, cache_offset=slot_bytes))
            n_value_heads = len(units) * gdn.n_value_heads // gdn.n_key_heads
            slot_bytes += n_value_heads * caches.gdn_head_bytes(gdn, shape.max_window)
    return CacheLayout(tuple(layers), page_bytes, slot_bytes)
