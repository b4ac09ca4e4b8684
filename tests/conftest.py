"""Kernel tests run on the card when there is one, and in the emulator otherwise."""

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
