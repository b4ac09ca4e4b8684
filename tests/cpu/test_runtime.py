"""The compiler, the threads and the tape."""

import time
from pathlib import Path

import pytest
import torch

from htserve.checkpoint.blocks import BLOCKS, NEWER_BLOCKS, SCALED_BLOCKS
from htserve.cpu.compiler import INSTRUCTION_SETS, shared_library, usable_instruction_sets
from htserve.cuda.compiler import PACKAGE_ROOT, Unit
from htserve.layers.cpu.glu import gated_unit
from htserve.layers.glu import GLUS
from htserve.layers.quantization.gguf.panels import formats


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in INSTRUCTION_SETS if name not in usable_instruction_sets()])
def test_everything_compiles_for_the_processors_that_this_is_not(target):
    units = [Unit(source, ()) for source in PACKAGE_ROOT.rglob("*.cpp") if source != formats.SOURCE]
    types = (BLOCKS | NEWER_BLOCKS | SCALED_BLOCKS).keys() - {"F8_E4M3"}  # which is always held scaled
    units += [Unit(formats.SOURCE, tuple(formats.type_macros(type).items())) for type in types]
    for unit in units:
        assert shared_library(unit, INSTRUCTION_SETS[target]).read_bytes().startswith(b"\x7fELF")


def test_idle_threads_sleep(use_cpu):
    def n_running():
        return sum(") R " in stat.read_text() for stat in Path("/proc/self/task").glob("*/stat"))

    unit, x = gated_unit(use_cpu(n_threads=4), "swiglu"), torch.randn(64, 4096)
    for _ in range(2):  # and wake again
        assert torch.allclose(unit(x, x), GLUS["swiglu"](x, x), atol=1e-6)
        deadline = time.monotonic() + 60
        while n_running() > 1:
            assert time.monotonic() < deadline, "a thread still spins"
            time.sleep(0.01)


def test_a_kernel_refuses_a_tensor_that_it_would_misread(use_cpu):
    unit, x = gated_unit(use_cpu(), "swiglu"), torch.randn(32, 32)
    for wrong in x.T, x.double(), x[None]:
        with pytest.raises(TypeError, match="swiglu cannot take"):
            unit(x, wrong)


def test_a_tape_replays_kernels_and_torch_operations_in_their_order(use_cpu):
    cpu = use_cpu()
    unit, x, order = gated_unit(cpu, "swiglu"), torch.randn(3, 64), torch.tensor([2, 0, 1])

    def forward():
        y = unit(*x.chunk(2, 1))
        for _ in range(3):
            y = unit(y.mul_(0.5), torch.cat([y[order, :16], torch.zeros(3, 16) + 1], 1))
            y[:, 0] = x[:, 1]
        return unit(unit(unit(y, y), y), y)

    with cpu.recording() as tape:
        result = forward()
    for _ in range(2):
        x.normal_(), order.copy_(order.roll(1))
        tape.replay()
        assert torch.equal(result, forward())


@pytest.mark.parametrize(
    "read",
    [int, bool, torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero, lambda i: torch.ones(5)[i], lambda i: i[i > 0]],
)
def test_a_pass_that_depends_on_values_is_not_replayed(use_cpu, read):
    index = torch.tensor(2)
    with use_cpu().recording() as tape:
        read(index)
    assert tape.obstacle
