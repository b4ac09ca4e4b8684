"""The ways to run a tiled product. For one matrix they all give the same bits, so the choice is only one of speed."""

from pathlib import Path

from msgspec import Struct

from htserve.checkpoint.tiles import column_tiles
from htserve.cuda import Gpu, Kernel

HERE = Path(__file__).parent
STAGE_BYTES = 4096  # of one group of tokens
BUCKETS = (8, 16, 32, 64, 128)  # tokens; a batch takes the launch of the first that holds it, or else of the last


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
UNSPLIT = Wide(4, 1, 4, 96, split=False, ahead=1)  # serves any batch, since it needs no workspace


def count_slices(n_rows: int, n_columns: int) -> int:
    """Fixes the order of a matrix's sums: see product.cuh."""
    return 8 if n_rows < 8192 and column_tiles(n_columns) >= 8 else 4


def candidates(bucket: int, gated: bool) -> list[Launch]:
    """The launches worth timing. The first is the default."""
    strips = 2 if gated else 1
    if bucket == 8:
        return [Narrow(1, 1, strips, 80, 1), Narrow(1, 1, strips, 64, 1)]
    if bucket == 16:
        return [Narrow(2, 1, strips, 80), Narrow(2, 2, strips, 128)]
    if bucket == 32:
        return [Wide(4, 1, 4, 96, True, 1), UNSPLIT]
    return [Wide(8, 2, 4, 168, True, 1), Wide(8, 1, 4, 128, True, 1), Wide(8, 1, 8, 128, False, 1), UNSPLIT]
