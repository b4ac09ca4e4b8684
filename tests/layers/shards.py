"""A layer's surroundings without a model around it: a twin's shard and a kernel's, which start out equal."""

import msgspec
import torch

from htserve.layers.batch import Batch, Run
from tests.builders.synthetic import build_quick
from tests.driving import load_shard, plan_for


def shard_pair(folder, gpu, shape, rank_changes=None, **options):
    path = build_quick(folder / "model.gguf", n_embd=32, ffn=32, **shape)
    shards = []
    for device in None, gpu:
        plan = plan_for(path, device, speculative_algorithm="mtp", speculative_num_steps=7, **options)
        ranks = (msgspec.structs.replace(plan.ranks[0], **rank_changes or {}),)
        shards.append(load_shard(path, msgspec.structs.replace(plan, ranks=ranks), device))
    return shards


def batch_of(shard, spans, width=None):
    """spans: (seat, position, live rows). With a `width` they are verify windows, and otherwise prefill chunks."""
    runs, n_rows = [], 0
    for seat, position, n_live in spans:
        runs.append(Run(n_rows, width or n_live, n_live, position, seat, seat))
        n_rows += runs[-1].n_rows
    tokens = shard.seats.upload([0] * n_rows)
    widest = max(run.n_rows for run in runs)
    return Batch(tokens, shard.seats.upload(runs), widest, decoding=bool(width), tiled=bool(width))


def live_rows(batch):
    return torch.cat([torch.arange(run.first_row, run.first_row + run.n_live) for run in batch.host_runs])


def relative_error(got, expected):
    return ((got.cpu() - expected).norm() / expected.norm()).item()
