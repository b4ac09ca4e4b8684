"""NVFP4 and FP8 matrices, which a file follows with a `.scale` tensor: one factor, or one for each expert."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from htserve.checkpoint.blocks import SCALED_BLOCKS
from htserve.checkpoint.header import TensorInfo
from htserve.errors import UserError

UNNEEDED = (".input_scale", ".k_scale", ".v_scale")  # for activations and caches of FP4 or FP8, which htserve has not


def attach_scales(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Each such scale becomes a field of its matrix. One of another shape stays a tensor, which no model will claim."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(UNNEEDED)}
    for name, tensor in tensors.items():
        if not (block := SCALED_BLOCKS.get(f"{tensor.type}_SCALED")):
            continue
        if tensor.shape[-1] % block.size:
            raise UserError(
                f"{tensor.file} stores {name!r} as {tensor.type} with {tensor.shape[-1]} columns, "
                f"which is no multiple of {block.size}. Use another quantization of the model, such as Q8_0."
            )
        scale = tensors.get(name.removesuffix(".weight") + ".scale")
        if scale and scale.type == "F32" and scale.shape in ((1,), (math.prod(tensor.shape[:-2]),)):
            kept[name] = replace(tensor, scale=kept.pop(scale.name))
    return kept
