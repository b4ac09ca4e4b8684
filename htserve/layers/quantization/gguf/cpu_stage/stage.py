"""A rank's CPU stage, and a matrix of it as layers see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from htserve.checkpoint.tiles import TILE_COLUMNS, column_tiles
from htserve.cpu import Cpu
from htserve.cpu.job import Job
from htserve.cpu.kernel import Call
from htserve.cuda import Gpu
from htserve.cuda.host_function import launch_host_function
from htserve.layers.cpu import glu
from htserve.layers.quantization.gguf.activations import SQUARES_UNIT, Activations
from htserve.layers.quantization.gguf.cpu_stage.mailbox import Mailbox
from htserve.layers.quantization.gguf.cpu_stage.retile import Retiler
from htserve.layers.quantization.gguf.linear import Buffer, Linear
from htserve.layers.quantization.gguf.panels.matrices import SOURCE as MATMUL
from htserve.layers.quantization.gguf.panels.matrices import Matrices, Panels
from htserve.planning.plan import Layout
from htserve.specs.span import Span

INPUTS = Path(__file__).with_name("inputs.cpp")


class CpuStage:
    """`in_host` is the layout's bytes where they are kept, and `on_card` where a prefill pass copies them to."""

    def __init__(self, layout: Layout, in_host: Buffer, on_card: Buffer, max_tokens: int, gpu: Gpu, cpu: Cpu) -> None:
        self.in_host, self.gpu, self.cpu = in_host, gpu, cpu
        self.mailbox = Mailbox(layout.matrices_in(*layout.panel_runs), max_tokens, gpu.device)
        self.retilers: dict[Span, Retiler] = {
            run: Retiler((part for parts in layout.matrices_in(run) for part in parts), on_card, gpu, cpu)
            for run in layout.panel_runs
        }
        self.is_decoding = False
        self._jobs: dict[tuple[tuple[int, bytes], ...], Job] = {}  # a stream or a graph may call one at any later time

    def launch(self, calls: list[Call]) -> None:
        """As one step of the card's current stream."""
        key = tuple((call.address, call.cells) for call in calls)
        if key not in self._jobs:
            self._jobs[key] = self.cpu.job(calls)
        launch_host_function(self.gpu.device, self._jobs[key].function, self._jobs[key].argument)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Meanwhile the CPU makes the products, however many rows they have. So no row's bits depend on its batch."""
        self.is_decoding = True
        try:
            yield
        finally:
            self.is_decoding = False


class StageLinear(Linear):
    """It is `on_card`, unless the stage is decoding. Then a product is two copies with a host function between them.

    A gated result stays in the mailbox as fp32, where the down projection finds it.
    """

    def __init__(self, stage: CpuStage, on_card: Linear) -> None:
        super().__init__(on_card.parts, on_card.activation)
        self._stage, self._on_card, self._mailbox, cpu = stage, on_card, stage.mailbox, stage.cpu
        panels = [Panels.of(part, stage.in_host) for part in self.parts]
        self._matrices = Matrices(cpu, panels, TILE_COLUMNS * column_tiles(self.n_columns))
        self._untile, self._clear = (cpu.kernel(INPUTS, name) for name in ("untile", "clear"))
        self._product, self._glu = cpu.kernel(MATMUL, "product"), cpu.kernel(glu.SOURCE, self.activation)

    def product(self, x: Activations) -> Tensor:
        if not self._stage.is_decoding:
            return self._on_card.product(x)
        product = self._mailbox.product(x.n_tokens, self.width)
        self._stage.launch(self._multiplying(x, product))
        return torch.empty(product.shape, device=self._stage.gpu.device).copy_(product, non_blocking=True)

    def gated(self, x: Activations) -> Activations:
        if not self._stage.is_decoding:
            return self._on_card.gated(x)
        product, n_columns = self._mailbox.product(x.n_tokens, self.width), self.parts[0].n_rows
        rows = self._mailbox.rows(x.n_tokens, n_columns)
        gating = self._glu.call(*(product[:, span] for span in self.spans), rows[:, :n_columns])
        self._stage.launch([*self._multiplying(x, product), gating, self._clear.call(rows[:, n_columns:])])
        return Activations(rows, x.n_tokens, n_columns, tiled=True)

    def select(self, tiles: Tensor, x: Activations) -> Tensor:
        raise NotImplementedError("a CPU stage holds no head")

    def lookup(self, ids: Tensor, first_row: int) -> Tensor:
        raise NotImplementedError("a CPU stage holds no embedding")

    def dequantize(self) -> Tensor:
        raise NotImplementedError("a CPU stage's matrices are on the card only during a prefill pass")

    def _multiplying(self, x: Activations, product: Tensor) -> list[Call]:
        """Queues the copy of an input that is on the card."""
        mailbox, rows = self._mailbox, self._mailbox.rows(x.n_tokens, self.n_columns)
        multiplying = self._product.call(self._matrices.table, rows, mailbox.scratch[: x.n_tokens], product)
        if x.data.data_ptr() == rows.data_ptr():
            return [multiplying]
        assert x.tiled and x.n_columns == self.n_columns
        halves = mailbox.halves(*x.data.shape).copy_(x.data, non_blocking=True)
        squares = None if x.squares is None else mailbox.squares[: x.n_tokens].copy_(x.squares, non_blocking=True)
        return [self._untile.call(halves, x.scale, squares, SQUARES_UNIT / x.n_columns, x.eps, rows), multiplying]
