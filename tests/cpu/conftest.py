import functools

import pytest

from htserve.cpu import Cpu
from htserve.cpu.compiler import usable_instruction_sets

BEST, *OTHERS = usable_instruction_sets()
new_cpu = functools.cache(Cpu)  # its threads last as long as the process


@pytest.fixture
def use_cpu(monkeypatch):
    """Has the weights that are loaded from now on use this instruction set and so many threads."""

    def use(target=BEST, n_threads=3):
        for module in "weights", "loading":
            monkeypatch.setattr(
                f"htserve.layers.quantization.gguf.{module}.this_cpu", lambda: new_cpu(target, n_threads)
            )
        return new_cpu(target, n_threads)

    return use


@pytest.fixture(params=[BEST, *(pytest.param(target, marks=pytest.mark.slow) for target in OTHERS)])
def cpu(request, use_cpu):
    """Each instruction set that this machine has."""
    return use_cpu(request.param)
