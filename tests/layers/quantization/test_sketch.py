"""A head's sketch, against the exact product with the gguf package's weights."""

import pytest
import torch

from htserve.layers.quantization.gguf import sketch as sketching
from tests.layers.quantization.matrices import random_rows, random_weights
from tests.tiers import slow_except

N_ROWS = 16 * 130 - 5  # the last piece, lot and tile are all short


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"MIN_HEAD_BYTES": 0, "PIECE_HEIGHT": 48, "LOTS": 4, "PICKS": 4, "LEAST_PICKS": 2}.items():
        monkeypatch.setattr(sketching, name, value)


@pytest.mark.parametrize(("type", "n_columns"), slow_except([("Q6_K", 256), ("Q8_0", 1120)], ("Q6_K", 256)))
def test_it_finds_each_tokens_best_tile(gpu, tmp_path, type, n_columns):
    """Each token leans towards a row, as a model's does, and one has an outlier. They pick 8 of 130 tiles each."""
    weights, (matrix,) = random_weights(tmp_path, gpu, [(type, N_ROWS)], n_columns)
    sketch, wanted = weights.sketch("w", 1 << 30), torch.tensor([0, 47 * 16 + 9, 48 * 16, 1000, N_ROWS - 1])
    rows = random_rows(None, 5, n_columns) + 24 * torch.nn.functional.normalize(matrix[wanted])
    rows[3, 7] = 24
    assert (rows @ matrix.T).argmax(1).tolist() == wanted.tolist()
    for _ in range(2):
        sketch.draw()
        tiles = sketch.best_tiles(rows.to(gpu.device)).view(5, -1).tolist()
        assert all(row // 16 in own and len(set(own)) == 8 for row, own in zip(wanted.tolist(), tiles, strict=True))
        sketch.erase()


@pytest.mark.slow
def test_it_ranks_tiles_nearly_as_the_matrix_does(gpu, tmp_path):
    """Two bits leave a correlation of 0.94, and so about three quarters of the best eighth. Chance leaves an eighth."""
    weights, (matrix,) = random_weights(tmp_path, gpu, [("F16", 16 * 128)], 512)
    sketch, rows, n_found = weights.sketch("w", 1 << 30), random_rows(None, 8, 512), 0
    sketch.draw()
    for row in rows:
        best = (matrix @ row).view(32, 4, 16).amax(2).topk(4, dim=0).indices * 4 + torch.arange(4)
        n_found += len({*best.flatten().tolist()} & {*sketch.best_tiles(row[None].to(gpu.device)).tolist()})
    assert n_found > 0.6 * 8 * 16


def test_padding_picks_tiles_that_exist(gpu, tmp_path):
    weights, _ = random_weights(tmp_path, gpu, [("Q8_0", 16 * 9)], 256)
    sketch = weights.sketch("w", 1 << 30)
    sketch.draw()
    tiles = sketch.best_tiles(torch.tensor([[torch.nan], [0]], device=gpu.device).repeat(1, 256))
    assert tiles.min() >= 0 and tiles.max() < 9


def test_there_is_none_that_would_not_pay_or_fit(gpu, tmp_path):
    (tmp_path / "q2").mkdir()
    assert not random_weights(tmp_path / "q2", gpu, [("Q2_K", 64)], 256)[0].sketch("w", 1 << 30)
    weights, _ = random_weights(tmp_path, gpu, [("Q8_0", 64)], 256)
    assert not weights.sketch("w", 64 * (64 + 4) - 1) and weights.sketch("w", 64 * (64 + 4))
