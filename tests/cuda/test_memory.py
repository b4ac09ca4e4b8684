import resource
from pathlib import Path

import pytest
import torch

from htserve.cuda.memory import OutOfMemory, Region

SIZE = 64 << 20


def bytes_in_use(device):
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.whole_card
def test_memory_is_handed_back_and_views_survive(gpu):
    region = Region(SIZE + 4, gpu.device)
    view = region.tensor.view(torch.int32)
    for _ in range(3):
        assert not view.any()
        view.fill_(7)
        assert region.tensor[-4:].tolist() == [7, 0, 0, 0]
        before = bytes_in_use(gpu.device)
        region.release()
        assert before - bytes_in_use(gpu.device) > 0.9 * SIZE
        region.acquire()


@pytest.mark.whole_card
def test_a_region_comes_back_in_part_and_then_whole(gpu):
    region = Region(4 * SIZE, gpu.device)
    for n_bytes in SIZE + 4, 4 * SIZE:
        region.tensor[:SIZE].fill_(7)
        region.release()
        before = bytes_in_use(gpu.device)
        region.acquire(n_bytes)
        assert 0.9 * n_bytes < bytes_in_use(gpu.device) - before < n_bytes + SIZE
        assert region.tensor[:n_bytes].max().item() == 0


def test_an_empty_region(gpu):
    region = Region(0, gpu.device)
    region.release()
    region.acquire()
    assert region.tensor.shape == (0,)


@pytest.mark.gpu
@pytest.mark.whole_card
def test_a_graph_survives_and_a_full_card_is_explained(gpu):
    region = Region(SIZE, gpu.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        region.tensor.add_(3)
    region.release()
    with pytest.raises(OutOfMemory, match="Another program holds"):
        Region(torch.cuda.mem_get_info()[1] + SIZE, gpu.device)
    region.acquire()
    graph.replay()
    assert region.tensor[:: 1 << 16].unique().tolist() == [3]
