"""The CPU's matmuls against the gguf package."""

import pytest
import torch

from htserve.checkpoint.blocks import BLOCKS
from htserve.checkpoint.panels import panel_bytes
from htserve.layers.glu import GLUS
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.panels.heads import PanelHeadLinear
from htserve.layers.quantization.gguf.stack import Stack
from htserve.planning.plan import Layout, Part
from htserve.specs.span import Span
from tests.layers.quantization.matrices import load, random_rows, write_tensors
from tests.tiers import slow_except

COMMON = ("Q4_K", "Q8_0", "F32")


def panels_of(folder, parts, n_columns, n_matrices=None):
    """Weights with one matrix, "w", of these (type, n_rows) parts; and each part's values."""
    stack = (n_matrices,) if n_matrices else ()
    tensors = {str(i): (type, (*stack, n_rows, n_columns)) for i, (type, n_rows) in enumerate(parts)}
    checkpoint, values = write_tensors(folder / "matrix.gguf", tensors)
    placed, offset = [], 0
    for name, (type, n_rows) in zip(tensors, parts, strict=True):
        n_bytes, spans = (n_matrices or 1) * panel_bytes(type, n_rows, n_columns), (Span(0, n_rows), Span(0, n_columns))
        placed.append(Part(name, type, spans[:1], spans[1:], offset, n_bytes, n_matrices and Span(0, n_matrices)))
        offset += n_bytes
    return load(checkpoint, Layout({"w": tuple(placed)}, {}, offset, in_panels=True), None), list(values.values())


def as_seen_by(type, x):
    """Quantized weights meet int8 values, with a scale for every 32."""
    if BLOCKS[type].size == 1:
        return x.double()
    groups = x.unflatten(-1, (-1, 32))
    peaks = groups.abs().amax(-1, keepdim=True)
    return ((groups * (torch.tensor(127.0) / peaks)).round().double() * peaks / 127).flatten(-2)


def assert_close(got, expected, tolerance=1e-5):
    assert got.shape == expected.shape
    assert (got - expected).abs().max() <= tolerance * expected.abs().max()


def product(linear, rows):
    return linear.product(Activations.of(None, rows, tiled=True))


@pytest.mark.parametrize("type", slow_except(BLOCKS, *COMMON))
def test_a_type_matches_the_gguf_package_on_ragged_shapes(tmp_path, cpu, type):
    n_columns = {1: 333, 32: 608, 64: 576}.get(BLOCKS[type].size, 768)
    weights, (matrix,) = panels_of(tmp_path, [(type, 83)], n_columns)
    linear, rows = weights.linear("w"), random_rows(None, 21, n_columns)
    assert_close(linear.dequantize(), matrix, 1e-6)
    together = product(linear, rows)
    assert_close(together[:, :83], as_seen_by(type, rows) @ matrix.double().T)
    assert not together[:, 83:].any()
    for n_tokens in range(1, 10):
        assert torch.equal(product(linear, rows[-n_tokens:]), together[-n_tokens:])


def test_the_largest_codes_and_inputs_do_not_saturate(tmp_path, cpu, monkeypatch):
    def extremes(type, shape, rng):
        blocks = torch.full((shape[0], shape[1] // BLOCKS[type].size, BLOCKS[type].n_bytes), 255, dtype=torch.uint8)
        if type == "Q8_0":
            blocks[..., 2:] = 128
        blocks[..., {"Q8_0": [1], "Q4_K": [1, 3]}[type]] = 40  # the fp16 scales
        return blocks.flatten(1).numpy()

    monkeypatch.setattr(write_tensors, "__defaults__", (0, extremes))
    for type in "Q8_0", "Q4_K":
        weights, (matrix,) = panels_of(tmp_path, [(type, 16)], 256)
        rows = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
        assert_close(product(weights.linear("w"), rows), rows @ matrix.T)


def test_parts_of_several_types_give_the_same_bits_on_any_number_of_threads(tmp_path, use_cpu):
    parts, rows, products = [("Q4_K", 500), ("F32", 3), ("Q8_0", 17)], random_rows(None, 300, 512), []
    for n_threads in 1, 3:
        use_cpu(n_threads=n_threads)
        weights, matrices = panels_of(tmp_path, parts, 512)
        products.append(weights.linear("w")(Activations.of(None, rows, tiled=False)))
    for (type, _), matrix, one, several in zip(parts, matrices, *products, strict=True):
        assert_close(one, as_seen_by(type, rows) @ matrix.double().T)
        assert torch.equal(one, several)


def test_zeros_stay_zeros_and_a_nan_is_not_lost(tmp_path, cpu):
    weights, _ = panels_of(tmp_path, [("Q4_K", 16)], 256)
    rows = torch.zeros(2, 256)
    rows[1, 40] = torch.nan
    zeros, nans = product(weights.linear("w"), rows)
    assert not zeros.any() and nans.isnan().all()


@pytest.mark.parametrize("activation", GLUS)
def test_gated_units_match_their_twins(tmp_path, cpu, activation):
    weights, _ = panels_of(tmp_path, [("F32", 2100), ("F32", 2100)], 32)
    linear, x = weights.linear("w", activation), Activations.of(None, 20 * random_rows(None, 3, 32), tiled=True)
    assert_close(linear.gated(x).data, GLUS[activation](*linear(x)), 1e-6)


def test_rows_and_panels_that_a_rank_lacks_are_zeros(tmp_path, cpu):
    weights, (matrix,) = panels_of(tmp_path, [("Q4_K", 40)], 512)
    linear, rows, zeros = weights.linear("w"), random_rows(None, 11, 512), torch.zeros(1, 512)
    found = linear.lookup(torch.tensor([99, 139, 100, 140], dtype=torch.int32), 100)
    assert_close(found, torch.cat([zeros, matrix[[39, 0]], zeros]), 1e-6)
    selected = linear.select(torch.tensor([2, 3, 0], dtype=torch.int32), Activations.of(None, rows, tiled=True))
    whole = product(linear, rows)
    assert torch.equal(selected, torch.cat([whole[:, 32:], torch.zeros(11, 16), whole[:, :16]], 1))


@pytest.mark.parametrize("type", COMMON)
def test_each_head_has_its_matrix(tmp_path, cpu, type):
    weights, (matrices,) = panels_of(tmp_path, [(type, 96)], 256, n_matrices=3)
    first, second = Stack.parts(weights, "w", 3)[0].split(32, 64)
    x = random_rows(None, 10, 3 * 256).view(10, 3, 256)
    expected = torch.einsum("thc,hrc->thr", as_seen_by(type, x), matrices[:, 32:].double())
    assert_close(PanelHeadLinear(cpu, second)(x), expected)
    expected = torch.einsum("thr,hrc->thc", x[..., :32], matrices[:, :32])
    assert_close(PanelHeadLinear(cpu, first, transposed=True)(x[..., :32]), expected)
