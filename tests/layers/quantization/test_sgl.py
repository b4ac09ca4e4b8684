import pytest
import torch
from torch.nn.functional import silu

from htserve.checkpoint import open_checkpoint
from htserve.checkpoint.blocks import BLOCKS
from htserve.errors import UserError
from htserve.layers.quantization.gguf import Activations
from htserve.planning import Options, make_plan, parse_cards, sgl
from tests.builders.synthetic import Shape, build_header
from tests.comparing import relative_error
from tests.layers.quantization.matrices import random_rows, random_weights


@pytest.mark.gpu
@pytest.mark.parametrize("type", sorted(BLOCKS.keys() - sgl.UNREADABLE))
def test_sgl_kernel_matches_the_gguf_package(gpu, tmp_path, type):
    pytest.importorskip("sgl_kernel")
    n_columns = 512 if BLOCKS[type].size == 256 else 576
    weights, (matrix,) = random_weights(tmp_path, gpu, [(type, 37)], n_columns, repacked=False)
    linear, x = weights.linear("w"), random_rows(gpu, 3, n_columns)
    expected = x.cpu().double() @ matrix.double().T
    ids = torch.tensor([2, 0, 40], dtype=torch.int32, device=gpu.device)
    assert relative_error(linear.dequantize(), matrix) < 2e-3
    assert relative_error(linear.lookup(ids, 0), torch.stack([matrix[2], matrix[0], 0 * matrix[0]])) < 2e-3
    assert relative_error(linear(Activations.of(gpu, x, tiled=False))[0], expected) < 2e-3
    assert relative_error(linear(Activations.of(gpu, x, tiled=True))[0], expected) < 2e-2
    assert relative_error(linear.select(ids[:1], Activations.of(gpu, x, tiled=True))[:, :5], expected[:, 32:]) < 3e-2


@pytest.mark.gpu
def test_sgl_kernel_gates(gpu, tmp_path):
    pytest.importorskip("sgl_kernel")
    weights, (gate, up) = random_weights(tmp_path, gpu, [("Q4_K", 41), ("F16", 41)], 512, repacked=False)
    x = random_rows(gpu, 3, 512)
    y = weights.linear("w").gated(Activations.of(gpu, x, tiled=True)).to_float()
    assert relative_error(y, silu(x.cpu() @ gate.T) * (x.cpu() @ up.T)) < 2e-2


def test_blocks_stay_in_their_order(gpu, tmp_path):
    weights, _ = random_weights(tmp_path, gpu, [("Q8_0", 37)], 96, repacked=False)
    assert weights.buffer[: 37 * 102].cpu().numpy().tobytes() in (tmp_path / "matrix.gguf").read_bytes()


def test_a_plan_for_sgl_kernel(tmp_path, monkeypatch):
    def plan(**shape):
        path = build_header(tmp_path / f"{len(shape)}.gguf", Shape(n_embd=256, **shape))
        return make_plan(open_checkpoint(path), parse_cards("RTX 3090"), Options(gguf_kernels="sgl"))

    monkeypatch.setattr(sgl, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[sgl\]'"):
        plan()
    monkeypatch.setattr(sgl, "find_spec", lambda name: name)
    assert not plan().ranks[0].layout.repacked
    with pytest.raises(UserError, match="a stack of matrices"):
        plan(n_experts=8)
