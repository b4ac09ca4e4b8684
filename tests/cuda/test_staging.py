import pytest
import torch

from htserve.cuda import staging
from htserve.cuda.segments import Segments
from htserve.cuda.staging import Run, stream
from tests.cuda.lazy_driver import stand_in_for_a_missing_card

CARD, BUFFER_BYTES = 0, 1000


@pytest.fixture(autouse=True)
def card(monkeypatch):
    stand_in_for_a_missing_card(monkeypatch)


def test_bytes_go_through_few_buffers_to_the_card_and_the_host_and_back(gpu):
    source = torch.randint(256, (70_001,), dtype=torch.uint8).numpy().tobytes()
    on_card, on_host = torch.zeros(50_500, dtype=torch.uint8, device=gpu.device), torch.zeros(19_501, dtype=torch.uint8)
    place, returned = Segments([on_card[:300], on_host, on_card[300:]], gpu.device), bytearray(len(source))

    def runs(start):
        host = range(on_host.data_ptr(), on_host.data_ptr() + len(on_host))
        return [run._replace(is_on_card=run.address not in host) for run in place.runs(start, start + BUFFER_BYTES)]

    def upload(buffer, start):
        buffer.memory[: len(source) - start] = source[start : start + BUFFER_BYTES]
        buffer.send(runs(start))

    def download(buffer, start):
        buffer.fetch(runs(start))
        returned[start : start + BUFFER_BYTES] = buffer.memory[: len(source) - start]

    for work in upload, download:
        stream(CARD, range(0, len(source), BUFFER_BYTES), work, BUFFER_BYTES, n_threads=3)
    assert b"".join(tensor.cpu().numpy().tobytes() for tensor in place.tensors) == source == returned
    assert len(staging._pinned[CARD]) <= 3


def test_a_buffer_is_reused_only_once_its_queued_copy_has_ended(gpu):
    target = torch.zeros(20, BUFFER_BYTES, dtype=torch.uint8, device=gpu.device)

    def upload(buffer, row):
        buffer.memory[:] = bytes([row + 1]) * BUFFER_BYTES
        buffer.queue(Run(target[row].data_ptr(), BUFFER_BYTES, is_on_card=True))
        if row == 9:
            raise EOFError
        buffer.wait()

    with pytest.raises(EOFError):
        stream(CARD, range(10), upload, BUFFER_BYTES, n_threads=1)
    stream(CARD, range(10, 20), upload, BUFFER_BYTES, n_threads=1)
    assert target.tolist() == [[row + 1] * BUFFER_BYTES for row in range(20)]


def test_a_buffer_that_is_too_small_is_freed_and_a_larger_one_serves_again(monkeypatch):
    sizes, freed, free = [], [], staging.driver.cuMemFreeHost
    monkeypatch.setattr(staging.driver, "cuMemFreeHost", lambda address: freed.append(free(address)))
    for n_bytes in 1000, 5000, 1000:
        stream(CARD, [0], lambda buffer, job: sizes.append(len(buffer.memory)), n_bytes)
    assert sizes == [1000, 5000, 5000] and freed == [(0,)]


def test_what_a_thread_raises_ends_the_work_and_reaches_the_caller():
    begun = []

    def fail_once(buffer, job):
        begun.append(job)
        if job == 0:
            raise EOFError

    with pytest.raises(EOFError):
        stream(CARD, range(1_000_000), fail_once, BUFFER_BYTES, n_threads=2)
    assert len(begun) < 1_000_000
