import functools

import numpy as np
import pytest
import torch

from htserve.cuda.staging import StagingRing, Transfer, sender

BUFFER_BYTES = 1000


def test_bytes_go_many_times_round_the_ring_and_back(gpu):
    ring = StagingRing(gpu.device, BUFFER_BYTES)
    source = np.random.default_rng(0).integers(0, 256, 70_001, np.uint8)
    on_device, returned = torch.zeros(len(source), dtype=torch.uint8, device=gpu.device), np.zeros_like(source)
    pieces = [slice(start, start + BUFFER_BYTES) for start in range(0, len(source), BUFFER_BYTES)]

    def fetch(piece, staged):
        staged.copy_(on_device[piece], non_blocking=True)

    ring.upload(
        Transfer(len(source[piece]), functools.partial(np.copyto, src=source[piece]), sender(on_device[piece]))
        for piece in pieces
    )
    assert np.array_equal(on_device.cpu().numpy(), source)
    ring.download(
        Transfer(len(source[piece]), functools.partial(np.copyto, returned[piece]), functools.partial(fetch, piece))
        for piece in pieces
    )
    assert np.array_equal(returned, source)


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_what_a_thread_raises_reaches_the_caller(gpu, direction):
    def fail(staged):
        raise EOFError

    with pytest.raises(EOFError):
        getattr(StagingRing(gpu.device, BUFFER_BYTES), direction)([Transfer(10, fail, lambda staged: None)])
