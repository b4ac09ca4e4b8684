import pytest
import torch

from htserve.cuda.staging import StagingRing


def test_a_tensor_goes_to_a_file_and_back(gpu, tmp_path):
    ring = StagingRing(gpu.device, slot_bytes=1000)
    source = torch.randint(0, 256, (70_001,), dtype=torch.uint8, device=gpu.device)
    target = torch.zeros_like(source)
    with (tmp_path / "bytes").open("w+b") as file:
        ring.write_file(file, 5, source)
        assert file.read() == bytes(5) + source.cpu().numpy().tobytes()
        ring.read_file(file, 5, target)
        assert torch.equal(target, source)
        with pytest.raises(EOFError):
            ring.read_file(file, 6, target)
