"""Each GGUF type's tile: how it is packed and decoded. record.cuh says what a format must supply."""

import functools
from collections.abc import Iterable

import numpy as np

# The types that look their weights up, and the class of the gguf package that holds their table.
CODEBOOKS = {"IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_NL", "MXFP4": "MXFP4", "NVFP4": "MXFP4", "NVFP4_SCALED": "MXFP4"}
GRIDS = {"IQ1_M": "IQ1_S"} | {type: type for type in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")}
GRID_BYTES = 16 * 1024  # the shared memory to leave for them: the two largest grids


def type_macros(types: Iterable[str]) -> dict[str, str]:
    """What a kernel that includes tiles.cuh is compiled with. TYPES lists each type once, sorted by name."""
    names = sorted(set(types))
    return (
        {"TYPES": ",".join(names)}
        | {f"{CODEBOOKS[type]}_MAGNITUDES": _magnitudes(CODEBOOKS[type]) for type in names if type in CODEBOOKS}
        | {f"{GRIDS[type]}_GRID": _grid(GRIDS[type]) for type in names if type in GRIDS}
    )


@functools.cache
def _magnitudes(owner: str) -> str:
    from gguf import quants

    return ",".join(map(hex, np.abs(getattr(quants, owner).kvalues).astype(np.uint8).view("<u8")))


@functools.cache
def _grid(owner: str) -> str:
    from gguf import quants

    format = getattr(quants, owner)
    format.init_grid()
    entries = format.grid.reshape(format.grid_shape)
    if owner == "IQ1_S":
        words = (entries + 1).astype(np.int64) @ (1 << np.array([0, 16, 4, 20, 8, 24, 12, 28]))
    else:
        words = entries.astype(np.uint8).view("<u4").ravel()
    return ",".join(map(hex, words))
