"""A rank's experts: its whole routed ones, and its columns of the shared one.

*Choices* are int32 [tokens, n_used + 1, 2]: an expert, then the bits of its fp32 weight. A token's last choice is the
shared expert, as number 0. Padding chooses expert -1, for which nothing is read, with weight 0.

Each class here is called with activations and choices, and returns a `Delta`: the weighted sum of
down(glu(gate x, up x)) over those chosen experts that the rank holds. With `addresses` from cache.py,
the kernels read the routed ones there.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from htserve import specs
from htserve.checkpoint.tiles import TILE_COLUMNS, TILE_ROWS, column_tiles, row_tiles
from htserve.cuda import Gpu
from htserve.cuda.kernel import Argument
from htserve.layers.glu import GLUS
from htserve.layers.moe.routing import Routing, routing_macros
from htserve.layers.quantization.gguf.activations import Activations
from htserve.layers.quantization.gguf.formats import GRID_BYTES
from htserve.layers.quantization.gguf.stack import Stack, StackKernel
from htserve.layers.quantization.gguf.weights import Weights
from htserve.layers.residual import Delta, Projection
from htserve.specs.span import Span

HERE = Path(__file__).parent
CHOICE_WORDS, JOB_WORDS = 2, 4  # the int32s in `struct Choice` and `struct Job`

Biases = list[Tensor | None]
Experts = Callable[[Activations, Tensor, Tensor | None], Delta]


class Ffns(NamedTuple):
    gate: Stack
    up: Stack
    down: Stack


def find_ffns(weights: Weights, prefix: str, suffix: str, count: int) -> Ffns | None:
    gate_up, down = f"{prefix}ffn_gate_up_{suffix}", f"{prefix}ffn_down_{suffix}"
    if down not in weights:
        return None
    return Ffns(*Stack.parts(weights, gate_up, count), *Stack.parts(weights, down, count))


def find_biases(weights: Weights, prefix: str) -> Biases:
    """The routed experts' for gate, up and down, each fp32 [experts, rows]."""
    names = (f"{prefix}ffn_{part}_exps.bias" for part in Ffns._fields)
    return [weights.vector(name) if name in weights else None for name in names]


class PlainExperts:
    def __init__(self, weights: Weights, prefix: str, owned: Span, spec: specs.Experts) -> None:
        self._glu = GLUS[spec.activation]
        self._kinds: list[tuple[Ffns | None, Biases, slice, int]] = [
            (find_ffns(weights, prefix, "exps", len(owned)), find_biases(weights, prefix), slice(-1), owned.start),
            (find_ffns(weights, prefix, "shexp", 1), [None] * 3, slice(-1, None), 0),
        ]

    def __call__(self, x: Activations, choices: Tensor, addresses: Tensor | None = None) -> Tensor:
        experts, weights = choices[..., 0], choices[..., 1].view(torch.float32)
        outputs = torch.zeros(*experts.shape, x.n_columns)
        for ffns, biases, columns, first in self._kinds:
            places = experts[:, columns] - first
            for place in places.unique().tolist():
                if ffns and 0 <= place < len(ffns.gate.data):
                    chosen = (places == place).nonzero(as_tuple=True)
                    gate, up, down = (
                        functools.partial(linear, weight=stack.data[place], bias=None if bias is None else bias[place])
                        for stack, bias in zip(ffns, biases, strict=True)
                    )
                    rows = x.data[chosen[0]]
                    outputs[:, columns][chosen] = down(self._glu(gate(rows), up(rows)))
        return (outputs * weights[..., None]).sum(1)


