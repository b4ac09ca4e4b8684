"""One copy of a matrix in RAM serves the CPU as it is, and the card once it has been retiled."""

from dataclasses import replace

import msgspec
import pytest
import torch

from htserve.checkpoint.blocks import BLOCKS
from htserve.checkpoint.tiles import tiled_bytes
from htserve.cpu import this_cpu
from htserve.cuda.pinned import PinnedRegion
from htserve.cuda.segments import Segments
from htserve.errors import UserError
from htserve.layers.quantization.gguf import Activations, Weights, load_weights
from htserve.layers.quantization.gguf.activations import NORM_HEADROOM, SQUARES_UNIT
from htserve.layers.quantization.gguf.cpu_stage.stage import CpuStage
from htserve.planning.plan import Layout, Part
from htserve.specs.span import Span
from tests.comparing import relative_error
from tests.emulator import CONSUMER_ARCHS, CompilingGpu
from tests.layers.quantization import test_newer_types as newer
from tests.layers.quantization.matrices import load, random_blocks, random_rows, write_tensors
from tests.tiers import slow_except

INT8_ERROR = 2e-2
written = newer.written


def whole(checkpoint, name):
    tensor = checkpoint.tensors[name]
    return name, tensor.held_type, *(Span(0, size) for size in tensor.shape)


def lay_out(matrices):
    """Each is a list of (tensor, type, rows, columns)."""
    placed, offset = {}, 0
    for name, slices in matrices.items():
        for tensor, type, rows, columns in slices:
            n_bytes = tiled_bytes(type, len(rows), len(columns))
            placed[name] = (*placed.get(name, ()), Part(tensor, type, (rows,), (columns,), offset, n_bytes))
            offset += n_bytes + -n_bytes % 256
    return Layout(placed, {}, offset)


class Staged:
    def __init__(self, checkpoint, layout, gpu):
        self.run = Span(0, layout.n_bytes)
        layout = msgspec.structs.replace(layout, panel_runs=(self.run,))
        self.pinned = PinnedRegion(layout.n_bytes, gpu.device)
        self.on_card = torch.zeros(layout.n_bytes, dtype=torch.uint8, device=gpu.device)
        in_host = Segments([self.pinned.tensor], gpu.device)
        load_weights(checkpoint, layout, in_host, gpu, lambda share: None)
        self.stage = CpuStage(layout, in_host, self.on_card, 11, gpu, this_cpu(2))
        self.weights = Weights(layout, self.on_card, self.on_card.new_empty(0), gpu, cpu_stage=self.stage)

    def retiled(self):
        self.on_card.copy_(self.pinned.tensor)
        self.stage.retilers[self.run]()
        return self.on_card


def check_both_uses(checkpoint, layout, gpu, expected):
    staged = Staged(checkpoint, layout, gpu)
    x = random_rows(gpu, 11, expected.shape[1])
    with staged.stage.decoding():
        (y,) = staged.weights.linear("w")(Activations.of(gpu, x, tiled=True))
    assert relative_error(y, x.cpu() @ expected.T) < INT8_ERROR
    assert staged.retiled().equal(load(checkpoint, layout, gpu).buffer)


@pytest.mark.parametrize("type", slow_except(BLOCKS, "Q6_K"))
def test_every_type_on_a_ragged_shape(tmp_path, gpu, type):
    n_columns = {1: 300, 256: 512}.get(BLOCKS[type].size, 320)
    checkpoint, values = write_tensors(tmp_path / "w.gguf", {"w": (type, (37, n_columns))})
    check_both_uses(checkpoint, lay_out({"w": [whole(checkpoint, "w")]}), gpu, values["w"])


@pytest.mark.slow
@pytest.mark.parametrize("type", newer.TYPES)
def test_the_newer_types(written, gpu, type):
    (checkpoint, values), name, rows, columns = written, f"{type}.weight", newer.ROWS, newer.COLUMNS
    layout = lay_out({"w": [(name, checkpoint.tensors[name].held_type, rows, columns)]})
    expected = torch.from_numpy(values[type][rows.start : rows.stop, columns.start : columns.stop])
    check_both_uses(checkpoint, layout, gpu, expected)


@pytest.mark.slow
@pytest.mark.parametrize("arch", CONSUMER_ARCHS)
def test_retiling_compiles_for_consumer_cards(tmp_path, arch):
    checkpoint, _ = write_tensors(tmp_path / "w.gguf", {it: (it, (16, 256)) for it in ("Q4_K", "IQ2_S", "F32")})
    layout = lay_out({name: [whole(checkpoint, name)] for name in checkpoint.tensors})
    assert len(Staged(checkpoint, layout, CompilingGpu(arch)).retiled()) == layout.n_bytes


def test_an_ffn_finishes_its_norm_and_gives_a_row_the_same_bits_in_any_batch(tmp_path, gpu):
    """The gated result is narrower than its input, whose values would lie in its padding."""
    tensors = {"gate": ("Q8_0", (48, 320)), "up": ("Q8_0", (48, 320)), "down": ("F32", (320, 48))}
    checkpoint, values = write_tensors(tmp_path / "ffn.gguf", tensors)
    gate, up, down = (whole(checkpoint, name) for name in tensors)
    staged = Staged(checkpoint, lay_out({"gate_up": [gate, up], "down": [down]}), gpu)

    def ffn(rows):
        squares = (rows.double().square().sum(1) / SQUARES_UNIT).long()
        x = replace(Activations.of(gpu, rows / NORM_HEADROOM, True), squares=squares, eps=0.5, scale=NORM_HEADROOM)
        with staged.stage.decoding():
            return linears[1].product(linears[0].gated(x)).cpu()

    linears, rows = [staged.weights.linear(name) for name in ("gate_up", "down")], 3 * random_rows(gpu, 11, 320)
    normed, together = torch.rms_norm(rows.cpu(), (320,), eps=0.5), ffn(rows)
    gated = torch.nn.functional.silu(normed @ values["gate"].T) * (normed @ values["up"].T)
    assert relative_error(together, gated @ values["down"].T) < INT8_ERROR
    assert ffn(rows * torch.nan).isnan().all()
    assert ffn(rows[9:10]).equal(together[9:10]) and ffn(rows[:3]).equal(together[:3])


@pytest.mark.slow
def test_weights_that_prefill_could_not_multiply_are_refused(tmp_path, gpu):
    def huge(type, shape, rng):
        blocks = random_blocks(type, shape, rng)
        blocks[:, 1], blocks[:, 4] = 0x50, 63  # a scale of about 32 x 63
        return blocks

    checkpoint, _ = write_tensors(tmp_path / "w.gguf", {"w": ("Q4_K", (16, 256))}, make_blocks=huge)
    with pytest.raises(UserError, match="too much for the Q4_K kernels"):
        Staged(checkpoint, lay_out({"w": [whole(checkpoint, "w")]}), gpu)
