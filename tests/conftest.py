"""The tiers, and how workers share the machine. Kernels run on the card, or in the emulator if there is none."""

import fcntl
import functools
import gc
import os
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # there is a worker for each core already
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def has_card():
    import torch  # slow, and most tests do without

    return torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tier too")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch, transformers and the clients leave a million objects, which every full garbage collection would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A readers-writer lock among the workers, held from a test's first fixture to its last teardown."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return (yield)
    folder = Path(item.config.getoption("basetemp")).parent  # each worker's own is in the run's
    alone = item.get_closest_marker("whole_card") and has_card()
    with (folder / "turnstile.lock").open("w") as turnstile, (folder / "card.lock").open("w") as card:
        fcntl.flock(turnstile, fcntl.LOCK_EX)  # no test starts while one is waiting for the whole card
        fcntl.flock(card, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(turnstile, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(card, fcntl.LOCK_UN)  # closing would leave it with any child that was forked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_card():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def gpu():
    from htserve.cuda import Gpu
    from tests.emulator import EmulatedGpu

    return Gpu() if has_card() else EmulatedGpu()


@pytest.fixture(scope="session")
def turing(gpu):
    """The same device, with the blocking that 64 KB of shared memory allows."""
    from htserve.cuda.target import ARCH_VARIABLE

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ARCH_VARIABLE, "sm_75")
        return type(gpu)()


@pytest.fixture(scope="session")
def header(tmp_path_factory):
    """Opens a sparse file of the 27B, or of another `shape`."""
    from htserve.checkpoint import open_checkpoint
    from tests.builders.synthetic import build_header

    @functools.cache
    def opened(**arguments):
        return open_checkpoint(build_header(tmp_path_factory.mktemp("header") / "model.gguf", **arguments))

    return opened
