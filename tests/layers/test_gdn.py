"""The Gated DeltaNet kernel against its twin, and replay against plain decoding."""

import random
from unittest.mock import Mock

import pytest
import torch

from htserve.layers import gdn_chunked
from htserve.layers.gdn import Recurrence
from tests.builders import synthetic
from tests.comparing import relative_error
from tests.layers.contexts import batch_of, context_pair, mixer_of
from tests.tiers import slow_except


class Layer:
    def __init__(self, ctx):
        gdn = mixer_of(ctx, 0)
        self.ctx, self.recurrence = ctx, Recurrence(ctx, gdn, ctx.rank.layers[0])
        values = gdn.n_value_heads * gdn.head_dim
        self.sizes = [2 * gdn.n_key_heads * gdn.head_dim + values, values, gdn.n_value_heads, gdn.n_value_heads]
        ctx.caches.slots.fill_(255)  # NaN, wherever nothing was written
        ctx.caches.n_stored.zero_()

    def inputs(self, n_rows):
        return torch.randn(n_rows, sum(self.sizes))

    def __call__(self, inputs, spans, width=None):
        parts = inputs.to(self.ctx.requests.device).split(self.sizes, 1)
        y = self.recurrence(*parts, batch_of(self.ctx, spans, width)).to_float().cpu()
        for slot, position, n_live in spans:
            if n_live:
                self.ctx.caches.n_stored[slot] = position + (1 if width else n_live)
        return y


def layers(folder, gpu, dim, depth=7):
    torch.manual_seed(0)
    shape = {"n_key_heads": 2, "n_value_heads": 6, "gdn_dim": dim}
    return map(Layer, context_pair(folder, gpu, shape, speculative_num_steps=depth))


@pytest.mark.parametrize(("dim", "n_taps"), [(32, 9), (64, 2), (128, 4)])
def test_kernel_matches_twin(tmp_path, gpu, monkeypatch, dim, n_taps):
    monkeypatch.setattr(synthetic, "N_TAPS", n_taps)
    twin, kernel = layers(tmp_path, gpu, dim)
    passes = [
        ([(0, 0, 37), (1, 0, 1)], None),
        ([(0, 37, 8), (1, 1, 3), (0, 0, 0)], 8),
        ([(1, 2, 4), (0, 45, 8)], 8),  # no draft of the one was accepted, and all of the other
        ([(0, 53, 20), (1, 5, 1)], None),  # a prefill replays too
        ([(0, 73, 1), (1, 6, 1)], 1),
    ]
    for spans, width in passes:
        inputs = twin.inputs(batch_of(twin.ctx, spans, width).n_rows)
        assert relative_error(kernel(inputs, spans, width), twin(inputs, spans, width)) < 2e-3


@pytest.mark.parametrize("depth", slow_except([7, 15], 7))
def test_wide_blocks_give_the_bits_of_narrow_ones(tmp_path, gpu, monkeypatch, depth):
    """Slots 0 and 1 decode together, and so in wide blocks. Slots 2 and 3 get the same inputs, one at a time."""
    twin, kernel = layers(tmp_path, gpu, 128, depth)
    monkeypatch.setattr(gpu, "n_sms", 1)
    monkeypatch.setattr(kernel.recurrence, "_wide", Mock(wraps=kernel.recurrence._wide))
    width = depth + 1
    passes = [[(0, 0, width), (1, 0, 3)], [(0, width, 2), (1, 1, 1)], [(0, width + 2, 1), (1, 0, 0)]]
    for spans in passes:
        inputs = twin.inputs(2 * width)
        together = kernel(inputs, spans, width)
        assert relative_error(together, twin(inputs, spans, width)) < 2e-3
        for slot, *span in spans:
            rows = slice(slot * width, (slot + 1) * width)
            assert torch.equal(kernel(inputs[rows], [(2 + slot, *span)], width), together[rows])
        assert torch.equal(kernel.recurrence._matrices[:2], kernel.recurrence._matrices[2:4])
    assert kernel.recurrence._wide.call_count == len(passes)


@pytest.mark.parametrize("n_repeats", [1, 90])
def test_prefill_keeps_its_bits_however_it_is_cut_at_whole_chunks(tmp_path, gpu, monkeypatch, n_repeats):
    """Repeated tokens make the triangular system as badly conditioned as it gets."""
    twin, kernel = layers(tmp_path, gpu, 32)
    inputs = twin.inputs(90 // n_repeats).repeat(n_repeats, 1)
    whole = kernel(inputs, [(0, 0, 90)])
    assert relative_error(whole, twin(inputs, [(0, 0, 90)])) < 2e-3
    monkeypatch.setattr(gdn_chunked, "GDN_SCRATCH_BYTES", 1)
    assert torch.equal(torch.cat([kernel(inputs[:48], [(1, 0, 48)]), kernel(inputs[48:], [(1, 48, 42)])]), whole)


def test_sequences_that_outgrow_the_scratch_take_it_in_groups(tmp_path, gpu, monkeypatch):
    twin, kernel = layers(tmp_path, gpu, 32)
    monkeypatch.setattr(gdn_chunked, "GDN_SCRATCH_BYTES", 4 * sum(kernel.recurrence._chunked._chunk_bytes))
    spans, inputs = [(0, 0, 70), (1, 0, 3), (2, 0, 5), (3, 0, 20)], twin.inputs(98)
    assert relative_error(kernel(inputs, spans), twin(inputs, spans)) < 2e-3
    assert list(gdn_chunked._groups([6, 2, 2, 3], 4)) == [slice(0, 1), slice(1, 3), slice(3, 4)]


@pytest.mark.parametrize(("dim", "depth"), slow_except([(128, 7), (32, 11), (32, 15)], (32, 15)))
def test_replay_gives_the_bits_of_plain_decoding(tmp_path, gpu, dim, depth):
    _, kernel = layers(tmp_path, gpu, dim, depth)
    inputs, rng = kernel.inputs(4 * (depth + 1)), random.Random(0)
    plain = torch.cat([kernel(inputs[row : row + 1], [(0, row, 1)], 1) for row in range(len(inputs))])
    position = 0
    while position < 3 * (depth + 1):
        width = rng.choice([2, 4, depth + 1]) if position else depth + 1
        n_accepted = rng.choice([1, width, rng.randint(1, width)]) if position else width
        window = torch.cat([inputs[position : position + n_accepted], kernel.inputs(width - n_accepted)])
        got = kernel(window, [(1, position, width)], width)
        assert torch.equal(got[:n_accepted], plain[position : position + n_accepted])
        position += n_accepted
