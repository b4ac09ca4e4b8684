from unittest import mock

import pytest
import torch
from torch.nn.functional import silu

from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Residual
from tests.comparing import relative_error
from tests.layers.quantization.matrices import random_rows, random_weights

MIXED = [("Q6_K", 72), ("Q4_K", 48), ("Q4_K", 0), ("F32", 6), ("Q6_K", 6)]


@pytest.fixture(params=["kernels", "twin"])
def device(request, gpu):
    return gpu if request.param == "kernels" else None


@pytest.mark.parametrize(("n_tokens", "tiled"), [(1, True), (13, True), (41, True), (41, False)])
def test_parts_of_mixed_types(device, tmp_path, n_tokens, tiled):
    weights, matrices = random_weights(tmp_path, device, MIXED, 1280, workspace_bytes=3 * 16 * 1280 * 2)
    x = random_rows(device, n_tokens, 1280)
    products = weights.linear("w")(Activations.of(device, x, tiled))
    for y, matrix in zip(products, matrices, strict=True):
        assert relative_error(y, x.cpu().double() @ matrix.double().T) < 1e-3
        assert y.data_ptr() % 16 == 0 and y.stride(0) == products[0].stride(0)


@pytest.mark.parametrize(
    ("path", "n_matmuls"), [("cuBLAS", [1, 2, 3]), ("half sums", [1, 2, 3]), ("runs", [2, 2, 2]), ("tiled", [0, 0, 0])]
)
def test_slabs_are_the_product_and_cublas_makes_each_when_it_is_asked_for(gpu, tmp_path, path, n_matmuls):
    workspace_bytes = (32 if path == "runs" else 64) * 512 * 2
    weights, (matrix,) = random_weights(tmp_path, gpu, [("Q4_K", 64)], 512, workspace_bytes=workspace_bytes)
    linear, x = weights.linear("w"), random_rows(gpu, 41, 512)
    linear.half_sums = path == "half sums"
    with mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
        made = [(slab, mm.call_count) for slab in linear.half_slabs(Activations.of(gpu, x, path == "tiled"), 3)]
    assert [(len(slab), n) for slab, n in made] == list(zip([14, 14, 13], n_matmuls, strict=True))
    assert (
        relative_error(16 * torch.cat([slab for slab, _ in made]).float(), x.cpu().double() @ matrix.double().T) < 3e-3
    )


@pytest.mark.parametrize(("n_tokens", "tiled"), [(3, True), (16, True), (35, True), (35, False)])
def test_gated(device, tmp_path, n_tokens, tiled):
    weights, (gate, up) = random_weights(tmp_path, device, [("Q4_K", 41), ("Q6_K", 41)], 512)
    x = random_rows(device, n_tokens, 512)
    y = weights.linear("w").gated(Activations.of(device, x, tiled))
    assert relative_error(y.to_float(), silu(x.cpu() @ gate.T) * (x.cpu() @ up.T)) < 2e-3
    assert y.tiled == tiled and y.data.count_nonzero() == y.to_float().count_nonzero()  # the padding is still zero


@pytest.mark.parametrize("tiled", [True, False])
def test_a_gate_saturates(gpu, tmp_path, tiled):
    weights, _ = random_weights(tmp_path, gpu, [("Q4_K", 41), ("Q6_K", 41)], 512)
    y = weights.linear("w").gated(Activations.of(gpu, 5000 * random_rows(gpu, 3, 512), tiled)).to_float()
    assert y.abs().max() == 16 * 65504


def test_chosen_tiles_are_those_of_the_whole_product(device, tmp_path):
    weights, _ = random_weights(tmp_path, device, [("Q6_K", 70)], 1280)
    linear, x = weights.linear("w"), Activations.of(device, random_rows(device, 11, 1280), True)
    tiles = torch.tensor([4, 0, 2], dtype=torch.int32, device=x.data.device)
    expected = linear.product(x).unflatten(1, (-1, 16))[:, tiles].flatten(1)
    torch.testing.assert_close(linear.select(tiles, x), expected, rtol=0, atol=0 if device else 1e-4)


@pytest.mark.parametrize("tiled", [True, False])
def test_activations_keep_their_values(gpu, tiled):
    rows = random_rows(gpu, 11, 1300)[:, 1:-2]
    assert torch.equal(Activations.of(gpu, rows, tiled).to_float(), rows)


@pytest.mark.parametrize("size", [1e-3, 1, 3e4])
@pytest.mark.parametrize("n_tokens", [1, 12, 37])
def test_a_norm_between_two_products(gpu, tmp_path, n_tokens, size):
    """Streams start near eps and grow outliers that fp16 could not hold with the norm's weights."""
    first, (out,) = random_weights(tmp_path, gpu, [("Q4_K", 96)], 512)
    (tmp_path / "second").mkdir()
    second, (gate, up) = random_weights(tmp_path / "second", gpu, [("F16", 40), ("F16", 40)], 96)
    x = random_rows(gpu, n_tokens, 512) * min(size, 1) / 64
    stream, weight = size * random_rows(gpu, n_tokens, 96), 8 * random_rows(gpu, 1, 96)[0]
    bias = size * random_rows(gpu, 1, 96)[0].flip(0)
    total = (stream + bias).cpu().double() + x.cpu().double() @ out.double().T
    normed = torch.rms_norm(total, (96,), weight.cpu().double(), 1e-6)

    y = Residual(stream).next_normed(gpu, 1e-6)
    first.linear("w").add_and_norm(Activations.of(gpu, x, tiled=True), bias, stream, weight, y)
    assert relative_error(stream, total) < 1e-3 and relative_error(y.to_float(), normed) < 2e-3
    assert relative_error(second.linear("w")(y)[0], normed @ gate.double().T) < 2e-3
    expected = silu(normed @ gate.double().T) * (normed @ up.double().T)
    assert relative_error(second.linear("w").gated(y).to_float(), expected) < 4e-3
