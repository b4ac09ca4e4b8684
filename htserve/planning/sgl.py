"""What `--gguf-kernels sgl` changes in a plan: sgl-kernel reads GGUF's blocks as they are, and not every model's."""

from importlib.util import find_spec

from msgspec.structs import replace

from htserve.checkpoint.blocks import BLOCKS
from htserve.errors import UserError
from htserve.planning.plan import RankPlan

UNREADABLE = {"IQ3_S", "IQ4_NL", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0"}  # its IQ3_S weights are 2% off the format's


def for_sgl(rank: RankPlan) -> RankPlan:
    if find_spec("sgl_kernel") is None:
        raise UserError("--gguf-kernels sgl needs sgl-kernel. In htserve's checkout, run: pip install '.[sgl]'")
    for parts in rank.layout.matrices.values():
        for part in parts:
            stacked = part.stack is not None or part.tensor.endswith("attn_kv_b.weight")  # that is cut by head
            if stacked or part.type in UNREADABLE or part.type not in BLOCKS:
                kind = "a stack of matrices" if stacked else part.type
                raise UserError(f"--gguf-kernels sgl cannot run {part.tensor}, which is {kind}. Leave the flag out.")
    return replace(rank, layout=replace(rank.layout, repacked=False))
