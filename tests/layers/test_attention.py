"""The attention kernels against their twins, on scattered pages."""

import random
from unittest.mock import Mock

import gguf
import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import scaled_dot_product_attention

from htserve.layers.kv_cache import KvPages
from htserve.layers.kv_quants import Q4
from htserve.layers.kv_ring import KvRing
from htserve.layers.paged_attention import Merge, PagedAttention
from htserve.layers.rotary import Rotary, rotate
from htserve.specs import QueryTemperature
from htserve.specs.span import Span
from tests.builders.synthetic import change_attention
from tests.comparing import relative_error
from tests.layers.contexts import batch_of, context_pair, live_rows, mixer_of
from tests.tiers import slow_except

SHAPES = {
    "27b": {"n_heads": 6, "n_kv_heads": 1, "head_dim": 256},
    "gemma": {"n_heads": 8, "n_kv_heads": 1, "head_dim": 512},
    "smol": {"n_heads": 9, "n_kv_heads": 3, "head_dim": 64},
    "least": {"n_heads": 5, "n_kv_heads": 1, "head_dim": 32},
    "ungrouped": {"n_heads": 2, "n_kv_heads": 2, "head_dim": 96},
}


class Layer:
    def __init__(self, ctx, sinks=None, **changes):
        self.ctx, self.spec = ctx, replace(mixer_of(ctx, 3), **changes)
        share, dim = ctx.rank.layers[3], self.spec.head_dim
        self.cache = cache = (
            KvRing(ctx, share) if share.cache.ring_tokens else KvPages(ctx, share, self.spec.n_kv_heads)
        )
        self.rotary = Rotary(ctx, self.spec, share.index, cache)
        self.attend = PagedAttention(ctx, cache, self.spec.n_heads, dim, dim, self.spec.scale, self.spec.sight)
        self.merge = Merge(ctx, dim, None if sinks is None else sinks.to(ctx.requests.device))
        tables = ctx.requests.page_tables
        tables[:2] = torch.randperm(tables[:2].numel(), generator=torch.Generator().manual_seed(0)).view(2, -1)
        ctx.caches.pages.fill_(255)  # NaN, wherever nothing was written
        ctx.caches.slots.fill_(255)

    def inputs(self, n_rows):
        return torch.randn(n_rows, 2 * self.spec.n_heads + 2 * self.spec.n_kv_heads, self.spec.head_dim)

    def __call__(self, inputs, batch, attend=True):
        sizes = [self.spec.n_heads] * 2 + [self.spec.n_kv_heads] * 2
        q, gates, k, v = inputs.to(self.ctx.requests.device, copy=True).split(sizes, 1)
        with self.cache.appending(batch):
            queries = self.rotary(q, k, v, batch)
            if not attend:
                return None
            partial = self.attend(queries, batch)
        if not batch.decoding:
            partial = self.merge.to_one_split(partial)[None]
        return self.merge(partial, gates, batch).to_float().cpu()


@pytest.mark.parametrize(
    ("shape", "kv_dtype", "share"),
    [
        ("27b", "f16", None),
        ("27b", "q8_0", None),
        ("smol", "q8_0", Span(5, 42)),
        ("ungrouped", "f16", Span(63, 64)),
        ("least", "q8_0", Span(7, 39)),
        ("27b", "q4_0", None),
        ("ungrouped", "q4_0", Span(5, 42)),
        ("least", "q4_0", Span(7, 39)),
        pytest.param("gemma", "f16", None, marks=pytest.mark.slow),
    ],
)
def test_kernels_match_twins(tmp_path, gpu, shape, kv_dtype, share):
    compare_with_twins(tmp_path, gpu, shape, kv_dtype, share)


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["f16", "q8_0"])
def test_heads_of_512_pass_through_one_stage_in_64_kb(tmp_path, turing, kv_dtype):
    compare_with_twins(tmp_path, turing, "gemma", kv_dtype)


def compare_with_twins(tmp_path, gpu, shape, kv_dtype, share=None):
    torch.manual_seed(0)
    changes = {"page_share": share} if share else None
    twin, kernel = map(Layer, context_pair(tmp_path, gpu, SHAPES[shape], changes, kv_cache_dtype=kv_dtype))
    passes = [
        ([(0, 0, 70), (1, 0, 3)], None),
        ([(1, 3, 60), (0, 70, 1)], None),
        ([(0, 71, 8), (1, 63, 2), (0, 0, 0)], 8),
    ]
    for spans, width in passes:
        batch = batch_of(twin.ctx, spans, width)
        inputs = twin.inputs(batch.n_rows)
        expected, got = twin(inputs, batch), kernel(inputs, batch_of(kernel.ctx, spans, width))
        assert relative_error(got, expected) < 3e-3


