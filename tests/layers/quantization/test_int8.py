"""Prefill's int8 products, against their twin and against the gguf package's weights in float64."""

import pytest
import torch

from htserve.checkpoint.blocks import BLOCKS
from htserve.cuda.target import Target
from htserve.layers.glu import GLUS
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.activations import GLU_HEADROOM
from htserve.layers.quantization.gguf.int8.product import int8_launches
from htserve.layers.quantization.gguf.int8.twin import int8_product
from tests.comparing import assert_finite, relative_error
from tests.layers.quantization.matrices import random_rows, random_weights
from tests.tiers import slow_except

FROM_TWIN, FROM_EXACT = 6e-3, 2e-2  # the kernel rotates weights in fp16, which moves some codes by one
GATED = [("F16", 88), ("F16", 88)]


def int8_linear(folder, gpu, parts, n_columns, **options):
    weights, matrices = random_weights(folder, gpu, parts, n_columns, **options)
    linear = weights.linear("w")
    linear.use_int8(int8_launches(gpu.target)[0])
    return linear, matrices


def product(linear, gpu, rows):
    return linear.product(Activations.of(gpu, rows, tiled=False))


def check(linear, matrices, gpu, rows):
    for got, matrix in zip(linear(Activations.of(gpu, rows, tiled=False)), matrices, strict=True):
        assert relative_error(got, int8_product(rows.cpu(), matrix)) < FROM_TWIN
        assert relative_error(got, rows.cpu().double() @ matrix.double().T) < FROM_EXACT


@pytest.mark.parametrize("type", slow_except(BLOCKS, "Q4_K"))
def test_every_type(gpu, tmp_path, type):
    check(*int8_linear(tmp_path, gpu, [(type, 37)], 512), gpu, random_rows(gpu, 9, 512))


@pytest.mark.slow
def test_ragged_parts_of_mixed_types(gpu, tmp_path):
    linear, matrices = int8_linear(tmp_path, gpu, [("Q8_0", 150), ("F16", 6), ("Q8_0", 40)], 1312)
    check(linear, matrices, gpu, rows := random_rows(gpu, 13, 1312))
    assert not product(linear, gpu, rows)[:, 150:160].any()


def test_each_token_keeps_its_precision(gpu, tmp_path):
    """One has an outlier that would round its other columns away, one a mean that would fill a column, one is tiny."""
    linear, (matrix,) = int8_linear(tmp_path, gpu, [("F16", 128)], 512)
    rows = random_rows(gpu, 5, 512)
    rows[0, 7], rows[1], rows[2], rows[3], rows[4, 300] = 300, rows[1] + 3, rows[2] / 1024, 0, torch.nan
    got = product(linear, gpu, rows)
    for token in range(4):
        assert relative_error(got[token], rows[token].cpu().double() @ matrix.double().T) < FROM_EXACT, token
    assert got[4].isnan().all()


def test_a_gated_ffn_beyond_the_range_of_fp16(gpu, tmp_path):
    (tmp_path / "down").mkdir()
    first, (gate, up) = int8_linear(tmp_path, gpu, GATED, 512)
    second, (down,) = int8_linear(tmp_path / "down", gpu, [("F16", 48)], 88)
    rows, n_saturated = 64 * random_rows(gpu, 11, 512), int(gpu.n_saturated)
    hidden = first.gated(Activations.of(gpu, rows, tiled=False))
    expected = GLUS["swiglu"](*(rows.cpu().double() @ matrix.double().T for matrix in (gate, up)))
    assert expected.abs().max() > 65504 and int(gpu.n_saturated) == n_saturated
    assert relative_error(hidden.to_float(), expected) < 1.25 * FROM_EXACT
    assert relative_error(second.product(hidden), hidden.to_float().cpu().double() @ down.double().T) < FROM_EXACT

    x = Activations.of(gpu, 8 * rows, tiled=False)
    n_too_large = (GLUS["swiglu"](*first(x)).abs() > 65504 * GLU_HEADROOM).sum()
    first.gated(x)
    assert int(gpu.n_saturated) - n_saturated == n_too_large > 0


@pytest.mark.slow
def test_no_launch_workspace_or_other_token_changes_a_bit(gpu, tmp_path):
    """The small workspace takes both operands in several runs. Turing's launches suit any card."""
    (tmp_path / "small").mkdir()
    parts, rows = [("F16", 152), ("F16", 152)], random_rows(gpu, 5, 512)
    roomy, _ = int8_linear(tmp_path, gpu, parts, 512)
    small, _ = int8_linear(tmp_path / "small", gpu, parts, 512, workspace_bytes=1 << 16)

    def results(linear, tokens):
        x = Activations.of(gpu, rows[tokens], tiled=False)
        return torch.cat([linear.product(x), linear.gated(x).to_float()], 1)

    alone = torch.cat([results(roomy, [token]) for token in range(5)])
    assert_finite(alone)
    tokens = [3 * i % 5 for i in range(1163)]  # more than a band
    assert torch.equal(results(roomy, tokens), alone[tokens])
    assert torch.equal(results(small, tokens[:139]), alone[tokens[:139]])
    for launch in {*int8_launches(gpu.target), *int8_launches(Target((7, 5)))}:
        roomy.use_int8(launch)
        assert torch.equal(results(roomy, tokens[:139]), alone[tokens[:139]]), launch
