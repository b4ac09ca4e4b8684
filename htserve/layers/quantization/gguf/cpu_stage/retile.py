"""Turns panels that have been copied to the card into the tiles that its kernels read."""

from collections.abc import Iterable
from pathlib import Path

from htserve.checkpoint.tiles import column_tiles, row_tiles
from htserve.cpu import Cpu
from htserve.cuda import Gpu
from htserve.layers.quantization.gguf.formats import type_macros
from htserve.layers.quantization.gguf.linear import Buffer
from htserve.layers.quantization.gguf.panels.formats import interleaving
from htserve.planning.plan import Part

SOURCE = Path(__file__).with_suffix(".cu")


class Retiler:
    """Matmuls read their weights before they wait, so an event must stand between this and them."""

    def __init__(self, parts: Iterable[Part], on_card: Buffer, gpu: Gpu, cpu: Cpu) -> None:
        self._launches = [
            (
                gpu.kernel(SOURCE, "retile", **type_macros([part.type])),
                row_tiles(part.n_rows) * column_tiles(part.n_columns),
                on_card[part.offset : part.offset + part.n_bytes],
                interleaving(cpu, part.type),
            )
            for part in parts
        ]

    def __call__(self) -> None:
        for kernel, n_tiles, tiles, fields in self._launches:
            kernel((n_tiles,), 32, tiles, *fields)