@pytest.mark.parametrize("kv_dtype", slow_except(["f16", "q8_0", "q4_0"], "f16"))
def test_a_row_has_the_same_bits_in_any_window(tmp_path, gpu, kv_dtype):
    """The context gives every split several tiles, and the window crosses the boundary of a tile and of a page."""
    torch.manual_seed(0)
    n_cached = 3 * 32 * 32 + 61
    options = {"context_length": 4096, "max_total_tokens": 8192, "kv_cache_dtype": kv_dtype}
    twin, kernel = map(Layer, context_pair(tmp_path, gpu, SHAPES["27b"], **options))
    context, window = twin.inputs(n_cached), twin.inputs(8)
    for layer in twin, kernel:
        layer(context, batch_of(layer.ctx, [(1, 0, n_cached)]), attend=False)
    batch = batch_of(kernel.ctx, [(0, 0, 2), (1, n_cached, 6)], 8)
    together = kernel(torch.cat([window, window]), batch)[live_rows(batch)[2:]]
    assert relative_error(together, twin(window, batch_of(twin.ctx, [(1, n_cached, 6)], 8))[:6]) < 3e-3
    for row in 0, 3, 5:
        alone = kernel(window[row : row + 1], batch_of(kernel.ctx, [(1, n_cached + row, 1)], 1))
        assert torch.equal(alone[0], together[row])


def awkward_blocks(n_blocks):
    """Whole numbers, so that sums are exact: many ties for the largest magnitude and between quants, and zeros."""
    blocks = (torch.randn(n_blocks, 32) * 2.0 ** torch.randint(-2, 9, (n_blocks, 1))).round()
    blocks[0], blocks[1:33] = 0, -3 * torch.eye(32)
    return blocks


def test_the_4_bit_quantizer_is_ggmls():
    torch.manual_seed(0)
    blocks = torch.cat([awkward_blocks(2000), torch.randn(2000, 32) * torch.logspace(-9, 4, 2000)[:, None]])
    expected = gguf.quants.quantize(blocks.numpy(), gguf.GGMLQuantizationType.Q4_0)
    quants, scales = Q4().pack(blocks)
    assert torch.equal(torch.cat([scales.half().view(torch.uint8), quants], 1), torch.from_numpy(expected))
    restored = gguf.quants.dequantize(expected, gguf.GGMLQuantizationType.Q4_0)
    assert torch.equal(Q4().unpack(quants) * scales.half().float(), torch.from_numpy(restored))


def test_4_bit_values_are_ggmls_blocks_of_their_hadamard_transform(tmp_path, gpu):
    torch.manual_seed(0)
    signs = torch.ones(1, 1)
    for _ in range(5):  # Sylvester's construction
        signs = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), signs)
    blocks = awkward_blocks(64 * 8)
    expected = gguf.quants.quantize((blocks @ signs * 32**-0.5).numpy(), gguf.GGMLQuantizationType.Q4_0)
    scales, quants = torch.from_numpy(expected).view(64, 8, 18).split([2, 16], 2)
    for layer in map(Layer, context_pair(tmp_path, gpu, SHAPES["27b"], kv_cache_dtype="q4_0")):
        inputs, ctx = layer.inputs(64), layer.ctx
        inputs[:, -1] = blocks.view(64, 256)
        layer(inputs, batch_of(ctx, [(0, 0, 64)]), attend=False)
        (rows,) = ctx.caches.kv_rows(ctx.rank.layers[3], 1, 64)[ctx.requests.page_tables[0, 0].item()].cpu()
        _, value_quants, _, value_scales = rows.split([128, 128, 16, 16], 1)
        assert torch.equal(value_quants, quants.flatten(1))
        assert torch.equal(value_scales, scales.flatten(1))