class DirectExperts:
    """For decoding: two launches, and a token's bits never depend on its batch. See direct.cu and batched.cu."""

    SLICES = 4  # the quickest of 1, 2, 4 and 8 for up to 8 tokens of the 35B-A3B on an H100
    DOWN_TILES, MAX_DOWN_WARPS = 3, 12  # a row of `down` is cut into slices of so many tiles, if two blocks fit an SM
    GROUP_TOKENS, GROUP_SUMS = 32, 288  # the most in a block of batched.cu. In `down`, a slice's sums take 64 bytes.
    SM_WARPS, REGISTERS = 24, 80  # its blocks on one SM have so many in all, which beat 32 warps of 64

    def __init__(self, gpu: Gpu, weights: Weights, prefix: str, owned: Span, spec: specs.Experts) -> None:
        self._gpu, self._owned, self._n_used = gpu, (owned.start, len(owned)), spec.n_used
        gate, up, down = find_ffns(weights, prefix, "exps", len(owned)) or [None] * 3
        shared_gate, shared_up, shared_down = find_ffns(weights, prefix, "shexp", 1) or [None] * 3
        n_tiles = [column_tiles(stack.n_rows) if stack else 0 for stack in (gate, shared_gate)]
        self._widths, self._biases = [n * TILE_COLUMNS for n in n_tiles], find_biases(weights, prefix)
        n_summed = spec.n_used + bool(shared_down)
        n_slices = max(1, min(n_tiles[0] // self.DOWN_TILES, self.MAX_DOWN_WARPS // n_summed))
        self._down_warps, self._hidden_rows = n_summed * n_slices, row_tiles(max(self._widths))
        self._down_tokens = min(self.GROUP_TOKENS, self.GROUP_SUMS // ((spec.n_used + 1) * n_slices))

        def kernels(source: str, **macros: int | str) -> list[StackKernel]:
            macros |= routing_macros(spec) | {"GLU": spec.activation, "BIASED": spec.biases}
            macros |= {"SLICES": self.SLICES, "DOWN_SLICES": n_slices, "SUMMED": n_summed}
            stacks = {"gate_up": [gate, up, shared_gate, shared_up], "down": [down, shared_down]}
            return [StackKernel(gpu, HERE / source, name, stacks[name], **macros) for name in stacks]

        self._direct = kernels("direct.cu", STARTS_EARLY=gpu.target.starts_early)
        self._batched = kernels(
            "batched.cu", GATE_UP_TOKENS=self.GROUP_TOKENS, DOWN_TOKENS=self._down_tokens,
            REGISTERS=self.REGISTERS, HIDDEN_ROWS=self._hidden_rows,
        )  # fmt: skip

    def __call__(self, x: Activations, choices: Tensor | Routing, addresses: Tensor | None = None) -> Projection:
        """For one token, the kernels can make the choices themselves."""
        assert x.tiled
        gpu, n_tokens, n_pairs = self._gpu, x.n_tokens, x.n_tokens * (self._n_used + 1)
        counts = n_tokens * self._n_used, n_tokens
        hidden = [Activations.empty(gpu, *shape, tiled=True).data for shape in zip(counts, self._widths, strict=True)]
        common = *self._owned, addresses, *hidden, gpu.n_saturated
        chosen: tuple[Argument, ...]
        if n_tokens == 1:
            gate_up, down = self._direct
            chosen = (*choices, None) if isinstance(choices, Routing) else (*Routing(), choices)
            grid, down_groups, down_warps = (n_pairs, self._hidden_rows), 1, self._down_warps
        else:
            assert isinstance(choices, Tensor)
            (gate_up, down), chosen = self._batched, (choices, n_tokens)
            n_groups, n_resident = -(-n_tokens // self.GROUP_TOKENS), gpu.n_sms * (self.SM_WARPS // (2 * self.SLICES))
            grid = n_groups, max(1, min(n_pairs * self._hidden_rows, n_resident) // n_groups)
            down_groups, down_warps = -(-n_tokens // self._down_tokens), self.SM_WARPS
        gate_up(grid, 64 * self.SLICES, *common, x.data, *x.scaling, *self._biases[:2], *chosen)

        def project(y: Tensor, *norm: Argument) -> Tensor:
            arguments = *common, self._biases[2], y, y.shape[1], *norm, *chosen
            down((down_groups, row_tiles(x.n_columns)), 32 * down_warps, *arguments)
            return y

        def add_and_norm(stream: Tensor, weight: Tensor, y: Activations) -> None:
            project(y.data, stream, stream.stride(0), weight, y.squares)

        shape = n_tokens, x.n_columns
        return Projection(lambda: project(torch.empty(shape, device=gpu.device), None, 0, None, None), add_and_norm)


class GroupedExperts:
    """For prefill: sorts the tokens by expert on the device. See jobs.cu and grouped.cu."""

    # The quickest of eleven blockings for the 35B-A3B on an H100, at 4,096 tokens. Jobs shrink to fit shared memory.
    JOB_PAIRS, WARPS, ROWS, REGISTERS = (48, 32), 8, 2, 128
    BLOCK_ROWS = TILE_ROWS * ROWS * WARPS
    PAIR_BYTES = max(2 * 2 * TILE_COLUMNS, 4 * (BLOCK_ROWS + 4))  # of shared memory: two stages, and then the sums

    def __init__(self, gpu: Gpu, weights: Weights, prefix: str, owned: Span, spec: specs.Experts) -> None:
        self._gpu, self._owned, self._n_used = gpu, (owned.start, len(owned)), spec.n_used
        room = gpu.target.shared_bytes - GRID_BYTES
        self._job_pairs = next(n for n in self.JOB_PAIRS if n * self.PAIR_BYTES <= room)
        self._shared = None
        if prefix + "ffn_down_shexp" in weights:
            gate_up = weights.linear(prefix + "ffn_gate_up_shexp", spec.activation)
            self._shared = gate_up, weights.linear(prefix + "ffn_down_shexp")
        macros: dict[str, int | str] = {"USED": spec.n_used, "JOB_PAIRS": self._job_pairs, "JOB_BYTES": 4 * JOB_WORDS}
        self._sort = gpu.kernel(HERE / "jobs.cu", "sort_pairs", **macros)
        self._combine = gpu.kernel(HERE / "jobs.cu", "combine", **macros)
        self._routed = find_ffns(weights, prefix, "exps", len(owned))
        if self._routed:
            (gate, up, down), source = self._routed, HERE / "grouped.cu"
            macros |= {"WARPS": self.WARPS, "ROWS": self.ROWS, "REGISTERS": self.REGISTERS, "GLU": spec.activation}
            macros["BIASED"], self._biases = spec.biases, find_biases(weights, prefix)
            self._gate_up = StackKernel(gpu, source, "grouped", [gate, up], GATED=1, **macros)
            self._down = StackKernel(gpu, source, "grouped", [down, None], GATED=0, **macros)

    def __call__(self, x: Activations, choices: Tensor, addresses: Tensor | None = None) -> Tensor:
        shared = self._shared and self._shared[1].product(self._shared[0].gated(x))
        outputs = self._routed and self._outputs(x, choices, addresses, self._routed.gate.n_rows)
        y = torch.empty(x.n_tokens, x.n_columns, device=self._gpu.device)
        grid = x.n_tokens, -(-x.n_columns // 1024)
        self._combine(grid, 128, choices, *self._owned, outputs, shared, x.n_columns // 8, y)
        return y

    def _outputs(self, x: Activations, choices: Tensor, addresses: Tensor | None, width: int) -> Tensor:
        """fp16 [pairs, n_embd], set where this rank holds the pair's expert."""
        device, n_pairs = self._gpu.device, x.n_tokens * self._n_used
        n_jobs = n_pairs // self._job_pairs + min(n_pairs, self._owned[1])  # each expert may leave one job part full
        order = torch.empty(n_pairs, dtype=torch.int32, device=device)
        jobs = torch.empty(n_jobs, JOB_WORDS, dtype=torch.int32, device=device)
        self._sort((1,), 1024, choices, x.n_tokens, *self._owned, order, jobs, n_jobs)

        hidden = Activations.empty(self._gpu, n_pairs, width, tiled=False)
        outputs = torch.empty(n_pairs, x.n_columns, dtype=torch.float16, device=device)
        n_rows, shared_bytes = self.BLOCK_ROWS, self._job_pairs * self.PAIR_BYTES
        gates, ups, downs = [None] * 3 if addresses is None else addresses
        for kernel, tables, biases, source, target, per_job in (
            (self._gate_up, (gates, ups), self._biases[:2], x, hidden.data, -(-2 * width // n_rows)),
            (self._down, (downs, None), (self._biases[2], None), hidden, outputs, -(-x.n_columns // n_rows)),
        ):
            arguments = *tables, jobs, order, *source.arguments, *source.scaling, target, target.shape[1]
            grid, threads = (n_jobs * per_job,), 32 * self.WARPS
            kernel(grid, threads, *arguments, self._gpu.n_saturated, *biases, shared_bytes=shared_bytes)
        return outputs
