"""The attention kernels against their twins, on scattered pages."""

import pytest
import torch

from htserve.layers.kv_cache import KvCache
from htserve.layers.paged_attention import Merge, PagedAttention
from htserve.layers.rotary import Rotary
from htserve.planning.plan import Span
from tests.comparing import relative_error
from tests.layers.contexts import batch_of, context_pair, live_rows

SHAPES = {
    "27b": {"n_heads": 6, "n_kv_heads": 1, "head_dim": 256},
    "smol": {"n_heads": 9, "n_kv_heads": 3, "head_dim": 64},
    "least": {"n_heads": 5, "n_kv_heads": 1, "head_dim": 32},
    "ungrouped": {"n_heads": 2, "n_kv_heads": 2, "head_dim": 96},
}


class Layer:
    def __init__(self, ctx):
        self.ctx, self.config = ctx, ctx.config.attention
        share, dim = ctx.rank.layers[3], self.config.head_dim
        cache = KvCache(ctx, share, self.config.n_kv_heads)
        self.rotary, self.attend = Rotary(ctx, share.index, cache), PagedAttention(ctx, cache, dim, dim)
        self.merge = Merge(ctx, dim)
        tables = ctx.requests.page_tables
        tables[:2] = torch.randperm(tables[:2].numel(), generator=torch.Generator().manual_seed(0)).view(2, -1)
        ctx.caches.pages.fill_(255)  # NaN, wherever nothing was written

    def inputs(self, n_rows):
        return torch.randn(n_rows, 2 * self.config.n_heads + 2 * self.config.n_kv_heads, self.config.head_dim)

    def __call__(self, inputs, batch, attend=True):
        sizes = [self.config.n_heads] * 2 + [self.config.n_kv_heads] * 2
        q, gates, k, v = inputs.to(self.ctx.requests.device, copy=True).split(sizes, 1)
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
    ],
)
def test_kernels_match_twins(tmp_path, gpu, shape, kv_dtype, share):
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


@pytest.mark.parametrize("kv_dtype", ["f16", "q8_0"])
def test_a_row_has_the_same_bits_in_any_window(tmp_path, gpu, kv_dtype):
    """The context gives every split several tiles, and the window crosses the border of a tile and of a page."""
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