@pytest.mark.parametrize(("window", "share"), [(1, None), (45, None), (70, Span(5, 42))])
def test_a_sliding_window_and_a_query_temperature_match_torch(tmp_path, gpu, window, share):
    """Whole rounds of tiles lie before the last rows' windows. A rank with a `share` of each page sees only that."""
    torch.manual_seed(0)
    n_cached, n_rows = 1100, 1140
    changes = {"window": window, "temperature": QueryTemperature(0.3, 400)}
    pair = context_pair(
        tmp_path, gpu, SHAPES["least"], share and {"page_share": share}, context_length=1200, max_total_tokens=2560
    )
    twin, kernel = (Layer(ctx, **changes) for ctx in pair)
    inputs, (n_heads, dim) = twin.inputs(n_rows), (twin.spec.n_heads, twin.spec.head_dim)

    q, gates, k, v = inputs.clone().split([n_heads, n_heads, 1, 1], 1)
    norms = [twin.ctx.weights.vector(f"blk.3.attn_{part}_norm.weight") for part in "qk"]
    whole = batch_of(twin.ctx, [(0, 0, n_rows)])
    q, k = (
        rotate(torch.rms_norm(x, [dim], norm, twin.ctx.target.eps), whole, twin.spec.rope)
        for x, norm in zip((q, k), norms, strict=True)
    )
    at = torch.arange(n_rows)
    q = q * (1 + 0.3 * torch.log(1.0 + at // 400))[:, None, None]
    visible = (at <= at[:, None]) & (at > at[:, None] - window)
    if share:
        visible &= (at % 64 >= share.start) & (at % 64 < share.stop)
    attended = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), visible, enable_gqa=True)
    expected = (attended.transpose(0, 1) * gates.sigmoid()).flatten(1)

    for layer in twin, kernel:
        layer(inputs[:n_cached], batch_of(layer.ctx, [(0, 0, n_cached)]), attend=False)
        for start, stop, width in (n_cached, n_rows - 4, None), (n_rows - 4, n_rows, 4):
            got = layer(inputs[start:stop], batch_of(layer.ctx, [(0, start, stop - start)], width))
            assert relative_error(got, expected[start:stop]) < 3e-3


