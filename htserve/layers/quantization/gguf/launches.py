"""The ways to run a tiled product. For one matrix they all give the same bits, so the choice is only one of speed."""

from enum import IntEnum
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from htserve.checkpoint.tiles import column_tiles
from htserve.cuda import Gpu, Kernel
from htserve.cuda.target import Target
from htserve.layers.quantization.gguf.formats import GRID_BYTES

HERE = Path(__file__).parent
STAGE_BYTES = 4096  # of one group of tokens
BUCKETS = (8, 16, 32, 48, 64, 128)  # tokens; a batch takes the launch of the first that holds it, or else the last

REGISTERS = 80  # of a narrow product's threads; 64 can win alone, but lose in a model
SM_REGISTERS = 65536
MAX_TURNS = 6  # their sums wait in shared memory
MAX_FRAGMENTS = 64  # of such sums, at 512 bytes: two types' grids may take the rest of a block's 48 KB of static memory


class Prefetch(IntEnum):
    """When a warp asks L2 for tiles ahead of those it holds. It pays for some shapes, and costs for others."""

    NEVER = 0
    ONCE = 1  # as it starts, which may be while it waits for the previous kernel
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

    @property
    def strip_height(self) -> int:
        return self.rows


class Narrow(Blocking, frozen=True):
    """See narrow.cu."""

    turns: int = 1

    @property
    def strip_height(self) -> int:
        return self.turns * self.rows

    def kernel(self, gpu: Gpu, macros: dict[str, str], n_slices: int) -> Kernel:
        return gpu.kernel(HERE / "narrow.cu", "narrow", SLICES=n_slices, TURNS=self.turns, **self.macros, **macros)


class Wide(Blocking, frozen=True):
    """See wide.cu."""

    split: bool = True

    @property
    def shared_bytes(self) -> int:
        return 2 * self.groups * STAGE_BYTES

    def kernel(self, gpu: Gpu, macros: dict[str, str], n_slices: int) -> Kernel:
        return gpu.kernel(HERE / "wide.cu", "wide", SPLIT=self.split, **self.macros, **macros)


Launch = Narrow | Wide
UNSPLIT = Wide(4, 1, 4, 96, Prefetch.ALWAYS, split=False)  # serves any batch, since it needs no workspace
SELECTING = Narrow(1, 1, 1, REGISTERS)  # for chosen rows of tiles, which must each be a strip
WIDE = {
    32: [Wide(4, 1, 4, 96), Wide(4, 2, 4, 128), Wide(4, 3, 4, 168), UNSPLIT],
    48: [Wide(6, 2, 4, 168), Wide(6, 1, 4, 128), Wide(6, 2, 4, 168, split=False)],  # eight requests with five drafts
    64: [Wide(8, 2, 4, 168), Wide(8, 1, 4, 128), Wide(8, 2, 8, 255, split=False), UNSPLIT],
}


def count_slices(n_rows: int, n_columns: int, gated: bool) -> int:
    """Fixes the order of a matrix's sums: see product.cuh. The fewer its rows, the more it needs to fill a card."""
    width = column_tiles(n_columns)
    if n_rows < 8192 and width >= 8:
        return 8
    even = [n for n in (5, 4, 3) if width % n == 0 and not (gated and n == 5)]  # a longer slice would end alone
    return even[0] if even else 4


def count_turns(n_tile_rows: int, n_slices: int, gated: bool, n_sms: int) -> int:
    """The fewest with which all of a narrow product's blocks run at once. The bus idles between waves of blocks."""
    strips = 2 if gated else 1
    n_resident = n_sms * (SM_REGISTERS // (32 * REGISTERS * strips * n_slices))
    return -(-n_tile_rows // (strips * n_resident))


def candidates(bucket: int, gated: bool, n_slices: int, turns: int, target: Target) -> list[Launch]:
    """The launches worth timing. The first is the default."""
    if bucket <= 16:
        waves = Narrow(bucket // 8, 1, 2 if gated else 1, REGISTERS)
        most_turns = min(MAX_TURNS, MAX_FRAGMENTS // (waves.strips * n_slices)) // waves.groups
        one_wave = [replace(waves, turns=turns)] if 1 < turns <= most_turns else []
        narrow = [*one_wave, waves] if bucket == 8 else [waves, *one_wave, replace(waves, rows=2, registers=128)]
        # What won in whole steps of the 27B on an H100. Without an early start, or in many waves, no wait is filled.
        waits = target.starts_early and turns <= MAX_TURNS
        best = Prefetch.NEVER if not waits else Prefetch.ALWAYS if turns > 1 and not gated else Prefetch.ONCE
        whens = sorted(Prefetch, key=lambda when: when != best)
        return [replace(launch, prefetch=when) for launch in narrow for when in whens]
    wide = WIDE[min(bucket, max(WIDE))]
    if wide[0].shared_bytes + GRID_BYTES >= target.shared_bytes:
        wide = WIDE[32]
    return [replace(launch, prefetch=when) for launch in wide for when in (Prefetch.NEVER, Prefetch.ALWAYS)]
