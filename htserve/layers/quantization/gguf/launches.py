"""The ways to run a tiled product. For one matrix they all give the same bits, so the choice is only one of speed."""

from pathlib import Path

from msgspec import Struct

from htserve.checkpoint.tiles import column_tiles
from htserve.cuda import Gpu, Kernel

HERE = Path(__file__).parent
STAGE_BYTES = 4096  # of one group of tokens


class Narrow(Struct, frozen=True, tag=True):
    """See narrow.cu."""

    groups: int
    rows: int
    strips: int
    registers: int
    ahead: int = 0
    sustain: int = 1 << 20
    extra: tuple[tuple[str, int], ...] = ()

    def kernel(self, gpu: Gpu, types: dict[str, str], n_slices: int) -> Kernel:
        shape = {"GROUPS": self.groups, "ROWS": self.rows, "STRIPS": self.strips, "REGISTERS": self.registers}
        return gpu.kernel(HERE / "narrow.cu", "narrow", SLICES=n_slices, **shape, **types, **dict(self.extra))


class Wide(Struct, frozen=True, tag=True):
    """See wide.cu."""

    groups: int
    rows: int
    strips: int
    registers: int
    split: bool
    ahead: int = 0
    extra: tuple[tuple[str, int], ...] = ()

    def kernel(self, gpu: Gpu, types: dict[str, str], n_slices: int) -> Kernel:
        shape = {"GROUPS": self.groups, "ROWS": self.rows, "STRIPS": self.strips, "REGISTERS": self.registers}
        return gpu.kernel(HERE / "wide.cu", "wide", SPLIT=self.split, **shape, **types, **dict(self.extra))


Launch = Narrow | Wide
BUCKETS = (8, 16, 32, 512)


def count_slices(n_rows: int, n_columns: int) -> int:
    """Fixes the order of a matrix's sums: see product.cuh."""
    return 8 if n_rows < 8192 and column_tiles(n_columns) >= 8 else 4


def default_launch(bucket: int, strips: int) -> Launch:
    if bucket <= 16:
        return Narrow(bucket // 8, 1, strips, 80)
    return Wide(4, 2, 4, 168, False)
