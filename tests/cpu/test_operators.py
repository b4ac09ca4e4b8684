"""The CPU's kernels against their twins, and against themselves in other batches."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from htserve.layers.batch import Batch
from htserve.layers.cpu import known
from htserve.layers.cpu.sampler import CpuDraw
from htserve.layers.moe.router import Chooser
from htserve.layers.requests import RECORD
from htserve.layers.sampler import draw
from htserve.specs.span import Span
from tests.builders import synthetic
from tests.comparing import max_error, relative_error
from tests.driving import ON_CPU, load_context, plan_for
from tests.layers import test_attention as attention
from tests.layers import test_gdn as gdn
from tests.layers import test_router as router
from tests.layers.contexts import batch_of


def twin_and_kernel(folder, shape, rank_changes=None, **options):
    torch.manual_seed(0)
    path = synthetic.build_quick(folder / "model.gguf", n_embd=32, ffn=32, **shape)
    for kernels in {}, ON_CPU:
        plan = plan_for(path, speculative_algorithm="mtp", speculative_num_steps=7, **kernels, **options)
        yield load_context(path, replace(plan, ranks=(replace(plan.ranks[0], **rank_changes or {}),)))


@pytest.mark.parametrize(
    ("shape", "kv_dtype", "share", "changes"),
    [
        ("27b", "f16", None, {}),
        ("gemma", "q8_0", None, {"window": 20}),
        ("smol", "q8_0", Span(5, 42), {}),
        ("ungrouped", "f16", Span(63, 64), {}),
        ("least", "q4_0", Span(7, 39), {}),
        ("smol", "f16", None, {"window": 37, "lends_kv": True}),
    ],
)
def test_attention_matches_its_twin(tmp_path, cpu, monkeypatch, shape, kv_dtype, share, changes):
    synthetic.change_attention(monkeypatch, **changes)
    shape, sinks = attention.SHAPES[shape], torch.randn(attention.SHAPES[shape]["n_heads"]) if changes else None
    contexts = twin_and_kernel(tmp_path, shape, share and {"page_share": share}, kv_cache_dtype=kv_dtype)
    twin, kernel = (attention.Layer(ctx, sinks) for ctx in contexts)
    assert kernel.rotary._on_cpu
    passes = [
        ([(0, 0, 70), (1, 0, 3)], None),
        ([(1, 3, 60), (0, 70, 1)], None),
        ([(0, 71, 8), (1, 63, 2), (0, 0, 0)], 8),
    ]
    for spans, width in passes:
        batch = batch_of(twin.ctx, spans, width)
        inputs = twin.inputs(batch.n_rows)
        # Now and then a value falls on the other side of a step of the cache's type.
        assert relative_error(kernel(inputs, batch), twin(inputs, batch)) < (1e-4 if kv_dtype == "f16" else 1e-3)


@pytest.mark.parametrize("window", [None, 100])
def test_attention_gives_a_row_the_same_bits_in_any_window(tmp_path, cpu, monkeypatch, window):
    synthetic.change_attention(monkeypatch, window=window)
    _, ctx = twin_and_kernel(tmp_path, attention.SHAPES["smol"], context_length=1024)
    layer = attention.Layer(ctx)
    layer(layer.inputs(637), batch_of(ctx, [(0, 0, 637)]), attend=False)
    rows = layer.inputs(8)
    together = layer(rows, batch_of(ctx, [(0, 637, 8)], 8))
    for i in range(8):
        assert torch.equal(layer(rows[i : i + 1], batch_of(ctx, [(0, 637 + i, 1)], 1))[0], together[i])


def test_a_field_that_the_kernels_do_not_know_is_left_to_the_twin(tmp_path, monkeypatch):
    _, ctx = twin_and_kernel(tmp_path, attention.SHAPES["least"])
    spec = type(attention.Layer(ctx).spec)
    monkeypatch.setitem(known.KNOWN, spec, known.KNOWN[spec].replace(" gated", ""))
    assert not attention.Layer(ctx).rotary._on_cpu and attention.Layer(ctx, gated=False).rotary._on_cpu


def recurrences(folder, dim):
    return map(gdn.Layer, twin_and_kernel(folder, {"n_key_heads": 2, "n_value_heads": 6, "gdn_dim": dim}))


@pytest.mark.parametrize(("dim", "n_taps"), [(32, 9), (64, 2), (128, 4)])
def test_the_recurrence_matches_its_twin(tmp_path, cpu, monkeypatch, dim, n_taps):
    monkeypatch.setattr(synthetic, "N_TAPS", n_taps)
    twin, kernel = recurrences(tmp_path, dim)
    assert kernel.recurrence._on_cpu
    passes = [
        ([(0, 0, 37), (1, 0, 1)], None),
        ([(0, 37, 8), (1, 1, 3), (0, 0, 0)], 8),
        ([(1, 2, 4), (0, 45, 8)], 8),  # no draft of the one was accepted, and all of the other
        ([(0, 53, 20), (1, 5, 1)], None),
        ([(0, 73, 1), (1, 6, 1)], 1),
    ]
    for spans, width in passes:
        inputs = twin.inputs(batch_of(twin.ctx, spans, width).n_rows)
        assert relative_error(kernel(inputs, spans, width), twin(inputs, spans, width)) < 1e-5


def test_replaying_drafts_gives_the_bits_of_plain_decoding(tmp_path, cpu):
    _, layer = recurrences(tmp_path, 128)
    inputs, rng, position = layer.inputs(40), random.Random(0), 0
    plain = torch.cat([layer(inputs[row : row + 1], [(0, row, 1)], 1) for row in range(32)])
    while position < 24:
        width = rng.choice([2, 4, 8])
        stop = position + rng.choice([1, width, rng.randint(1, width)])
        window = torch.cat([inputs[position:stop], layer.inputs(position + width - stop)])
        assert torch.equal(layer(window, [(1, position, width)], width)[: stop - position], plain[position:stop])
        position = stop


@pytest.mark.parametrize("name", router.CONFIGS)
def test_the_router_chooses_as_its_twin(cpu, name):
    torch.manual_seed(0)
    spec, seqs = router.CONFIGS[name], torch.tensor(router.RUNS, dtype=torch.int32)
    logits, bias = torch.randn(router.N_ROWS, spec.n_experts + 1), 0.1 * torch.randn(spec.n_experts)
    logits[0] = 1  # all tie
    adjustments = [torch.randn(spec.n_experts), torch.rand(spec.n_experts)] if name == "ragged" else []
    twin, kernel = torch.full((2, router.N_ROWS, spec.n_used + 1, 2), 9999, dtype=torch.int32)
    for choices, device in (twin, None), (kernel, cpu):
        batch = Batch(*torch.zeros(2, router.N_ROWS), seqs, 30, False, False)
        Chooser(None, spec, bias, *adjustments, cpu=device)(choices, batch, *logits.split(spec.n_experts, 1))
    assert torch.equal(kernel[..., 0], twin[..., 0])
    assert max_error(kernel[..., 1].view(torch.float32), twin[..., 1].view(torch.float32)) < 1e-6


def test_draws_are_those_of_the_twin(cpu):
    rng, n_vocab = np.random.default_rng(0), 1003
    kernel, pick, request = CpuDraw(cpu, n_vocab), torch.zeros(1, dtype=torch.int32), np.zeros(1, RECORD)[0]
    choices = {"temperature": [0, 0.3, 1, 5], "top_k": [0, 1, 20, 5000], "top_p": [0, 0.5, 0.95, 1], "min_p": [0, 0.1]}
    for position in range(600):
        for name, values in choices.items():
            request[name] = rng.choice(values)
        request["seed"] = rng.integers(2**64, dtype=np.uint64)
        scores = rng.normal(0, 3, n_vocab).round(rng.choice([0, 5])).astype(np.float32)  # with many ties, or none
        scores[rng.integers(n_vocab, size=3)] = rng.choice([np.nan, -np.inf, np.inf], p=[0.5, 0.45, 0.05])
        allowed = rng.random(1024) < rng.choice([0, 0.01, 0.5, 1], p=[0.02, 0.2, 0.28, 0.5])
        mask = torch.from_numpy(np.packbits(allowed, bitorder="little").view(np.int32))
        kernel(torch.from_numpy(scores), None if allowed.all() else mask, request, position, pick)
        expected = np.where(allowed[:n_vocab] & ~np.isnan(scores), scores.astype(np.float64), -np.inf)
        assert int(pick) == draw(expected, request, position)
