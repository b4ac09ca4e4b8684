"""Chooses each token's experts, and weighs them."""

from pathlib import Path

import torch
from torch import Tensor

from htserve import specs
from htserve.cpu import Cpu
from htserve.cuda import Gpu
from htserve.layers.batch import Batch
from htserve.layers.context import RankContext
from htserve.layers.cpu.known import knows
from htserve.layers.moe.experts import CHOICE_WORDS
from htserve.layers.moe.logits import DecodeLogits
from htserve.layers.moe.routing import Routing, routing_macros
from htserve.layers.quantization.gguf import Activations

SOURCE = Path(__file__).with_suffix(".cu")
CPU_SOURCE = Path(__file__).parents[1] / "cpu/router.cpp"
WARPS = 4


class Router:
    """Cards round differently, and a near tie must not send a token two ways. So rank 0 chooses for all."""

    def __init__(self, ctx: RankContext, index: int, spec: specs.Experts) -> None:
        self._ctx, self._n_choices = ctx, spec.n_used + 1
        matrix = f"blk.{index}.ffn_gate_inp"
        self._linear = ctx.weights.linear(matrix)
        self._decode = DecodeLogits(ctx.gpu, ctx.weights, matrix) if ctx.gpu else self._linear
        names = "exp_probs_b.bias", "ffn_gate_inp.bias", "ffn_down_exps.scale"
        bias, logit_bias, factors = (ctx.optional_vector(f"blk.{index}.{name}") for name in names)
        self._choose = Chooser(ctx.gpu, spec, bias, logit_bias, factors, ctx.cpu)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        """Choices, as experts.py describes them."""
        choices = self._ctx.empty(batch.n_rows, self._n_choices, CHOICE_WORDS, dtype=torch.int32)
        if self._ctx.tp.rank == 0:
            self._choose(choices, batch.by_row, *self._logits(x, batch))
        return self._ctx.tp.broadcast(choices, 0)

    def routing(self, x: Activations, batch: Batch) -> Routing:
        """For kernels that make the choices themselves."""
        return self._choose.routing(batch.by_row, *self._logits(x, batch))

    def _logits(self, x: Activations, batch: Batch) -> list[Tensor]:
        return self._decode(x) if batch.decoding else self._linear(x)


class Chooser:
    """Takes the experts with the highest scores plus `bias`, and of equals the first. The bias is no part of a weight.

    Only the best groups count. DeepSeek V2, whose scores are a softmax, judges a group by its best expert; V3, whose
    scores are sigmoids, by its best two.
    """

    def __init__(
        self,
        gpu: Gpu | None,
        spec: specs.Experts,
        bias: Tensor | None,
        logit_bias: Tensor | None = None,
        factors: Tensor | None = None,
        cpu: Cpu | None = None,
    ) -> None:
        """Each tensor has a value for each expert. `factors` multiply the finished weights."""
        self._spec, self._bias, self._sigmoid = spec, bias, spec.scoring == "sigmoid"
        self._logit_bias, self._factors = logit_bias, factors
        self._on_cpu = cpu and knows(spec) and cpu.kernel(CPU_SOURCE, "choose")
        self._kernel = gpu and gpu.kernel(SOURCE, "choose", CHOICE_BYTES=4 * CHOICE_WORDS, **routing_macros(spec))

    def __call__(self, choices: Tensor, batch: Batch, logits: Tensor, shared_logits: Tensor | None = None) -> None:
        """fp32 [rows, experts] and [rows, 1], with one stride. Without a logit, the shared expert weighs 1."""
        if self._kernel:
            routing = self.routing(batch, logits, shared_logits)
            self._kernel((-(-len(choices) // WARPS),), 32 * WARPS, *routing, len(choices), choices)
            return
        if self._on_cpu:
            spec = self._spec
            scoring = spec.logit_scale, self._logit_bias, self._sigmoid, self._bias, spec.n_groups, spec.n_groups_used
            weighing = spec.normalize, spec.scale, self._factors
            self._on_cpu(batch.seqs, batch.width, logits, shared_logits, *scoring, *weighing, choices)
            return
        experts, weights = choices[..., 0], choices[..., 1].view(torch.float32)
        experts[:, :-1], weights[:, :-1] = self._plain(self.adjusted(logits))
        experts[:, -1:], weights[:, -1:] = 0, 1 if shared_logits is None else shared_logits.sigmoid()
        for seq in batch.host_seqs:
            padding = slice(seq.live_rows.stop, seq.first_row + seq.n_rows)
            experts[padding], weights[padding] = -1, 0

    def routing(self, batch: Batch, logits: Tensor, shared_logits: Tensor | None = None) -> Routing:
        weighing = self._bias, self._spec.scale, self._spec.logit_scale, self._logit_bias, self._factors
        return Routing(batch.seqs, batch.n_seqs, logits, shared_logits, logits.stride(0), *weighing)

    def adjusted(self, logits: Tensor) -> Tensor:
        return logits * self._spec.logit_scale + (0 if self._logit_bias is None else self._logit_bias)

    def _plain(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        scores = logits.sigmoid() if self._sigmoid else logits.softmax(1)
        groups = (scores if self._bias is None else scores + self._bias).unflatten(1, (spec.n_groups, -1))
        merits = groups.topk(1 + self._sigmoid).values.sum(2)
        kept = torch.zeros_like(merits, dtype=torch.bool).scatter_(1, _best(merits, spec.n_groups_used), True)
        experts = _best(groups.where(kept[..., None], -torch.inf).flatten(1), spec.n_used)
        weights = scores.gather(1, experts)
        if spec.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return experts, weights * spec.scale * (1 if self._factors is None else self._factors[experts])


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
