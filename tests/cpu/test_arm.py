"""The matmul's ARM code under QEMU. These types use every instruction that is particular to it."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from htserve.cpu.compiler import INSTRUCTION_SETS, zig
from htserve.cuda.compiler import PACKAGE_ROOT, Unit
from htserve.layers.quantization.gguf.panels.formats import type_macros
from tests.cpu.test_panels import as_seen_by, assert_close, panels_of
from tests.layers.quantization.matrices import random_rows

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")]


@pytest.mark.parametrize("type", ["Q4_K", "Q8_0", "IQ2_XS", "F16"])
@pytest.mark.parametrize("target", ["neon", "neon-dotprod"])
def test_products_match_the_gguf_package(tmp_path, target, type):
    (weights, (matrix,)), rows = panels_of(tmp_path, [(type, 16)], 512), random_rows(None, 3, 512)
    unit = Unit(Path(__file__).with_name("arm.cpp"), (*type_macros(type).items(), ("COLUMNS_READ", 512)))
    code, program, data = (tmp_path / name for name in ("arm.o", "arm", "data"))
    zig(
        "clang",
        *INSTRUCTION_SETS[target].clang_options,
        f"-I{PACKAGE_ROOT}",
        *unit.definitions,
        "-c",
        unit.source,
        "-o",
        code,
    )
    zig("ld.lld", code, "-o", program)
    data.write_bytes(weights.buffer.numpy().tobytes() + rows.numpy().tobytes())
    with data.open("rb") as file:
        output = subprocess.check_output(["qemu-aarch64", program], stdin=file)
    sums = torch.frombuffer(bytearray(output), dtype=torch.float32).view(4, 16)
    assert_close(sums[:3], as_seen_by(type, rows) @ matrix.double().T)
    assert torch.equal(sums[3], sums[0])
