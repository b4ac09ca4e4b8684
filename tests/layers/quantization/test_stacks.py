"""Products with a matrix for each expert or head, against the gguf package's values in float64."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu, silu

from htserve.checkpoint.blocks import BLOCKS
from htserve.layers.moe.experts import DirectExperts, GroupedExperts, PlainExperts
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.activations import SQUARES_UNIT
from htserve.layers.quantization.gguf.heads import HeadLinear
from htserve.layers.quantization.gguf.stack import Stack
from htserve.layers.residual import Residual, evaluate
from htserve.planning.plan import Layout, Part
from htserve.specs import Experts
from htserve.specs.span import Span
from tests.comparing import relative_error
from tests.layers.quantization.matrices import load, part_bytes, random_rows, write_tensors

N_EXPERTS, N_USED = 6, 2
MIXED = ("Q8_0", "F16", "Q4_0", "Q8_0", "Q8_0", "F16")  # gate, up and down; then the shared expert's
# The decoders are those of every matrix, so the emulator, which compiles slowly, takes only the most unlike.
TYPES = [type if type in ("Q4_K", "IQ2_S") else pytest.param(type, marks=pytest.mark.gpu) for type in BLOCKS]


def random_stacks(folder, gpu, matrices, owned):
    """`matrices` maps names to their parts' (type, shape). Of a stack, the weights hold only those `owned`."""
    tensors = {f"{name}.{i}": part for name, parts in matrices.items() for i, part in enumerate(parts)}
    checkpoint, values = write_tensors(folder / "stacks.gguf", tensors)
    placed, offset = dict.fromkeys(matrices, ()), 0
    for tensor, (type, (*stacked, n_rows, n_columns)) in tensors.items():
        stack = owned if stacked else None
        n_bytes = part_bytes(gpu, type, n_rows, n_columns) * len(stack or [0])
        part = Part(tensor, type, (Span(0, n_rows),), (Span(0, n_columns),), offset, n_bytes, stack)
        placed[tensor.rpartition(".")[0]] += (part,)
        offset += n_bytes + -n_bytes % 256
    return load(checkpoint, Layout(placed, {}, offset), gpu), [value.double() for value in values.values()]


class Layer:
    def __init__(self, folder, gpu, types, n_embd, width, shared_width, owned, activation="swiglu"):
        self.activate = {"swiglu": silu, "geglu": functools.partial(gelu, approximate="tanh")}[activation]
        matrices = {}
        kinds = ("exps", (N_EXPERTS,), width * bool(owned), types[:3]), ("shexp", (), shared_width, types[3:])
        for suffix, stack, size, (gate, up, down) in kinds:
            if size:
                matrices[f"ffn_gate_up_{suffix}"] = [(type, (*stack, size, n_embd)) for type in (gate, up)]
                matrices[f"ffn_down_{suffix}"] = [(down, (*stack, n_embd, size))]
        weights, values = random_stacks(folder, gpu, matrices, owned)
        self.gpu, self.n_embd = gpu, n_embd
        self.routed = {expert: [stack[expert] for stack in values[:3]] for expert in range(owned.start, owned.stop)}
        self.shared = {0: values[-3:]} if shared_width else {}
        spec = Experts(N_EXPERTS, N_USED, "softmax", True, activation=activation)
        if gpu:
            self.direct, self.grouped = (
                kind(gpu, weights, "", owned, spec) for kind in (DirectExperts, GroupedExperts)
            )
        else:
            self.direct = self.grouped = PlainExperts(weights, "", owned, spec)

    def inputs(self, n_tokens):
        """Low experts are far likelier, so some fill several jobs and others hardly one. Token 1 is padding."""
        generator = torch.Generator().manual_seed(n_tokens)
        odds = 0.4 ** torch.arange(N_EXPERTS).expand(n_tokens, -1)
        experts = torch.cat([odds.multinomial(N_USED, generator=generator), torch.zeros(n_tokens, 1)], 1).int()
        weights = torch.rand(experts.shape, generator=generator)
        experts[1:2], weights[1:2] = -1, 0
        return random_rows(None, n_tokens, self.n_embd) / 16, torch.stack([experts, weights.view(torch.int32)], 2)

    def run(self, experts, x, choices, tiled):
        device = self.gpu.device if self.gpu else "cpu"
        return evaluate(experts(Activations.of(self.gpu, x.to(device), tiled), choices.to(device))).cpu()

    def expected(self, x, choices):
        y = torch.zeros(x.shape, dtype=torch.float64)
        for token, row in enumerate(x.double()):
            for nth, (expert, weight) in enumerate(choices[token]):
                if ffn := (self.routed if nth < N_USED else self.shared).get(expert.item()):
                    gate, up, down = ffn
                    y[token] += weight.view(torch.float32) * down @ (self.activate(gate @ row) * (up @ row))
        return y

    def check(self, experts, n_tokens, tiled):
        x, choices = self.inputs(n_tokens)
        got, expected = self.run(experts, x, choices, tiled), self.expected(x, choices)
        assert ((got - expected).norm(dim=1) <= 5e-3 * expected.norm(dim=1)).all()


