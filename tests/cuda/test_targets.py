"""An older architecture's kernels: what they are made of, and their smaller blocking against the twins."""

from pathlib import Path

import pytest
import torch

from htserve.cuda.compiler import PACKAGE_ROOT, Unit, cubin_through_ptx, ptx
from htserve.cuda.target import ARCH_VARIABLE, Target, target_for
from htserve.errors import UserError
from htserve.specs.span import Span
from tests.comparing import relative_error
from tests.emulator import CompilingGpu
from tests.emulator.compiling import CompiledFunction
from tests.layers import test_attention
from tests.layers.contexts import batch_of, context_pair
from tests.layers.quantization import test_stacks

PRIMITIVES = Unit(Path(__file__).with_name("primitives.cu"), (("STEP", 1),))


def test_only_the_prelude_knows_the_architecture():
    assert [path.name for path in PACKAGE_ROOT.rglob("*.cu*") if "__CUDA_ARCH__" in path.read_text()] == ["prelude.cuh"]


@pytest.mark.parametrize(
    ("arch", "present", "absent"),
    [("sm_75", ["m16n8k8"], ["m16n8k16", "cp.async", "satfinite"]), ("sm_86", ["m16n8k16", "cp.async"], ["griddep"])],
)
def test_older_ptx_assembles_for_a_newer_card(arch, present, absent):
    text = ptx(PRIMITIVES, arch).decode()
    assert [word for word in present + absent if word in text] == present
    assert CompiledFunction(cubin_through_ptx(PRIMITIVES, arch, "sm_90"), "echo", (9, 0)).max_threads == 1024


@pytest.mark.parametrize("arch", ["sm_70", "sm_120", "75", "sm_"])
def test_an_architecture_that_cannot_run_is_refused(monkeypatch, arch):
    monkeypatch.setenv(ARCH_VARIABLE, arch)
    with pytest.raises(UserError, match="from sm_75 to sm_90"):
        target_for(Target((9, 0)))


@pytest.mark.parametrize(("kv_dtype", "share"), [("f16", None), ("q8_0", Span(5, 42))])
def test_attention_in_tiles_of_16(tmp_path, turing, kv_dtype, share):
    torch.manual_seed(0)
    shape, changes = test_attention.SHAPES["27b"], share and {"page_share": share}
    twin, kernel = map(test_attention.Layer, context_pair(tmp_path, turing, shape, changes, kv_cache_dtype=kv_dtype))
    for spans, width in ([(0, 0, 70), (1, 0, 3)], None), ([(0, 70, 8), (1, 3, 2), (0, 0, 0)], 8):
        inputs = twin.inputs(batch_of(twin.ctx, spans, width).n_rows)
        expected, got = (layer(inputs, batch_of(layer.ctx, spans, width)) for layer in (twin, kernel))
        assert relative_error(got, expected) < 3e-3


def test_experts_in_smaller_jobs(tmp_path, turing):
    layer = test_stacks.Layer(tmp_path, turing, test_stacks.MIXED, 288, 160, 0, Span(0, 6))
    layer.check(layer.grouped, 100, tiled=False)


@pytest.mark.slow
def test_experts_with_the_two_largest_grids_fit(tmp_path):
    layer = test_stacks.Layer(tmp_path, CompilingGpu("sm_75"), ["IQ1_S", "IQ2_S", "IQ2_S"] * 2, 256, 256, 0, Span(0, 6))
    layer.run(layer.grouped, *layer.inputs(2), tiled=False)
