"""The ways to run a tiled product. For one matrix they all give the same bits, so the choice is only one of speed."""

from enum import IntEnum
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from htserve.checkpoint.tiles import column_tiles
from htserve.cuda import Gpu, Kernel

HERE = Path(__file__).parent
STAGE_BYTES = 4096  # of one group of tokens
BUCKETS = (8, 16, 32, 64, 128)  # tokens; a batch takes the launch of the first that holds it, or else of the last


class Prefetch(IntEnum):
    """When a warp asks L2 for tiles ahead of those it holds. It pays for some shapes, and costs for others."""

    NEVER = 0
    ONCE = 1  # while it waits for the previous kernel
    ALWAYS = 2


class Blocking(Struct, frozen=True, tag=True):
    groups: int
    rows: int
    strips: int
    registers: int
    prefetch: Prefetch = Prefetch.NEVER

    @property
    def macros(self) -> dict[str, int]:
        return {"GROUPS": self.groups, "ROWS": self.rows, "STRIPS": self.strips, "REGISTERS": self.registers}


class Narrow(Blocking, frozen=True):
    """See narrow.cu."""

    def kernel(self, gpu: Gpu, types: dict[str, str], n_slices: int) -> Kernel:
        return gpu.kernel(HERE / "narrow.cu", "narrow", SLICES=n_slices, **self.macros, **types)


class Wide(Blocking, frozen=True):
    """See wide.cu."""

    split: bool = True

    def kernel(self, gpu: Gpu, types: dict[str, str], n_slices: int) -> Kernel:
        return gpu.kernel(HERE / "wide.cu", "wide", SPLIT=self.split, **self.macros, **types)


Launch = Narrow | Wide
UNSPLIT = Wide(4, 1, 4, 96, Prefetch.ALWAYS, split=False)  # serves any batch, since it needs no workspace


def count_slices(n_rows: int, n_columns: int) -> int:
    """Fixes the order of a matrix's sums: see product.cuh. A short matrix needs more of them to fill a card."""
    return 8 if n_rows < 8192 and column_tiles(n_columns) >= 8 else 4


def candidates(bucket: int, gated: bool) -> list[Launch]:
    """The launches worth timing. The first is the default."""
    if bucket <= 16:
        strips = 2 if gated else 1
        shapes = [(1, 80)] if bucket == 8 else [(1, 80), (2, 128)]  # 64 registers can win alone, but lose in a model
        whens = Prefetch.ONCE, Prefetch.NEVER, Prefetch.ALWAYS
        return [Narrow(bucket // 8, rows, strips, registers, when) for rows, registers in shapes for when in whens]
    if bucket == 32:
        wide = [Wide(4, 1, 4, 96), Wide(4, 2, 4, 128), UNSPLIT]
    else:
        wide = [Wide(8, 2, 4, 168), Wide(8, 1, 4, 128), Wide(8, 2, 8, 255, split=False), UNSPLIT]
    return [replace(launch, prefetch=when) for launch in wide for when in (Prefetch.NEVER, Prefetch.ALWAYS)]
