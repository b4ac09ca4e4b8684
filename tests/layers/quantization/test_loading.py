import numpy as np
import pytest
import torch

from htserve.errors import UserError
from htserve.layers.quantization.gguf import Activations, Weights, load_weights, loading
from htserve.planning.plan import Layout, Part, Vector
from htserve.specs.span import Span
from tests.comparing import relative_error
from tests.layers.quantization.matrices import load, part_bytes, random_rows, write_tensors

ROWS, COLUMNS = (Span(50, 73), Span(3, 3), Span(1, 20)), (Span(512, 768), Span(0, 256))


def joined(values, runs, dimension):
    return torch.cat([values.narrow(dimension, run.start, len(run)) for run in runs], dimension)


@pytest.mark.parametrize(
    "piece_bytes", [1, 30_000, 1 << 20]
)  # a tile's rows, two matrices, and the whole stack at a time
@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_rank_gets_its_slices(gpu, tmp_path, monkeypatch, on_gpu, piece_bytes):
    monkeypatch.setattr(loading, "PIECE_BYTES", piece_bytes)
    device = gpu if on_gpu else None
    tensors = {"experts": ("Q4_K", (5, 80, 768)), "conv": ("F16", (80, 4)), "norm": ("F32", (80,))}
    checkpoint, values = write_tensors(tmp_path / "model.gguf", tensors)
    each = part_bytes(device, "Q4_K", 42, 512)
    stack = Part("experts", "Q4_K", ROWS, COLUMNS, 2048, 3 * each, Span(1, 4))
    vectors = {"conv": Vector("conv", ROWS, (42, 4), 0), "norm": Vector("norm", ROWS, (42,), 1024)}
    layout = Layout({"experts": (stack,)}, vectors, 2048 + 3 * each + 64)
    weights = load(checkpoint, layout, device)

    for name in vectors:
        assert torch.equal(weights.vector(name).cpu(), joined(values[name], ROWS, 0))
    singles = {str(i): (Part("", "Q4_K", ROWS, COLUMNS, 2048 + i * each, each),) for i in range(3)}
    views = Weights(Layout(singles, {}, layout.n_bytes), weights.buffer, weights.workspace, device)
    for i in range(3):
        expected = joined(joined(values["experts"][1 + i], ROWS, 0), COLUMNS, 1)
        assert relative_error(views.linear(str(i)).dequantize(), expected) < 1e-3

    again, shares = torch.zeros_like(weights.buffer), []
    load_weights(checkpoint, layout, again, device, shares.append)
    assert torch.equal(again, weights.buffer)
    assert shares == sorted(shares) and shares[-1] == 1


def test_the_largest_q4_k_weights(gpu, tmp_path):
    def load_steps_of(step, *names):
        blocks = np.full((16, 144), 255, np.uint8)  # every scale is 63 and every code 15
        blocks[:, :4] = np.array([1e-3, 0], np.float16).view(np.uint8)
        blocks[9, :2] = np.array([step / 63], np.float16).view(np.uint8)
        path = tmp_path / f"{step}-{len(names)}.gguf"
        checkpoint, values = write_tensors(path, {"w": ("Q4_K", ())}, make_blocks=lambda *_: blocks)
        part = Part("w", "Q4_K", (Span(0, 16),), (Span(0, 256),), 0, blocks.size)
        weights = load(checkpoint, Layout(dict.fromkeys(names, (part,)), {}, blocks.size), gpu)
        return weights.linear(names[0]), values["w"]

    head, expected = load_steps_of(3.99, "output")
    x = random_rows(gpu, 3, 256)
    assert relative_error(head(Activations.of(gpu, x, tiled=True))[0], x.cpu() @ expected.T) < 1e-3
    with pytest.raises(UserError, match="w has neighbouring weights that differ by 60"):
        load_steps_of(4.01, "token_embd", "output")
    embedding, expected = load_steps_of(4000, "token_embd")
    assert relative_error(embedding.lookup(torch.arange(16, dtype=torch.int32, device=gpu.device), 0), expected) < 1e-3
