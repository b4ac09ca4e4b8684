import gguf
import numpy as np
import pytest
import torch

from htserve.checkpoint.blocks import BLOCKS
from htserve.checkpoint.tiles import tiled_bytes
from htserve.layers.quantization.gguf import Activations
from htserve.planning.plan import Layout, Part
from htserve.specs.span import Span
from tests.comparing import relative_error
from tests.layers.quantization.matrices import load, random_blocks, random_rows, random_weights, write_tensors
from tests.tiers import slow_except


@pytest.mark.parametrize("type", slow_except(BLOCKS, "Q8_0", "Q4_K", "Q6_K", "IQ2_S", "IQ4_XS"))
def test_every_type_matches_the_gguf_package(type, gpu, tmp_path):
    n_rows, n_columns = 37, 512 + {1: 5, 32: 96, 64: 64, 256: 256}[BLOCKS[type].size]
    weights, (expected,) = random_weights(tmp_path, gpu, [(type, n_rows)], n_columns)
    linear = weights.linear("w")

    decoded = linear.dequantize().cpu()
    largest = expected.unflatten(1, (-1, BLOCKS[type].size)).abs().amax(2).repeat_interleave(BLOCKS[type].size, 1)
    assert ((decoded - expected).abs() <= 2e-3 * largest + 1e-7).all()  # a few fp16 roundings, and no wrong code

    ids = torch.tensor([100, 99, 136, 137, 108, 123, 0], dtype=torch.int32, device=gpu.device)
    nothing = torch.zeros(n_columns)
    rows = [decoded[0], nothing, decoded[36], nothing, decoded[8], decoded[23], nothing]
    assert torch.equal(linear.lookup(ids, first_row=100).cpu(), torch.stack(rows))

    x = random_rows(gpu, 3, n_columns)
    for tiled in True, False:
        (y,) = linear(Activations.of(gpu, x, tiled))
        assert relative_error(y, x.cpu().double() @ expected.double().T) < 1e-3


@pytest.mark.parametrize("type", slow_except(["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], "IQ3_XXS"))
def test_products_keep_their_precision_for_a_block_factor_of_any_size(type, gpu, tmp_path):
    """The factors go from subnormal to near overflow, and differ between tiles that are added in one chain."""
    n_rows, n_tiles = 32, 7

    def make_blocks(type, shape, rng):
        blocks = random_blocks(type, shape, rng).reshape(n_rows, n_tiles, -1)
        exponents = np.arange(n_rows)[:, None] * 22 // 31 - 20 + rng.integers(0, 5, (n_rows, n_tiles))
        factors = rng.choice([-1, 1], exponents.shape) * rng.uniform(1, 2, exponents.shape) * 2.0**exponents
        factors[:, 1] = 0
        blocks[..., :2] = factors[..., None].astype(np.float16).view(np.uint8)
        return blocks.reshape(n_rows, -1)

    n_columns = 256 * n_tiles
    checkpoint, values = write_tensors(tmp_path / "w.gguf", {"w": (type, (n_rows, n_columns))}, 0, make_blocks)
    part = Part("w", type, (Span(0, n_rows),), (Span(0, n_columns),), 0, tiled_bytes(type, n_rows, n_columns))
    linear = load(checkpoint, Layout({"w": (part,)}, {}, part.n_bytes, True), gpu).linear("w")
    x = random_rows(gpu, 8, n_columns)
    (y,) = linear(Activations.of(gpu, x, tiled=True))
    expected = x.cpu().double() @ values["w"].double().T
    for row in range(n_rows):
        assert relative_error(y[:, row], expected[:, row]) < 2e-3


def test_tiles_take_the_bytes_of_their_blocks():
    for type in BLOCKS:
        in_file = gguf.quant_shape_to_byte_shape((32, 512), gguf.GGMLQuantizationType[type])
        assert tiled_bytes(type, 32, 512) == tiled_bytes(type, 17, 288) == in_file[0] * in_file[1]
