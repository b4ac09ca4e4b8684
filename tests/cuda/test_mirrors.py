"""Python lays out some of the kernels' structs again. It passes their sizes as macros, which the kernels assert."""

from unittest.mock import Mock

import pytest
import torch

from htserve.cuda.compiler import CompileError, Unit, cubin
from htserve.distributed.exchange import Exchange
from tests.builders.synthetic import build_quick
from tests.driving import Driver
from tests.emulator import EmulatedGpu

STRUCTS = ["SEQ_SPAN", "RECORD", "OUTCOME", "STATE", "CHOICE", "JOB", "SHARED", "EPOCHS"]


@pytest.fixture(scope="module")
def units(tmp_path_factory):
    """What a hybrid sparse model and an exchange ask to have compiled."""
    gpu, units = EmulatedGpu(), []
    start = gpu._start
    gpu._start = lambda unit, name: units.append(unit) or start(unit, name)
    Driver(build_quick(tmp_path_factory.mktemp("sparse") / "model.gguf", n_experts=8), gpu)
    Exchange(0, 3, Mock(words=torch.zeros(6)), gpu)
    return units


@pytest.mark.parametrize("struct", STRUCTS)
def test_a_size_that_differs_does_not_compile(units, struct):
    macro = f"{struct}_BYTES"
    unit = next(unit for unit in units if macro in dict(unit.macros))
    wrong = Unit(unit.source, tuple((name, value + 4 if name == macro else value) for name, value in unit.macros))
    with pytest.raises(CompileError, match=rf"static assertion failed\n.*{macro}"):
        cubin(wrong, "sm_86")
