"""The down projection's input has room for 1e6 in every path, keeps small values, and is counted when it clips."""

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from htserve.layers.glu import GLUS
from htserve.layers.quantization.gguf import Activations
from htserve.runtime.saturation import POLL_STEPS, Saturation
from htserve.specs.span import Span
from tests.builders import writer
from tests.builders.synthetic import build_quick
from tests.comparing import relative_error
from tests.driving import Driver
from tests.layers.quantization.matrices import random_rows, random_weights
from tests.layers.quantization.test_stacks import Layer

GAIN = 315


@pytest.mark.parametrize("peak", [0.03, 1e6])
@pytest.mark.parametrize(("n_tokens", "path"), [(3, "tiled"), (35, "tiled"), (35, "cublas"), (35, "half sums")])
def test_a_dense_ffn(gpu, tmp_path, n_tokens, path, peak):
    (tmp_path / "down").mkdir()
    first, (gate, up) = random_weights(tmp_path, gpu, [("Q4_K", 256), ("Q6_K", 256)], 512)
    second, (down,) = random_weights(tmp_path / "down", gpu, [("F16", 96)], 256)
    x = random_rows(None, n_tokens, 512)
    for _ in range(8):  # the gate's result grows about as the square of its input
        x = (x * (peak / (silu(x @ gate.T) * (x @ up.T)).abs().max()) ** 0.5).half().float()
    expected = (silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)) @ down.double().T

    linear, saturation = second.linear("w"), Saturation(gpu)
    linear.half_sums = path == "half sums"
    hidden = first.linear("w").gated(Activations.of(gpu, x.to(gpu.device), path == "tiled"))
    assert hidden.to_float().abs().max().item() == pytest.approx(peak, rel=0.03)
    assert relative_error(linear.product(hidden), expected) < 3e-3
    assert saturation.poll(idle=True) == 0


def test_experts(gpu, tmp_path):
    layer, saturation = Layer(tmp_path, gpu, ["F16"] * 6, 288, 160, 96, Span(0, 6)), Saturation(gpu)
    x, choices = layer.inputs(4)
    large, ffns = x.clone(), [*layer.routed.values(), *layer.shared.values()]
    while max((silu(large @ gate.float().T) * (large @ up.float().T)).abs().max() for gate, up, *_ in ffns) < 2.5e5:
        large *= 2
    for experts in layer.direct, layer.grouped:
        assert relative_error(layer.run(experts, large, choices, True), layer.expected(large, choices)) < 3e-3
        assert saturation.poll(idle=True) == 0
        layer.run(experts, 8 * large, choices, True)
        assert saturation.poll(idle=True) > 0


@pytest.mark.parametrize(("n_tokens", "tiled"), [(3, True), (35, True), (35, False)])
def test_each_clipped_value_is_counted_once(gpu, tmp_path, n_tokens, tiled):
    weights, _ = random_weights(tmp_path, gpu, [("Q4_K", 256), ("Q6_K", 256)], 512)
    rows, saturation = 200 * random_rows(gpu, n_tokens, 512), Saturation(gpu)
    rows[0, :2] = torch.tensor([-1e5, 7e4])
    x = Activations.of(gpu, rows, tiled)
    assert saturation.poll(idle=True) == 2
    n_clipped = (weights.linear("w").gated(x).to_float().abs() == 16 * 65504).sum()
    assert n_clipped > 0 and saturation.poll(idle=True) == pytest.approx(n_clipped.item(), abs=2)


def test_a_busy_rank_reports_within_a_few_steps(gpu):
    saturation = Saturation(gpu)
    gpu.n_saturated += 5
    counts = [saturation.poll(idle=False) for _ in range(POLL_STEPS)]
    gpu.n_saturated.item()  # waits for the copy
    assert sum(counts) + saturation.poll(idle=False) == 5


def with_outliers(path, monkeypatch, gain):
    """One channel of the first FFN's gate and up grows by `gain`, and its column of down shrinks."""

    def add_tensor(file, name, values, type, add=writer.add_tensor):
        if name in ("blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"):
            values[0] = gain * np.resize([1, -1], values.shape[1]) / np.sqrt(values.shape[1])
        elif name == "blk.0.ffn_down.weight":
            values[:, 0], type = np.sign(values[:, 0]) / 4096, "F16"
        add(file, name, values, type)

    monkeypatch.setattr(writer, "add_tensor", add_tensor)
    return build_quick(path, mtp=False)


@pytest.mark.slow
def test_a_model_with_outliers_of_1e6_matches_fp32(gpu, tmp_path, monkeypatch):
    path, prompt, peaks = with_outliers(tmp_path / "model.gguf", monkeypatch, GAIN), list(range(300, 460)), []
    monkeypatch.setitem(GLUS, "swiglu", lambda gate, up: peaks.append(y := silu(gate) * up) or y)
    twin, kernels, saturation = Driver(path), Driver(path, gpu), Saturation(gpu)
    for tokens in prompt, prompt[:-41:-1]:  # through cuBLAS, then tiled
        expected, got = (driver.generate(tokens, 6, top_logprobs=0) for driver in (twin, kernels))
        assert got.tokens == expected.tokens
        assert got.chosen == pytest.approx(expected.chosen, abs=0.02)
    assert 9e5 < max(y.abs().max() for y in peaks) < 1.04e6 and saturation.poll(idle=True) == 0
