"""A rank's experts, called as those of moe/experts.py are."""

from pathlib import Path

import torch
from torch import Tensor

from htserve import specs
from htserve.cpu import Cpu
from htserve.layers.cpu.glu import gated_unit
from htserve.layers.cpu.known import require_known
from htserve.layers.moe.experts import Biases, Ffns, find_biases, find_ffns
from htserve.layers.quantization.gguf import Activations, Weights
from htserve.layers.quantization.gguf.panels.matrices import Matrices, Panels
from htserve.specs.span import Span

SOURCE = Path(__file__).with_suffix(".cpp")
JOB_WORDS = 3  # the int32s in `struct Job`


class CpuExperts:
    def __init__(self, cpu: Cpu, weights: Weights, prefix: str, owned: Span, spec: specs.Experts) -> None:
        require_known(spec)
        self._kinds: list[tuple[ExpertStack, slice]] = []
        if routed := find_ffns(weights, prefix, "exps", len(owned)):
            self._kinds.append((ExpertStack(cpu, routed, find_biases(weights, prefix), owned, spec), slice(-1)))
        if shared := find_ffns(weights, prefix, "shexp", 1):
            self._kinds.append((ExpertStack(cpu, shared, [None] * 3, Span(0, 1), spec), slice(-1, None)))

    def __call__(self, x: Activations, choices: Tensor, addresses: Tensor | None = None) -> Tensor:
        y = None
        for stack, columns in self._kinds:
            y = stack(x.data, choices[:, columns], y)
        assert y is not None
        return y


class ExpertStack:
    """Experts of one shape: the routed ones, or the shared one. See experts.cpp."""

    def __init__(self, cpu: Cpu, ffns: Ffns, biases: Biases, owned: Span, spec: specs.Experts) -> None:
        self._owned, self._biases, self._glu = owned, biases, gated_unit(cpu, spec.activation)
        self._gate_up, self._down = (
            Matrices(cpu, [Panels(it.data, it.type, it.n_rows) for it in stacks], stacks[0].n_columns)
            for stacks in ([ffns.gate, ffns.up], [ffns.down])
        )
        self._sort, self._products, self._add_biases, self._combine = (
            cpu.kernel(SOURCE, name) for name in ("sort_pairs", "expert_products", "add_biases", "combine")
        )

    def __call__(self, x: Tensor, choices: Tensor, earlier: Tensor | None) -> Tensor:
        n_tokens, n_choices, _ = choices.shape
        n_pairs = n_tokens * n_choices
        jobs = torch.empty(min(n_pairs, len(self._owned)) + 1, JOB_WORDS, dtype=torch.int32)
        tokens, places = torch.empty(2, n_tokens, n_choices, dtype=torch.int32)
        self._sort(choices, self._owned.start, len(self._owned), jobs, tokens.flatten(), places)

        def multiply(matrices: Matrices, biases: Biases, rows: Tensor, taken: Tensor | None) -> list[Tensor]:
            product = torch.empty(n_pairs, matrices.width)
            self._products(matrices.table, jobs, taken, rows, matrices.scratch(n_pairs), product)
            parts = list(product.chunk(len(biases), 1))
            for part, bias in zip(parts, biases, strict=True):
                if bias is not None:
                    self._add_biases(jobs, bias, part)
            return parts

        hidden = self._glu(*multiply(self._gate_up, self._biases[:2], x, tokens.flatten()))
        (outputs,) = multiply(self._down, self._biases[2:], hidden, None)
        y = torch.empty(x.shape)
        self._combine(choices, places, outputs, earlier, y)
        return y
