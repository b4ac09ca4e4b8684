"""The emulator and the compile check catch what a card would punish."""

from pathlib import Path

import pytest
import torch

from tests.emulator import CONSUMER_ARCHS, CompilingGpu, EmulatedGpu, KernelFault

SOURCE = Path(__file__).with_name("faults.cu")


def run(gpu, fault, threads=64, shared_bytes=256):
    out = torch.ones(64)
    gpu.kernel(SOURCE, "faulty", FAULT=fault)((1,), threads, out, 0, shared_bytes=shared_bytes)
    return out


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (1, "no thread called wait_for_previous_kernel"),
        (2, r"misaligned access at .*faults.cu:\d+"),
        (3, "never completes"),
        (4, "out of bounds"),
        (5, "beyond the dynamic shared memory"),
        (6, "unmapped memory"),
        (7, "lacks a lane"),
    ],
)
def test_a_fault_is_named_and_the_next_launch_is_sound(fault, reason):
    gpu = EmulatedGpu()
    with pytest.raises(KernelFault, match=reason):
        run(gpu, fault)
    assert run(gpu, 0).unique().tolist() == [33]


@pytest.mark.parametrize("fault", [8, 9])
def test_a_missing_wait_reads_poison(fault):
    assert run(EmulatedGpu(), fault).isnan().any()


@pytest.mark.parametrize("arch", CONSUMER_ARCHS)
def test_the_compile_check_holds_launches_to_the_card(arch):
    gpu, limit = CompilingGpu(arch), 65536 if arch == "sm_75" else 101376
    assert run(gpu, 0, shared_bytes=limit - 256).unique().tolist() == [1]
    with pytest.raises(ValueError, match="shared memory"):
        run(gpu, 0, shared_bytes=limit - 255)
    with pytest.raises(ValueError, match="can run 64"):
        run(gpu, 0, threads=96)
