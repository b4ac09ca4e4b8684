"""A mixture of experts. A unit is a whole routed expert (expert parallelism); a shared one is cut as any FFN is."""

from collections.abc import Iterator, Sequence
from typing import Literal

from htserve.specs.ffn import Activation, FeedForward, ffn_width
from htserve.specs.header import Header
from htserve.specs.operator import Operator, Product, peak_bytes
from htserve.specs.reader import TensorReader
from htserve.specs.span import Span
from htserve.specs.tensors import Source, TensorGroup, UnitSlice

Scoring = Literal["softmax", "sigmoid"]
SCORINGS: dict[int, Scoring] = {1: "softmax", 2: "sigmoid"}  # by `expert_gating_func`

MAX_EXPERTS, MAX_USED, MAX_GROUPS = 1024, 16, 32  # what the kernels are built for


class Experts(Operator, frozen=True):
    n_experts: int
    n_used: int
    scoring: Scoring
    normalize: bool  # the chosen weights are rescaled to sum to 1
    scale: float = 1.0
    n_groups: int = 1
    n_groups_used: int = 1
    score_bias: bool = False  # the file may have one
    shared: Literal["none", "plain", "gated"] = "none"
    activation: Activation = "swiglu"
    biases: bool = False  # of the router's logits, and of each routed expert's three products
    logit_scale: float = 1.0

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        n_experts, n_embd, width = self.n_experts, tensors.n_embd, ffn_width(tensors, "ffn_down_exps")
        router, vectors = [tensors.whole("ffn_gate_inp", n_experts, n_embd)], {}
        if self.score_bias and tensors.has("exp_probs_b.bias"):
            vectors["exp_probs_b.bias"] = tensors.vector("exp_probs_b.bias", n_experts)
        if self.biases:
            vectors["ffn_gate_inp.bias"] = tensors.vector("ffn_gate_inp.bias", n_experts)
        if tensors.has("ffn_down_exps.scale"):  # a factor of the expert's weight
            vectors["ffn_down_exps.scale"] = tensors.vector("ffn_down_exps.scale", n_experts)
        if self.shared == "gated":
            router.append(tensors.one_row("ffn_gate_inp_shexp.weight"))
        yield tensors.replicated({"ffn_gate_inp": router}, vectors)

        if tensors.has("ffn_gate_up_exps.weight"):
            fused = tensors.tensor("ffn_gate_up_exps.weight", n_experts, 2 * width, n_embd)
            gate_up = [Source(fused, (Span(start, start + width),), (Span(0, n_embd),), True) for start in (0, width)]
        else:
            gate_up = [tensors.stack(f"ffn_{part}_exps", n_experts, width, n_embd) for part in ("gate", "up")]
        down = tensors.stack("ffn_down_exps", n_experts, n_embd, width)
        sizes = {"ffn_gate_exps.bias": width, "ffn_up_exps.bias": width, "ffn_down_exps.bias": n_embd}
        biases = {name: tensors.cut(name, [UnitSlice(1)], n_experts, n) for name, n in sizes.items() if self.biases}
        yield tensors.sharded(self, n_experts, 1, {"ffn_gate_up_exps": gate_up, "ffn_down_exps": [down]}, biases)
        if self.shared != "none":
            yield from FeedForward(self.activation, "_shexp").groups(tensors)

    def token_bytes(self, products: Sequence[Product]) -> int:
        """A token's experts all finish before they are summed, so both outputs are alive together."""
        n_outputs = sum(product.n_outputs for product in products)
        return self.n_used * (peak_bytes(products, output_bytes=0) + 4 * n_outputs)

    @property
    def active_share(self) -> float:
        return self.n_used / self.n_experts


def read_experts(gguf: Header, *, scoring: Scoring = "softmax", normalize: bool = True) -> Experts:
    """`scoring` and `normalize` hold where the file does not say."""
    n_experts = gguf.count("expert_count", least=2)
    n_groups = gguf.count("expert_group_count", 1, least=0) or 1
    n_groups_used = gguf.count("expert_group_used_count", most=n_groups) if n_groups > 1 else 1
    if n_experts % n_groups or n_experts < 2 * n_groups:
        raise gguf.unsupported(f"{n_experts} experts in {n_groups} groups")
    n_used = gguf.count("expert_used_count", most=n_experts // n_groups * n_groups_used)
    for count, most, what in (
        (n_experts, MAX_EXPERTS, "experts"),
        (n_used, MAX_USED, "experts for each token"),
        (n_groups, MAX_GROUPS, "groups of experts"),
    ):
        if count > most:
            raise gguf.unsupported(f"{count} {what} (up to {most} work)")
    function = gguf.count("expert_gating_func", 0, least=0)
    if function and function not in SCORINGS:
        raise gguf.unsupported(f"expert gating function {function} (softmax and sigmoid work)")
    return Experts(
        n_experts=n_experts,
        n_used=n_used,
        scoring=SCORINGS.get(function, scoring),
        normalize=gguf.boolean("expert_weights_norm", normalize),
        scale=gguf.amount("expert_weights_scale", 1.0, zero=True) or 1.0,
        n_groups=n_groups,
        n_groups_used=n_groups_used,
    )


def block_ffn(gguf: Header, index: int, experts: Experts | None) -> Experts | FeedForward:
    """A sparse model may have dense blocks too, which their tensors tell apart."""
    return experts if experts and f"blk.{index}.ffn_down.weight" not in gguf.tensors else FeedForward()