@pytest.fixture(params=["kernels", "twin"])
def device(request, gpu):
    return gpu if request.param == "kernels" else None


@pytest.mark.parametrize("type", TYPES)
def test_experts_of_every_type(gpu, tmp_path, type):
    layer = Layer(tmp_path, gpu, [type] * 6, 256, 256, 0, Span(0, N_EXPERTS))
    layer.check(layer.direct, 3, tiled=True)
    layer.check(layer.grouped, 5, tiled=False)


def test_experts_take_another_activation(device, tmp_path):
    layer = Layer(tmp_path, device, ["Q8_0"] * 6, 256, 256, 256, Span(0, N_EXPERTS), "geglu")
    layer.check(layer.direct, 3, tiled=True)
    for tiled in True, False:  # the shared expert's two paths
        layer.check(layer.grouped, 3, tiled)


@pytest.mark.parametrize(("owned", "shared_width"), [(Span(0, 6), 96), (Span(1, 4), 0), (Span(4, 4), 320)])
def test_a_ranks_share_of_ragged_experts(device, tmp_path, owned, shared_width):
    layer = Layer(tmp_path, device, MIXED, 288, 160, shared_width, owned)
    layer.check(layer.direct, 9, tiled=True)
    layer.check(layer.grouped, 1, tiled=True)
    layer.check(layer.grouped, 13, tiled=True)
    layer.check(layer.grouped, 100, tiled=False)


def test_a_decoded_token_has_the_same_bits_in_any_batch(gpu, tmp_path):
    """The rows are long enough for every warp to take several tiles."""
    layer = Layer(tmp_path, gpu, MIXED, 2336, 32, 544, Span(0, N_EXPERTS))
    x, choices = layer.inputs(4)
    together = layer.run(layer.direct, x, choices, tiled=True)
    assert relative_error(together, layer.expected(x, choices)) < 2e-3
    assert torch.equal(layer.run(layer.direct, x[3:], choices[3:], tiled=True), together[3:])


def test_experts_finish_one_norm_and_begin_the_next(gpu, tmp_path):
    """They are wide enough for two slices of `down`, and ragged."""
    layer = Layer(tmp_path, gpu, MIXED, 288, 1568, 0, Span(0, N_EXPERTS))
    (x, choices), eps = layer.inputs(3), 1e-6
    x = x * torch.tensor([[64.0], [1.0], [0.25]])
    squares = (x.square().sum(1) / SQUARES_UNIT).long().to(gpu.device)
    unfinished = replace(Activations.of(gpu, x.to(gpu.device), tiled=True), squares=squares, eps=eps)
    expected, choices = layer.expected(torch.rms_norm(x, (288,), eps=eps), choices), choices.to(gpu.device)
    assert relative_error(layer.grouped(unfinished, choices), expected) < 5e-3

    stream, weight = float(expected.std()) * random_rows(gpu, 3, 288), random_rows(gpu, 1, 288)[0]
    total, y = stream.cpu().double() + expected, Residual(stream).next_normed(gpu, eps)
    layer.direct(unfinished, choices).add_and_norm(stream, weight, y)
    assert relative_error(stream, total) < 5e-3
    assert relative_error(y.to_float(), torch.rms_norm(total, (288,), weight.cpu().double(), eps)) < 5e-3


def test_outputs_beyond_fp16_survive_prefill(gpu, tmp_path):
    layer = Layer(tmp_path, gpu, MIXED, 288, 160, 0, Span(0, N_EXPERTS))
    x, choices = layer.inputs(4)
    x *= 400
    expected = layer.expected(x, choices)
    assert (
        expected.abs().max() > 65504
        and relative_error(layer.run(layer.grouped, x, choices, tiled=True), expected) < 2e-3
    )


def check_heads(folder, gpu, type, n_columns, transposed):
    """The second run of rows of each of three heads, cut from one matrix."""
    weights, (matrix,) = random_stacks(folder, gpu, {"w": [(type, (3 * 192, n_columns))]}, None)
    linear = HeadLinear(gpu, Stack.parts(weights, "w", 3)[0].split(32, 160)[1], transposed)
    matrices = matrix.unflatten(0, (3, 192))[:, 32:]
    n_inputs = 160 if transposed else n_columns
    x = random_rows(gpu, 11, 3 * (n_inputs + 32)).unflatten(1, (3, -1))[..., :n_inputs]
    y = linear(x)
    assert (
        relative_error(y, torch.einsum("thr,hrc->thc" if transposed else "thc,hrc->thr", x.cpu().double(), matrices))
        < 1e-3
    )
    assert not gpu or torch.equal(linear(x[9:10]), y[9:10])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("type", TYPES)
def test_heads_of_every_type(gpu, tmp_path, type, transposed):
    check_heads(tmp_path, gpu, type, 512, transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_heads_that_end_inside_a_tile(device, tmp_path, transposed):
    check_heads(tmp_path, device, "Q8_0", 288, transposed)
