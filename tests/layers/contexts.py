"""A layer's surroundings without a model around it: a twin's context and a kernel's, which start out equal."""

import msgspec
import torch

from htserve.layers.batch import Batch, SeqSpan
from tests.builders.synthetic import build_quick
from tests.driving import load_context, plan_for


def context_pair(folder, gpu, shape, rank_changes=None, **options):
    path = build_quick(folder / "model.gguf", n_embd=32, ffn=32, **shape)
    contexts = []
    for device in None, gpu:
        plan = plan_for(path, device, **{"speculative_algorithm": "mtp", "speculative_num_steps": 7} | options)
        ranks = (msgspec.structs.replace(plan.ranks[0], **rank_changes or {}),)
        contexts.append(load_context(path, msgspec.structs.replace(plan, ranks=ranks), device))
    return contexts


def mixer_of(ctx, index):
    return ctx.target.blocks[index].mixer.operator


def batch_of(ctx, spans, width=None):
    """spans: (req_index, position, live rows). With a `width` they are verify windows, and otherwise prefill chunks."""
    seqs, n_rows = [], 0
    for req_index, position, n_live in spans:
        seqs.append(SeqSpan(n_rows, width or n_live, n_live, position, req_index, req_index))
        n_rows += seqs[-1].n_rows
    tokens = ctx.requests.upload([0] * n_rows)
    lengths = tuple(seq.n_rows for seq in seqs)
    positions = ctx.requests.upload([seq.position + row for seq in seqs for row in range(seq.n_rows)])
    return Batch(tokens, positions, ctx.requests.upload(seqs), max(lengths), bool(width), bool(width), lengths=lengths)


def live_rows(batch):
    return torch.cat([torch.arange(seq.first_row, seq.first_row + seq.n_live) for seq in batch.host_seqs])
