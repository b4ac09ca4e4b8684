"""The same expectations hold on a card and in the emulator, which is what makes the emulator worth trusting."""

from pathlib import Path

import numpy as np
import pytest
import torch

from htserve.cuda import Long

SOURCE = Path(__file__).with_name("primitives.cu")


@pytest.fixture
def kernel(gpu):
    torch.manual_seed(0)
    return lambda name, step=1: gpu.kernel(SOURCE, name, STEP=step)


def test_arguments_arrive(gpu, kernel):
    out = torch.zeros(5, dtype=torch.int64, device=gpu.device)
    kernel("echo")((1,), 1, out, None, -(2**31), Long(-(2**40)), 1.5, True)
    assert out.tolist() == [1, -(2**31), -(2**40), 0x3FC00000, 1]


def test_wrong_arguments_are_refused(gpu, kernel):
    out = torch.zeros(5, dtype=torch.int64, device=gpu.device)
    with pytest.raises(OverflowError, match="use Long"):
        kernel("echo")((1,), 1, out, None, 2**31, Long(0), 0.0, 0)
    for arguments in [(0, 0, 0.0, 0), (0, Long(0), 0.0), (0, Long(0), 0.0, 0, 0), (0, Long(0), "0", 0)]:
        with pytest.raises(TypeError):
            kernel("echo")((1,), 1, out, None, *arguments)


def test_grids_and_macros(gpu, kernel):
    counters = torch.zeros(2 * 3 * 4 * 40, dtype=torch.int32, device=gpu.device)
    assert kernel("count_up", 10) is kernel("count_up", 10)
    kernel("count_up", 10)((2, 3, 4), 40, counters)
    kernel("count_up")((24,), 40, counters)
    kernel("count_up")((24, 0), 40, counters)
    assert counters.unique().tolist() == [11]


def test_half_arithmetic_rounds_once(gpu, kernel):
    a, b, c = (torch.randn(3, 2**17) * 4 ** torch.randn(3, 2**17)).clamp(-200, 200).half()
    out = torch.empty(2**16, 3, 2, dtype=torch.half, device=gpu.device)
    kernel("halves")((256,), 256, *(v.to(gpu.device) for v in (a, b, c)), out)
    a, b, c = (v.double().numpy().reshape(-1, 2) for v in (a, b, c))
    assert np.array_equal(out.cpu().numpy(), np.stack([a - b, a * b, a * b + c], 1).astype(np.float16))


def test_conversions_saturate(gpu, kernel):
    values = torch.tensor([[1e9, -torch.inf, 65520, 0], [0.1, -3, 1e-7, 0]], device=gpu.device)
    expected = values.clamp(-65504, 65504).half().float()
    expected[:, 3] = -torch.inf
    kernel("round_trip")((1,), 2, values)
    assert torch.equal(values, expected)


@pytest.mark.parametrize("n_rows", [16, 11])
def test_tensor_cores(gpu, kernel, n_rows):
    a, b = torch.randint(-9, 9, (2, 16, 16)).half().to(gpu.device)
    c = torch.empty(16, 16, device=gpu.device)
    kernel("multiply")((1,), 32, a, b, c, n_rows, shared_bytes=512)
    assert torch.equal(c, a[:, :n_rows].float() @ b[:n_rows].float())


def test_reductions_with_warps_that_leave_early(gpu, kernel):
    values = torch.randint(-1000, 1000, (3, 96), dtype=torch.int32).to(gpu.device)
    out = torch.zeros(3, 3, dtype=torch.int32, device=gpu.device)
    kernel("summarize")((3,), 256, values, out, 96)
    assert out.T.tolist() == [values.sum(1).tolist(), values.amax(1).tolist(), (values > 0).sum(1).tolist()]


def test_shuffles(gpu, kernel):
    out = torch.zeros(64, 3, dtype=torch.int64, device=gpu.device)
    kernel("shuffles")((1,), 64, out)
    assert out.tolist() == [[i // 32 * 32 + 7, i ^ 9, i - 3 * (i % 32 >= 3)] for i in range(64)]


def test_shared_memory_up_to_the_limit(gpu, kernel):
    n_bytes = gpu.target.shared_bytes - 256
    values = torch.arange(n_bytes // 4, dtype=torch.int32, device=gpu.device)
    kernel("reverse")((1,), 128, values, len(values), shared_bytes=n_bytes - 4096)
    assert values.tolist() == list(reversed(range(len(values))))
    with pytest.raises(ValueError, match="shared memory"):
        kernel("reverse")((1,), 128, values, len(values), shared_bytes=gpu.target.shared_bytes - 4000)


@pytest.mark.gpu
def test_launches_keep_their_order_in_a_graph(gpu, kernel):
    counters = torch.zeros(256, dtype=torch.int32, device=gpu.device)
    count_up = kernel("count_up")
    gpu.finish()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(5):
            count_up((2,), 128, counters)
            count_up((2,), 128, counters)
            counters *= 2
    graph.replay()
    assert counters.unique().tolist() == [124]
