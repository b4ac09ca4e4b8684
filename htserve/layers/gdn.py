"""The Gated DeltaNet mixer.

One recurrence serves decoding, verification and replay, and gdn_chunked.py a GPU's prefill.

A state cannot be rewound, so drafts never enter it: a verify window stores the state after its first row, which is
always accepted, and leaves every row's inputs in a ring. The next pass starts from the stored state and replays those
that were accepted. The ring also holds the conv tail. Inputs are rounded to the ring's fp16 when first seen, so a
replay gives the same bits. A tree's leaf puts its inputs in `LeafRows` instead, and enters the ring only if accepted.
"""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from htserve import specs
from htserve.cuda import Kernel, Long
from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.context import RankContext
from htserve.layers.cpu.gdn import CpuRecurrence
from htserve.layers.cpu.known import knows
from htserve.layers.gdn_chunked import ChunkedDeltaRule
from htserve.layers.norm import rms_norm
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import Delta
from htserve.layers.row_parallel import RowParallelLinear
from htserve.planning.plan import LayerShare

SOURCE = Path(__file__).with_suffix(".cu")
FINISH_SOURCE = Path(__file__).with_name("gdn_finish.cu")
THREADS, NARROW_COLUMNS, WIDE_COLUMNS = 128, 32, 128  # as in gdn.cu
WIDE_MAX_RING, WIDE_MAX_TAPS = 32, 7  # that a wide block's shared memory holds


class GatedDeltaNet:
    def __init__(self, ctx: RankContext, spec: specs.GatedDeltaNet, share: LayerShare) -> None:
        prefix = f"blk.{share.index}."
        self._input = ctx.weights.linear(prefix + "ssm_in") if share.mixer else None
        self._recurrence = Recurrence(ctx, spec, share) if share.mixer else None
        self._output = RowParallelLinear(ctx, prefix + "ssm_out")

    def __call__(self, x: Activations, batch: Batch) -> Delta:
        if not (self._input and self._recurrence):
            return self._output(None, batch)
        qkv, z, beta, alpha = self._input(x)
        return self._output(self._recurrence(qkv, z, beta, alpha, batch), batch)


