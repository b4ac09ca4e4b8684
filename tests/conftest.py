"""Kernel tests run on the card when there is one, and in the emulator otherwise."""

import functools

import pytest


def has_card():
    import torch  # slow, and most tests do without

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_card():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def gpu():
    from htserve.cuda import Gpu
    from tests.emulator import EmulatedGpu

    return Gpu() if has_card() else EmulatedGpu()


@pytest.fixture(scope="session")
def header(tmp_path_factory):
    """Opens a sparse file of the 27B, or of another `shape`."""
    from htserve.checkpoint import open_checkpoint
    from tests.builders.synthetic import build_header

    @functools.cache
    def opened(**arguments):
        return open_checkpoint(build_header(tmp_path_factory.mktemp("header") / "model.gguf", **arguments))

    return opened
