"""Measures, once for a card and a shape of matrix, which launches and which prefill path are fastest there."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import torch
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from htserve import __version__
from htserve.checkpoint.tiles import TILE_COLUMNS, column_tiles
from htserve.cuda import Gpu
from htserve.cuda.compiler import cached_file
from htserve.layers.quantization.gguf.activations import Activations
from htserve.layers.quantization.gguf.int8.product import MAX_COLUMNS, Int8Launch, int8_launches
from htserve.layers.quantization.gguf.launches import BUCKETS, SELECTING, UNSPLIT, Launch
from htserve.layers.quantization.gguf.tiled import TiledLinear, accumulating_in_half
from htserve.planning.plan import Part
from htserve.specs.span import Span

MIN_TUNED_BYTES = 4 << 20  # a smaller matrix's time goes to starting and ending, whatever the launch
MAX_NEIGHBOUR_BYTES = 256 << 20  # a larger one, such as the head, would drown the matrix that is being timed
N_TURNS = 6  # products of one shape in a timing, each of another layer's matrix if there are enough
DEFAULTS_LEAD = 0.04  # with few tokens and kernels that overlap, a smaller win here may be a loss in a whole step
CROSSOVERS = (64, 128, 192, 256, 384, 512)
MIN_SPEEDUP = 1.2  # that is worth a loss of precision
HALF_SUMS_MAX_ERROR, INT8_MAX_ERROR = 1e-2, 2e-2
TIMED_TOKENS = 1024
INT8_MIN_ROWS, INT8_MIN_COLUMNS = 2048, 1024  # a smaller product saves too little to pay for quantizing its tokens

Stopwatch = Callable[[Callable[[], object]], float]
Result = TypeVar("Result")


class PrefillPaths(Struct, frozen=True):
    """How a card runs prompts. GeForce cards are twice as fast with sums in fp16, and twice again in int8."""

    max_tiled_tokens: int = 128
    half_sums_speedup: float = 1.0
    half_sums_error: float = 0.0  # of one product on random data, relative to accumulating in fp32
    fastest_int8: Int8Launch | None = None
    int8_speedup: float = 1.0  # over cuBLAS with the sums that were chosen
    int8_error: float = 0.0

    @property
    def half_sums(self) -> bool:
        return self.half_sums_speedup >= MIN_SPEEDUP and self.half_sums_error <= HALF_SUMS_MAX_ERROR

    @property
    def int8(self) -> Int8Launch | None:
        return self.fastest_int8 if self.int8_speedup >= MIN_SPEEDUP and self.int8_error <= INT8_MAX_ERROR else None

    def __str__(self) -> str:
        paths = f"cuBLAS with {'fp16' if self.half_sums else 'fp32'} sums"
        if self.int8:
            paths = f"int8 for the matrices that suit it, and otherwise {paths}"
        found = f"fp16 sums: {self.half_sums_speedup:.2f} times as fast, error {self.half_sums_error:.1e}"
        if self.fastest_int8:
            found += f"; int8: {self.int8_speedup:.2f} times as fast, error {self.int8_error:.1e}"
        return f"Above {self.max_tiled_tokens} tokens, prefill uses {paths} ({found})."


def suits_int8(linear: TiledLinear) -> bool:
    return linear.n_rows >= INT8_MIN_ROWS and INT8_MIN_COLUMNS <= linear.n_columns <= MAX_COLUMNS


class GraphStopwatch:
    """Gives the least seconds of a few replays of some work as a CUDA graph.

    `wait_for_quiet` returns once no other thread uses the card, which would spoil the capture and the time.
    """

    def __init__(self, wait_for_quiet: Callable[[], object] = lambda: None) -> None:
        self._wait_for_quiet = wait_for_quiet
        self._stream = torch.cuda.Stream()  # just one, since cuBLAS keeps a workspace for each

    def __call__(self, work: Callable[[], object]) -> float:
        self._wait_for_quiet()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the last graph's memory, which could not be freed during a capture
        with torch.cuda.stream(self._stream):
            work()  # loads its kernels
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            work()
            graph.capture_end()
            events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
            for event in events:
                graph.replay()
                event.record()
            events[-1].synchronize()
        return float(min(start.elapsed_time(stop) for start, stop in itertools.pairwise(events))) / 1e3


class Calibration:
    """Times the model's own matrices, whatever their bytes are yet, and keeps each answer in the cache of kernels."""

    def __init__(self, gpu: Gpu, card: str, stopwatch: Stopwatch) -> None:
        self._gpu, self._card, self._stopwatch = gpu, card, stopwatch

    def tune(self, linears: Sequence[TiledLinear]) -> None:
        """Sets their launches, and asks for their kernels. They come in the order in which the model runs them."""
        shapes: dict[object, list[TiledLinear]] = {}
        for linear in linears:
            if _n_bytes(linear) >= MIN_TUNED_BYTES:
                shapes.setdefault(_shape(linear), []).append(linear)

        def measure(alike: list[TiledLinear]) -> dict[int, Launch]:
            for linear, *_ in shapes.values():  # so that all compile at once
                for launch in itertools.chain(*linear.candidates.values()):
                    linear.kernel(launch)
            return {bucket: self._fastest(alike, bucket, linears) for bucket in BUCKETS}

        for alike in shapes.values():
            launches = self._cached(alike[0], dict[int, Launch], functools.partial(measure, alike))
            for linear in alike:
                linear.launches = dict(launches)
        for linear in linears:
            for launch in *linear.launches.values(), UNSPLIT, *[SELECTING] * (len(linear.parts) == 1):
                linear.kernel(launch)

    def prefill(
        self, linear: TiledLinear, for_int8: TiledLinear | None, allow_low_precision: bool = True
    ) -> PrefillPaths:
        """Judges by one large matrix, and int8 by one that may use it."""
        if _n_bytes(linear) < MIN_TUNED_BYTES:
            return PrefillPaths()
        measure = functools.partial(self._measure_prefill, linear, for_int8, allow_low_precision)
        return self._cached(linear, PrefillPaths, measure, allow_low_precision, for_int8 and _shape(for_int8))

    def _fastest(self, alike: list[TiledLinear], bucket: int, linears: Sequence[TiledLinear]) -> Launch:
        """Kernels overlap, and one that is quick alone may hold up the next. So each is timed with its neighbours."""
        turns = []
        for linear in (alike * N_TURNS)[:N_TURNS]:
            place = linears.index(linear)
            around = linears[max(0, place - 1) : place + 2]
            turns += [each for each in around if each is linear or _n_bytes(each) <= MAX_NEIGHBOUR_BYTES]

        launches = alike[0].candidates[bucket]
        overlaps = self._gpu.target.starts_early and bucket == BUCKETS[0]

        def cost(launch: Launch) -> float:
            for linear in alike:
                linear.launches[bucket] = launch
            lead = DEFAULTS_LEAD if overlaps and launch == launches[0] else 0
            return self._seconds(turns, bucket, tiled=True) * (1 - lead)

        return min(launches, key=cost)

    def _measure_prefill(
        self, linear: TiledLinear, for_int8: TiledLinear | None, allow_low_precision: bool
    ) -> PrefillPaths:
        def seconds(timed: TiledLinear, n_tokens: int, half_sums: bool, int8: Int8Launch | None = None) -> float:
            timed.half_sums = half_sums
            timed.use_int8(int8)
            return self._seconds([timed], n_tokens, tiled=False)

        prefill = PrefillPaths(BUCKETS[0])
        if allow_low_precision:
            speedup = seconds(linear, TIMED_TOKENS, False) / seconds(linear, TIMED_TOKENS, True)
            prefill = replace(prefill, half_sums_speedup=speedup, half_sums_error=self._half_sums_error(linear))
        if allow_low_precision and for_int8:
            timed = functools.partial(seconds, for_int8, TIMED_TOKENS, prefill.half_sums)
            times = {launch: timed(launch) for launch in int8_launches(self._gpu.target)}
            best = min(times, key=times.__getitem__)
            error = self._int8_error(for_int8, best)
            prefill = replace(prefill, fastest_int8=best, int8_speedup=timed(None) / times[best], int8_error=error)
        int8 = prefill.int8 if linear is for_int8 else None
        for n_tokens in CROSSOVERS:
            if self._seconds([linear], n_tokens, tiled=True) > seconds(linear, n_tokens, prefill.half_sums, int8):
                break
            prefill = replace(prefill, max_tiled_tokens=n_tokens)
        return prefill

    def _half_sums_error(self, linear: TiledLinear) -> float:
        """The error grows with the length of a sum, and the longest is the down projection's: about the gate's rows."""
        rows = self._random_rows(1024, max(linear.n_columns, linear.parts[0].n_rows))
        left, right = rows[:512], rows[512:].T
        with accumulating_in_half(True):
            rough = left @ right
        exact = torch.mm(left, right, out_dtype=torch.float32, out=torch.empty_like(rough, dtype=torch.float32))
        return float((rough - exact).norm() / exact.norm())

    def _int8_error(self, linear: TiledLinear, launch: Int8Launch) -> float:
        """The model's weights may not be loaded yet, and random halves are as good as F16 tiles."""
        length = TILE_COLUMNS * column_tiles(linear.n_columns)
        tokens, matrix = self._random_rows(128, length).chunk(2)
        tiles = matrix.flatten().view(torch.uint8)
        part = Part("random", "F16", (Span(0, len(matrix)),), (Span(0, length),), 0, len(tiles))
        sample = TiledLinear([part], tiles, tiles.new_empty(2 * len(tiles)), self._gpu, linear.activation)
        x = Activations(tokens, len(tokens), length, tiled=False)
        exact = sample.product(x)
        sample.use_int8(launch)
        return float((sample.product(x) - exact).norm() / exact.norm())

    def _random_rows(self, n_rows: int, length: int) -> torch.Tensor:
        generator = torch.Generator(self._gpu.device).manual_seed(0)
        return torch.randn(n_rows, length, generator=generator, dtype=torch.float16, device=self._gpu.device)

    def _seconds(self, linears: list[TiledLinear], n_tokens: int, tiled: bool) -> float:
        """Each product follows a small kernel that writes its input, as in a model."""
        rows = torch.randn(n_tokens, max(linear.n_columns for linear in linears), device=self._gpu.device)

        def work() -> None:
            for linear in linears:
                x = Activations.of(self._gpu, rows[:, : linear.n_columns], tiled)
                (linear.gated if linear.can_gate else linear.product)(x)

        return self._stopwatch(work)

    def _cached(
        self, linear: TiledLinear, kind: type[Result], measure: Callable[[], Result], *settings: object
    ) -> Result:
        key = xxhash.xxh3_128_hexdigest(
            repr(
                (__version__, self._card, self._gpu.target, _shape(linear), linear.candidates, kind, settings)
            ).encode()
        )
        path = cached_file(f"calibration-{key}.json", lambda: msgspec.json.encode(measure()))
        return msgspec.json.decode(path.read_bytes(), type=kind)


def _shape(linear: TiledLinear) -> object:
    return linear.n_columns, tuple((part.type, part.n_rows) for part in linear.parts)


def _n_bytes(linear: TiledLinear) -> int:
    return sum(part.n_bytes for part in linear.parts)