@pytest.mark.parametrize(("window", "kv_dtype"), slow_except([(48, "f16"), (1, "q8_0"), (70, "q4_0")], (48, "f16")))
def test_a_ring_gives_the_bits_of_pages_that_keep_every_token(tmp_path, gpu, monkeypatch, window, kv_dtype):
    """Two requests go round their rings, by chunks longer than those and by windows whose drafts are rejected."""
    rng, layers = random.Random(window), []
    torch.manual_seed(0)
    for lends_kv in True, False:
        change_attention(monkeypatch, window=window, lends_kv=lends_kv)
        layers += map(Layer, context_pair(tmp_path, gpu, SHAPES["ungrouped"], kv_cache_dtype=kv_dtype))
    assert [bool(layer.ctx.rank.page_bytes) for layer in layers] == [True, True, False, False]
    lengths = [0, 0]
    for longest, width in (9, None), (8, 8), (150, None), *[(8, 8)] * 3, (40, None), (1, 1):
        spans = [(index, lengths[index], rng.randint((longest + 1) // 2, longest)) for index in rng.sample([0, 1], 2)]
        batches = [batch_of(layer.ctx, spans, width) for layer in layers]
        inputs, live = layers[0].inputs(batches[0].n_rows), live_rows(batches[0])
        twin, kernel, ring_twin, ring_kernel = (
            it(inputs, batch)[live] for it, batch in zip(layers, batches, strict=True)
        )
        assert torch.equal(ring_kernel, kernel) and relative_error(ring_twin, twin) < 1e-5
        for index, _, n_rows in spans:
            lengths[index] += 1 if width else n_rows


def test_a_sink_is_one_more_score_with_no_value(tmp_path, gpu):
    torch.manual_seed(0)
    sinks = torch.tensor([-60.0, -1, 0, 3, 60])
    twin, kernel = (Layer(ctx, sinks) for ctx in context_pair(tmp_path, gpu, SHAPES["least"]))
    inputs, whole = twin.inputs(70), batch_of(twin.ctx, [(0, 0, 70)])
    q, gates, k, v = inputs.clone().split([5, 5, 1, 1], 1)
    q, k = (rotate(torch.rms_norm(x, [32], None, twin.ctx.target.eps), whole, twin.spec.rope) for x in (q, k))
    scores = torch.einsum("qhd,kd->hqk", q, k[:, 0]) * 32**-0.5 + torch.full((70, 70), -torch.inf).triu(1)
    weights = torch.cat([scores, sinks[:, None, None].expand(5, 70, 1)], 2).softmax(2)[..., :-1]
    expected = (torch.einsum("hqk,kd->qhd", weights, v[:, 0]) * gates.sigmoid()).flatten(1)
    for layer in twin, kernel:
        for start, stop, width in (0, 66, None), (66, 70, 4):
            got = layer(inputs[start:stop], batch_of(layer.ctx, [(0, start, stop - start)], width))
            assert relative_error(got, expected[start:stop]) < 3e-3


@pytest.mark.parametrize(
    "changes", [{"causal": False}, {"causal": False, "window": 20}, {"skips_first": True}], ids=str
)
def test_a_drafters_rows_see_each_other_or_not_the_first_token(tmp_path, gpu, changes):
    torch.manual_seed(0)
    twin, kernel = (Layer(ctx, **changes) for ctx in context_pair(tmp_path, gpu, SHAPES["least"]))
    inputs, at = twin.inputs(40), torch.arange(40)
    q, gates, k, v = inputs.clone().split([5, 5, 1, 1], 1)
    whole = batch_of(twin.ctx, [(0, 0, 40)])
    q, k = (rotate(torch.rms_norm(x, [32], None, twin.ctx.target.eps), whole, twin.spec.rope) for x in (q, k))
    visible = (
        (at <= at[:, None]) & (at > 0) if "skips_first" in changes else at > at[:, None] - changes.get("window", 99)
    )
    attended = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), visible, enable_gqa=True)
    expected = (attended.transpose(0, 1) * gates.sigmoid()).flatten(1)
    for layer in twin, kernel:
        layer(inputs[:26], batch_of(layer.ctx, [(0, 0, 26)]), attend=False)
        got = layer(torch.cat([inputs[26:], inputs[:2]]), batch_of(layer.ctx, [(0, 26, 14)], 16))
        assert relative_error(got[:14], expected[26:]) < 3e-3


def test_sequences_that_share_blocks_keep_their_own_bits(tmp_path, gpu, monkeypatch):
    """A block takes a split of each of several sequences. Most are empty, and the longest fills them all."""
    torch.manual_seed(0)
    twin, kernel = map(Layer, context_pair(tmp_path, gpu, SHAPES["27b"], context_length=640, max_total_tokens=2560))
    monkeypatch.setattr(gpu, "n_sms", 12 * kernel.spec.n_kv_heads)  # twelve splits, and so up to three jobs
    monkeypatch.setattr(kernel.attend, "_many_jobs", Mock(wraps=kernel.attend._many_jobs))
    for index, length in enumerate([420, 31]):
        context = twin.inputs(length)
        for layer in twin, kernel:
            layer(context, batch_of(layer.ctx, [(index, 0, length)]), attend=False)
    spans = [(0, 0, 0), (0, 0, 0), (1, 31, 2), (0, 0, 0), (0, 420, 1)]
    inputs = twin.inputs(2 * len(spans))
    together = kernel(inputs, batch_of(kernel.ctx, spans, 2))
    assert relative_error(together, twin(inputs, batch_of(twin.ctx, spans, 2))) < 3e-3
    for index in 2, 4:
        rows = slice(2 * index, 2 * index + 2)
        assert torch.equal(kernel(inputs[rows], batch_of(kernel.ctx, [spans[index]], 2)), together[rows])
    assert kernel.attend._many_jobs.call_count == 1


def test_a_merge_of_many_rows_keeps_each_ones_bits(tmp_path, gpu, monkeypatch):
    """It loads fewer splits at once. Positions, which only say what to load first, are right for none of the rows."""
    torch.manual_seed(0)
    twin, kernel = (Merge(ctx, 64) for ctx in context_pair(tmp_path, gpu, SHAPES["27b"]))
    partial = torch.randn(29, 4, 2, 68)
    for row, empty in enumerate([slice(0), slice(3, None), slice(20), slice(1, None, 2)]):
        partial[empty, row], partial[empty, row, :, 64] = torch.nan, -torch.inf
    spans = [(0, position, 1) for position in (0, 5000, 300, 70)]
    results = []
    for n_sms in 100, 0:
        monkeypatch.setattr(gpu, "n_sms", n_sms)
        on_card = partial.to(gpu.device)
        y = kernel(on_card, None, batch_of(kernel._ctx, spans, 1)).to_float()
        results.append((y.cpu(), kernel.to_one_split(on_card)[..., :65].cpu()))
    for deep, shallow in zip(*results, strict=True):
        assert torch.equal(deep, shallow)
    assert relative_error(results[0][0], twin(partial, None, batch_of(twin._ctx, spans, 1)).to_float()) < 1e-3
    assert relative_error(results[0][1], twin.to_one_split(partial)[..., :65]) < 1e-5
