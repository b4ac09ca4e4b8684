"""Products with a matrix for each expert or head, against the gguf package's values in float64."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu, silu

from htserve.checkpoint.blocks import BLOCKS
from htserve.layers.batch import Batch, SeqSpan
from htserve.layers.moe.experts import DirectExperts, GroupedExperts, PlainExperts, find_ffns
from htserve.layers.moe.logits import DecodeLogits
from htserve.layers.moe.router import Chooser
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.activations import SQUARES_UNIT
from htserve.layers.quantization.gguf.heads import HeadLinear
from htserve.layers.quantization.gguf.stack import Stack
from htserve.layers.residual import Residual, evaluate
from htserve.planning.plan import Layout, Part, Vector
from htserve.specs import Experts
from htserve.specs.span import Span
from tests.comparing import relative_error
from tests.layers.quantization.matrices import load, part_bytes, random_rows, write_tensors

N_EXPERTS, N_USED = 6, 2
MIXED = ("Q8_0", "F16", "Q4_0", "Q8_0", "Q8_0", "F16")  # gate, up and down; then the shared expert's
# The decoders are those of every matrix, so the emulator, which compiles slowly, takes only the most unlike.
TYPES = [type if type in ("Q4_K", "IQ2_S") else pytest.param(type, marks=pytest.mark.gpu) for type in BLOCKS]


def random_stacks(folder, gpu, matrices, owned, biases=None):
    """`matrices` maps names to their parts' (type, shape), and `biases` to their length for each expert.

    Of a stack or a bias, the weights hold only the experts `owned`.
    """
    tensors = {f"{name}.{i}": part for name, parts in matrices.items() for i, part in enumerate(parts)}
    vectors = {name: ("F32", (N_EXPERTS, length)) for name, length in (biases or {}).items()}
    checkpoint, values = write_tensors(folder / "stacks.gguf", tensors | vectors)
    placed, offset = dict.fromkeys(matrices, ()), 0
    for tensor, (type, (*stacked, n_rows, n_columns)) in tensors.items():
        stack = owned if stacked else None
        n_bytes = part_bytes(gpu, type, n_rows, n_columns) * len(stack or [0])
        part = Part(tensor, type, (Span(0, n_rows),), (Span(0, n_columns),), offset, n_bytes, stack)
        placed[tensor.rpartition(".")[0]] += (part,)
        offset += n_bytes + -n_bytes % 256
    for name, length in (biases or {}).items():
        vectors[name] = Vector(name, (owned,), (len(owned), length), offset)
        offset += 4 * len(owned) * length
    return load(checkpoint, Layout(placed, vectors, offset), gpu), [value.double() for value in values.values()]


class Layer:
    def __init__(self, folder, gpu, types, n_embd, width, shared_width, owned, activation="swiglu", biased=False):
        self.activate = {"swiglu": silu, "geglu": functools.partial(gelu, approximate="tanh")}[activation]
        matrices = {}
        kinds = ("exps", (N_EXPERTS,), width * bool(owned), types[:3]), ("shexp", (), shared_width, types[3:])
        for suffix, stack, size, (gate, up, down) in kinds:
            if size:
                matrices[f"ffn_gate_up_{suffix}"] = [(type, (*stack, size, n_embd)) for type in (gate, up)]
                matrices[f"ffn_down_{suffix}"] = [(down, (*stack, n_embd, size))]
        lengths = {"ffn_gate_exps.bias": width, "ffn_up_exps.bias": width, "ffn_down_exps.bias": n_embd}
        weights, values = random_stacks(folder, gpu, matrices, owned, lengths if biased else None)
        values, biases = (values[:-3], values[-3:]) if biased else (values, torch.zeros(3, N_EXPERTS))
        self.gpu, self.n_embd, self.weights, self.owned, self.addresses = gpu, n_embd, weights, owned, None
        self.routed = {i: [stack[i] for stack in (*values[:3], *biases)] for i in range(owned.start, owned.stop)}
        self.shared = {0: [*values[-3:], 0, 0, 0]} if shared_width else {}
        self.spec = spec = Experts(N_EXPERTS, N_USED, "softmax", True, activation=activation, biases=biased)
        if gpu:
            self.direct, self.grouped = (
                kind(gpu, weights, "", owned, spec) for kind in (DirectExperts, GroupedExperts)
            )
        else:
            self.direct = self.grouped = PlainExperts(weights, "", owned, spec)

    def relocate(self):
        """Moves each routed matrix to an address of its own, as the cache of offloaded experts does."""
        stacks = [stack.data for stack in find_ffns(self.weights, "", "exps", len(self.owned))]
        self.lines = [[matrix.clone() for matrix in stack] for stack in stacks]
        self.addresses = torch.tensor([[line.data_ptr() for line in row] for row in self.lines], device=self.gpu.device)
        for stack in stacks:
            stack.zero_()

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
        return evaluate(
            experts(Activations.of(self.gpu, x.to(device), tiled), choices.to(device), self.addresses)
        ).cpu()

    def expected(self, x, choices):
        y = torch.zeros(x.shape, dtype=torch.float64)
        for token, row in enumerate(x.double()):
            for nth, (expert, weight) in enumerate(choices[token]):
                if ffn := (self.routed if nth < N_USED else self.shared).get(expert.item()):
                    gate, up, down, gate_bias, up_bias, down_bias = ffn
                    hidden = self.activate(gate @ row + gate_bias) * (up @ row + up_bias)
                    y[token] += weight.view(torch.float32) * (down @ hidden + down_bias)
        return y

    def check(self, experts, n_tokens, tiled):
        x, choices = self.inputs(n_tokens)
        got, expected = self.run(experts, x, choices, tiled), self.expected(x, choices)
        assert ((got - expected).norm(dim=1) <= 5e-3 * expected.norm(dim=1)).all()
        return got

    def check_decoding(self, n_tokens=4):
        """The batched kernels are right, and the kernels for one token give the same bits."""
        together = self.check(self.direct, n_tokens, tiled=True)
        parts = zip(*(rows.split(1) for rows in self.inputs(n_tokens)), strict=True)
        assert not self.gpu or torch.equal(
            torch.cat([self.run(self.direct, *it, tiled=True) for it in parts]), together
        )
        return together


@pytest.fixture(params=["kernels", "twin"])
def device(request, gpu):
    return gpu if request.param == "kernels" else None


@pytest.mark.parametrize("type", TYPES)
def test_experts_of_every_type(gpu, tmp_path, type):
    layer = Layer(tmp_path, gpu, [type] * 6, 256, 256, 0, Span(0, N_EXPERTS))
    layer.check_decoding()
    layer.check(layer.grouped, 5, tiled=False)


def test_experts_take_another_activation(device, tmp_path):
    layer = Layer(tmp_path, device, ["Q8_0"] * 6, 256, 256, 256, Span(0, N_EXPERTS), "geglu")
    layer.check_decoding()
    for tiled in True, False:  # the shared expert's two paths
        layer.check(layer.grouped, 3, tiled)


@pytest.mark.parametrize(("owned", "shared_width"), [(Span(0, 6), 96), (Span(1, 4), 0), (Span(4, 4), 320)])
def test_a_ranks_share_of_ragged_experts(device, tmp_path, owned, shared_width):
    layer = Layer(tmp_path, device, MIXED, 288, 160, shared_width, owned)
    layer.check_decoding(9)
    layer.check(layer.grouped, 1, tiled=True)
    layer.check(layer.grouped, 13, tiled=True)
    layer.check(layer.grouped, 100, tiled=False)


def test_a_decoded_token_has_the_same_bits_in_any_batch(gpu, tmp_path):
    """The rows are long enough for every warp to take several tiles."""
    layer = Layer(tmp_path, gpu, MIXED, 2336, 32, 544, Span(0, N_EXPERTS))
    assert relative_error(layer.check_decoding(), layer.expected(*layer.inputs(4))) < 2e-3


def test_a_large_batch_decodes_as_its_tokens_do_apart(gpu, tmp_path):
    """It takes two groups of unequal size, and its likeliest experts take several jobs."""
    Layer(tmp_path, gpu, MIXED, 32, 32, 32, Span(0, N_EXPERTS)).check_decoding(DirectExperts.GROUP_TOKENS + 3)


def test_a_ranks_biased_experts_decode_to_the_same_bits_wherever_they_lie(gpu, tmp_path):
    """They are wide enough for two slices of `down`, of which only one may add the bias."""
    layer = Layer(tmp_path, gpu, ["Q8_0"] * 6, 32, 1568, 32, Span(1, 4), biased=True)
    in_place = layer.check_decoding()
    layer.relocate()
    assert torch.equal(layer.check_decoding(), in_place)


@pytest.mark.parametrize("n_live", [0, 1])
def test_experts_that_choose_for_themselves_follow_the_router_to_the_bit(gpu, tmp_path, n_live):
    layer, chosen = Layer(tmp_path, gpu, MIXED, 32, 32, 32, Span(0, N_EXPERTS)), set()
    seqs = torch.tensor([SeqSpan(0, 1, n_live, 0, 0, 0)], dtype=torch.int32, device=gpu.device)
    batch, chooser = Batch(*torch.zeros(2, 1), seqs, 1, True, True), Chooser(gpu, layer.spec, None)
    x, choices = Activations.of(gpu, random_rows(gpu, 1, 32) / 16, tiled=True), layer.inputs(1)[1].to(gpu.device)
    for row in random_rows(gpu, 6, N_EXPERTS + 1).split(1):
        logits = row.split(N_EXPERTS, 1)
        chooser(choices, batch, *logits)
        y = evaluate(layer.direct(x, chooser.routing(batch, *logits)))
        assert torch.equal(y, evaluate(layer.direct(x, choices))) and bool(y.any()) == bool(n_live)
        chosen.add(int(choices[0, 0, 0]))
    assert len(chosen) > 1 if n_live else chosen == {-1}


def test_a_routers_logits_in_decoding(gpu, tmp_path):
    """The rows are ragged, and long enough for some warps to take two tiles."""
    weights, matrices = random_stacks(tmp_path, gpu, {"w": [("F32", (40, 2336)), ("Q8_0", (1, 2336))]}, None)
    logits, x = DecodeLogits(gpu, weights, "w"), random_rows(gpu, 11, 2336)
    together, alone = (logits(Activations.of(gpu, rows, tiled=True)) for rows in (x, x[9:10]))
    for matrix, of_all, of_one in zip(matrices, together, alone, strict=True):
        assert relative_error(of_all, x.cpu().double() @ matrix.T) < 2e-3 and torch.equal(of_one, of_all[9:10])


def test_experts_finish_one_norm_and_begin_the_next(gpu, tmp_path):
    """They are wide enough for two slices of `down`, and ragged."""
    layer = Layer(tmp_path, gpu, MIXED, 288, 1568, 0, Span(0, N_EXPERTS))
    (x, choices), eps = layer.inputs(4), 1e-6
    x = x * 2.0 ** (6 - 2 * torch.arange(len(x)))[:, None]
    expected, choices = layer.expected(torch.rms_norm(x, (288,), eps=eps), choices), choices.to(gpu.device)
    before, weight = float(expected.std()) * random_rows(gpu, len(x), 288), random_rows(gpu, 1, 288)[0]

    def unfinished(rows):
        squares = (x[rows].square().sum(1) / SQUARES_UNIT).long().to(gpu.device)
        return replace(Activations.of(gpu, x[rows].to(gpu.device), tiled=True), squares=squares, eps=eps)

    def decoded(rows):
        stream = before[rows].clone()
        y = Residual(stream).next_normed(gpu, eps)
        layer.direct(unfinished(rows), choices[rows]).add_and_norm(stream, weight, y)
        return stream, y.to_float(), y.squares

    assert relative_error(layer.grouped(unfinished(slice(None)), choices), expected) < 5e-3
    total, (stream, normed, squares) = before.cpu().double() + expected, decoded(slice(None))
    assert relative_error(stream, total) < 5e-3
    assert relative_error(normed, torch.rms_norm(total, (288,), weight.cpu().double(), eps)) < 5e-3
    for of_one, of_all in zip(decoded(slice(2, 3)), (stream, normed, squares), strict=True):
        assert torch.equal(of_one[0], of_all[2])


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