class Recurrence:
    """The conv, the delta rule and the gated norm."""

    def __init__(self, ctx: RankContext, spec: specs.GatedDeltaNet, share: LayerShare) -> None:
        self._ctx, self._share, self._dim, self._n_taps = ctx, share, spec.head_dim, spec.n_taps
        self._n_key_heads = len(share.mixer)
        self._n_heads = spec.count_value_heads(share.mixer)
        self._group = spec.n_value_heads // spec.n_key_heads if spec.grouped else 0
        self._matrices, self._rings = ctx.caches.gdn_heads(spec, share)
        self._leaves = ctx.caches.leaf_rows.beside(self._rings.view(torch.uint8), True, self._rings.shape[2])
        names = ("ssm_conv1d.weight", "ssm_a", "ssm_dt.bias", "ssm_norm.weight")
        self._weights = [ctx.weights.vector(f"blk.{share.index}.{name}") for name in names]
        self._on_cpu = None
        if ctx.cpu and knows(spec):
            self._on_cpu = CpuRecurrence(ctx, spec, share, self._group, self._weights, self._leaves)
        if ctx.gpu:
            state_bytes = self._matrices[0, 0].nbytes + self._rings[0, 0].nbytes
            n_ring = self._rings.shape[2]
            macros = {"DIM": self._dim, "RING": n_ring, "STATE_BYTES": state_bytes, "GROUP": self._group}
            self._narrow = ctx.tree_kernels(SOURCE, "recurrence", COLUMNS=NARROW_COLUMNS, TAPS=self._n_taps, **macros)
            self._wide = None
            if self._dim == WIDE_COLUMNS and n_ring <= WIDE_MAX_RING and self._n_taps <= WIDE_MAX_TAPS:
                self._wide = ctx.gpu.kernel(SOURCE, "recurrence", COLUMNS=WIDE_COLUMNS, TAPS=self._n_taps, **macros)
            self._chunked = ChunkedDeltaRule(ctx.gpu, spec, self._n_key_heads, macros)
            self._finish = ctx.tree_kernels(FINISH_SOURCE, "finish", **macros)

    def __call__(self, qkv: Tensor, z: Tensor, beta: Tensor, alpha: Tensor, batch: Batch) -> Activations:
        """All four are fp32 [rows, ...] with one row stride."""
        ctx, eps, n_columns = self._ctx, self._ctx.target.eps, self._n_heads * self._dim
        if self._on_cpu:
            return Activations.of(None, self._on_cpu(qkv, z, beta, alpha, batch), batch.tiled)
        if not ctx.gpu:
            inputs = torch.cat([self._by_head(qkv), beta[..., None], alpha[..., None]], -1).half()
            heads = torch.zeros(batch.n_rows, self._n_heads, self._dim)
            for part in ctx.caches.saving(self._share, batch):
                self._plain_leaves(inputs, part, heads)
                for seq in part.live_seqs:
                    heads[seq.live_rows] = self._plain(inputs[seq.live_rows], seq, part)
            return Activations.of(None, rms_norm(heads, self._weights[3], eps).flatten(1) * silu(z), batch.tiled)

        (taps, a, dt, norm), n_stored = self._weights, ctx.caches.n_stored
        shared = qkv, beta, alpha, qkv.stride(0), self._n_key_heads, self._matrices, Long(n_stored.stride(0))
        outputs, y = ctx.empty(batch.n_rows, n_columns), ctx.activations(batch, n_columns)
        finish = self._finish[batch.is_tree]
        for part in ctx.caches.saving(self._share, batch):
            if batch.decoding:
                recurrence, n_blocks = self._kernel_for(part, ctx.gpu.n_sms)
                grid = n_blocks, self._n_heads, part.n_seqs
                recurrence(grid, THREADS, part.seqs, *shared, batch.n_certain, n_stored, taps, a, dt, eps, outputs)
            else:
                self._chunked(part, (*shared, None if part.resumes else n_stored), (taps, a, dt, eps), outputs)
            grid = part.n_nodes, part.n_seqs, -(-n_columns // (4 * THREADS))
            results = *y.arguments, ctx.gpu.n_saturated, *[self._leaves] * batch.is_tree
            finish(grid, THREADS, part.seqs, *shared, self._n_heads, outputs, z, norm, eps, *results)
        return y

    def _kernel_for(self, batch: Batch, n_sms: int) -> tuple[Kernel, int]:
        """With its blocks for each head. An SM holds one head's narrow blocks, so more heads would run in waves."""
        if self._wide and not batch.is_tree and batch.n_seqs > max(1, n_sms // self._n_heads):
            return self._wide, 1
        return self._narrow[batch.is_tree], self._dim // NARROW_COLUMNS

    def _by_head(self, channels: Tensor) -> Tensor:
        """[n, all q, all k, all v] -> [n, value heads, its q, k and v]."""
        q, k, v = channels.unflatten(1, (-1, self._dim)).split([self._n_key_heads] * 2 + [self._n_heads], 1)
        heads = torch.arange(self._n_heads)
        key_heads = heads // self._group if self._group else heads % self._n_key_heads
        return torch.cat([q[:, key_heads], k[:, key_heads], v], -1)

    def _plain_leaves(self, inputs: Tensor, batch: Batch, heads: Tensor) -> None:
        """Each as the end of a sequence of its own, before the chain has changed the slot."""
        for index, seq in enumerate(batch.host_seqs):
            for level in range(seq.n_live if batch.is_tree else 0):
                for row in batch.leaves_beside(index, level):
                    assert self._leaves is not None
                    path = inputs[[*range(seq.first_row, seq.first_row + level), row]]
                    heads[row] = self._plain(path, seq, batch, stores=False)[-1]
                    self._leaves.view(torch.float16)[row, :, : inputs.shape[-1]] = inputs[row]

    def _plain(self, new: Tensor, seq: SeqSpan, batch: Batch, stores: bool = True) -> Tensor:
        (taps, a, dt, _), eps = self._weights, self._ctx.target.eps
        n_stored = seq.position if batch.resumes else int(self._ctx.caches.n_stored[seq.slot])
        n_tail, n_certain = self._n_taps - 1, min(batch.n_certain, seq.n_live) if stores else 0
        ring = self._rings[seq.slot, ..., : new.shape[-1]].transpose(0, 1)
        earlier = torch.arange(n_stored - n_tail, seq.position)
        inputs = torch.cat([ring[earlier % len(ring)].where(earlier[:, None, None] >= 0, 0), new]).float()
        if stores:
            ring[torch.arange(seq.position, seq.position + len(new))[-len(ring) :] % len(ring)] = new[-len(ring) :]

        windows = inputs[..., :-2].unfold(0, self._n_taps, 1)
        q, k, v = silu((windows * self._by_head(taps.T).permute(1, 2, 0)).sum(-1)).chunk(3, -1)
        q = q * torch.rsqrt(q.square().sum(-1, keepdim=True) + eps) * self._dim**-0.5
        k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + eps)
        beta, decay = inputs[n_tail:, :, -2].sigmoid(), torch.exp(a * softplus(inputs[n_tail:, :, -1] + dt))

        state = self._matrices[seq.slot].clone() if n_stored else torch.zeros_like(self._matrices[0])
        outputs = []
        for t in range(len(q)):
            state *= decay[t, :, None, None]
            delta = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            state.addcmul_(k[t, :, :, None], delta)
            outputs.append((q[t, :, None] @ state)[:, 0])
            if n_certain and n_stored + t + 1 == seq.position + n_certain:
                self._matrices[seq.slot] = state
        return torch.stack(outputs[-len(new) :])
