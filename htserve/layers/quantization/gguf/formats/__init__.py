"""Each GGUF type's tile: how it is packed and decoded. record.cuh says what a format must supply."""

import functools
from collections.abc import Iterable

import numpy as np

# The types that look their weights up, and the class of the gguf package that holds their table.
CODEBOOKS = {"IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_NL", "MXFP4": "MXFP4", "NVFP4": "MXFP4", "NVFP4_SCALED": "MXFP4"}
GRIDS = {"IQ1_M": "IQ1_S"} | {type: type for type in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")}
GRID_BYTES = 16 * 1024  # the shared memory to leave for them: the four largest grids
SIXTEENTHS = {"IQ2_XXS": 2, "IQ2_XS": 2, "IQ2_S": 2, "IQ3_XXS": 4, "IQ3_S": 16}  # in a unit of a grid's magnitudes


def type_macros(types: Iterable[str]) -> dict[str, str]:
    """What a kernel that includes tiles.cuh is compiled with. TYPES lists each type once, sorted by name."""
    names = sorted(set(types))
    return (
        {"TYPES": ",".join(names)}
        | {f"{CODEBOOKS[type]}_MAGNITUDES": _magnitudes(CODEBOOKS[type]) for type in names if type in CODEBOOKS}
        | {name: words for type in names if type in GRIDS for name, words in _grid(GRIDS[type]).items()}
    )


@functools.cache
def _magnitudes(owner: str) -> str:
    from gguf import quants

    return _listed(np.abs(getattr(quants, owner).kvalues).astype(np.uint8).view("<u8"))


@functools.cache
def _grid(owner: str) -> dict[str, str]:
    """Its macros, with a word for each entry: see grids.cuh."""
    from gguf import quants

    format = getattr(quants, owner)
    format.init_grid()
    entries = format.grid.reshape(format.grid_shape).astype(np.int64)
    if owner == "IQ1_S":
        return {"IQ1_S_GRID": _listed((entries & 3) @ (1 << np.array([14, 30, 12, 28, 10, 26, 8, 24])))}
    entries *= SIXTEENTHS[owner]
    if entries.shape[1] == 4:
        return {f"{owner}_GRID": _listed(entries @ 256 ** np.arange(4))}
    magnitudes = np.unique(entries)
    return {
        f"{owner}_GRID": _listed((4 + np.searchsorted(magnitudes, entries)) @ 16 ** np.arange(8)),
        f"{owner}_MAGNITUDES": hex(magnitudes @ 256 ** np.arange(len(magnitudes))),
    }


def _listed(words: Iterable[int]) -> str:
    return ",".join(map(hex, words))
