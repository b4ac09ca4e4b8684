import functools
import threading

import pytest
import torch

from htserve.layers.quantization.gguf import Activations, Weights, calibration
from htserve.layers.quantization.gguf.calibration import Calibration, PrefillPaths
from htserve.layers.quantization.gguf.int8.product import int8_launches
from htserve.layers.quantization.gguf.launches import BUCKETS, Prefetch, candidates
from htserve.layers.residual import Residual
from htserve.planning.plan import Layout, Part
from htserve.specs.span import Span
from tests.comparing import relative_error
from tests.layers.quantization.matrices import random_rows, random_weights


@pytest.mark.slow
@pytest.mark.parametrize(("gated", "n_columns"), [(True, 768), (False, 1280), (False, 2304)])
def test_no_launch_or_batch_changes_a_bit(gpu, tmp_path, gated, n_columns):
    weights, _ = random_weights(tmp_path, gpu, [("Q4_K", 72), ("Q6_K", 72 if gated else 6)], n_columns)
    linear, rows = weights.linear("w"), random_rows(gpu, 5, n_columns)
    streams = random_rows(gpu, 5, linear.width)

    def result(tokens):
        x = Activations.of(gpu, rows[tokens], tiled=True)
        if gated:
            return linear.gated(x).to_float()
        normed = Residual(stream := streams[tokens]).next_normed(gpu, 1e-6)
        linear.add_and_norm(x, streams[1], stream, streams[0], normed)
        return torch.cat([linear.product(x), stream, normed.to_float()], 1)

    alone = torch.cat([result([token]) for token in range(5)])
    kinds = {
        each for n in BUCKETS for turns in (2, 3) for each in candidates(n, gated, linear.n_slices, turns, gpu.target)
    }
    for launch in [launch for launch in kinds if launch.prefetch == Prefetch.ALWAYS]:
        linear.launches = dict.fromkeys(BUCKETS, launch)
        tokens = [3 * i % 5 for i in range(8 * launch.groups + 3)]
        assert torch.equal(result(tokens), alone[tokens]), launch


def test_sums_in_half_precision(gpu, tmp_path):
    weights, (matrix,) = random_weights(tmp_path, gpu, [("Q4_K", 40)], 768)
    linear, x = weights.linear("w"), 4096 * random_rows(gpu, 9, 768)
    linear.half_sums = True
    expected = x.cpu().double() @ matrix.double().T
    assert expected.abs().max() > 65504
    assert relative_error(linear(Activations.of(gpu, x, tiled=False))[0], expected) < 5e-3


def test_the_fastest_choices_are_measured_once(gpu, tmp_path, monkeypatch):
    """A made-up card, on which the last candidate wins, and tiled products take 1 s a token and cuBLAS 500 or 250 s."""
    monkeypatch.setattr(calibration, "MIN_TUNED_BYTES", 0)
    monkeypatch.setattr(calibration, "cached_file", functools.partial(cached_in, tmp_path))
    weights, _ = random_weights(tmp_path, gpu, [("Q4_K", 16)], 256)
    linear, calls = weights.linear("w"), []
    monkeypatch.setattr(linear, "product", calls.append)
    monkeypatch.setattr(linear, "kernel", lambda launch: None)

    def stopwatch(work):
        work()
        x = calls[-1]
        if not x.tiled:
            return 250 if linear.half_sums else 500
        bucket = min(x.n_tokens, BUCKETS[-1])
        return x.n_tokens + (linear.launches[bucket] != linear.candidates[bucket][-1])

    for calibrating in Calibration(gpu, "card", stopwatch), Calibration(gpu, "card", None):
        linear.launches = dict.fromkeys(BUCKETS)
        calibrating.tune([linear])
        assert linear.launches == {bucket: linear.candidates[bucket][-1] for bucket in BUCKETS}
        prefill = calibrating.prefill(linear, None)
        assert prefill.half_sums and prefill.half_sums_error > 0 and prefill.max_tiled_tokens == 192
        assert calibrating.prefill(linear, linear, allow_low_precision=False) == PrefillPaths(384)
    assert not PrefillPaths(128, half_sums_speedup=2, half_sums_error=0.1).half_sums


@pytest.mark.parametrize(("int8_seconds", "max_tiled_tokens"), [(150, 128), (230, 192)])
def test_int8_must_clearly_beat_the_faster_sums(gpu, tmp_path, monkeypatch, int8_seconds, max_tiled_tokens):
    """The same made-up card, where the second of int8's launches is the faster."""
    monkeypatch.setattr(calibration, "MIN_TUNED_BYTES", 0)
    monkeypatch.setattr(calibration, "cached_file", functools.partial(cached_in, tmp_path))
    linear, calls = random_weights(tmp_path, gpu, [("F16", 16)], 256)[0].linear("w"), []
    monkeypatch.setattr(linear, "product", calls.append)
    fastest = int8_launches(gpu.target)[1]

    def stopwatch(work):
        work()
        if calls[-1].tiled:
            return calls[-1].n_tokens
        if linear.int8:
            return int8_seconds if linear.int8.launch == fastest else 1000
        return 250 if linear.half_sums else 500

    prefill = Calibration(gpu, "card", stopwatch).prefill(linear, linear)
    assert prefill == Calibration(gpu, "card", None).prefill(linear, linear)
    assert 5e-3 < prefill.int8_error < 1.5e-2 and prefill.max_tiled_tokens == max_tiled_tokens
    assert prefill.int8 == (fastest if int8_seconds == 150 else None)
    assert ("uses int8" in str(prefill)) == (int8_seconds == 150)
    assert not PrefillPaths(fastest_int8=fastest, int8_speedup=2, int8_error=0.1).int8


def test_int8_goes_to_the_large_matrices_that_tolerate_it(gpu, monkeypatch):
    large, chosen = (4096, 2048), PrefillPaths(fastest_int8=int8_launches(gpu.target)[0], int8_speedup=2)
    taken = {"blk.0.ssm_in": large, "blk.1.ffn_gate_up": (2048, 1024)}
    left = dict.fromkeys(["blk.0.ffn_down", "blk.0.ffn_gate_inp", "output", "draft.blk.0.ffn_gate_up"], large)
    left |= {"blk.1.attn_qkv": (8192, 2048), "blk.2.ssm_in": (1024, 4096), "blk.3.ssm_in": (4096, 512)}
    left |= {"blk.4.ssm_in": (2048, 53248)}
    matrices = {
        name: (Part(name, "F16", (Span(0, n_rows),), (Span(0, n_columns),), 0, 0),)
        for name, (n_rows, n_columns) in (taken | left).items()
    }
    nothing, judged, waits = torch.empty(0, dtype=torch.uint8), [], []
    weights = Weights(Layout(matrices, {}, 0, True), nothing, nothing, gpu)
    linears = {name: weights.linear(name) for name in matrices}
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    monkeypatch.setattr(
        calibration.GraphStopwatch, "__init__", lambda self, wait_for_quiet: waits.append(wait_for_quiet)
    )
    monkeypatch.setattr(Calibration, "tune", lambda self, linears: None)
    monkeypatch.setattr(Calibration, "prefill", lambda self, linear, for_int8, allow: judged.append(for_int8) or chosen)
    weights.calibrate(wait_for_quiet=print)
    assert waits == [print]
    assert {name for name, linear in linears.items() if linear.int8} == set(taken)
    assert judged == [linears["blk.0.ssm_in"]]


@pytest.mark.gpu
def test_the_stopwatch_waits_for_a_thread_that_would_spoil_its_capture(gpu):
    done, count = threading.Event(), torch.zeros(1, device=gpu.device)

    def synchronize():
        while not done.is_set():
            torch.cuda.synchronize()

    thread = threading.Thread(target=synchronize, daemon=True)
    thread.start()
    try:
        assert calibration.GraphStopwatch(lambda: (done.set(), thread.join()))(lambda: count.add_(1)) > 0
        assert done.is_set()
    finally:
        done.set()


def cached_in(folder, name, build):
    if not (folder / name).exists():
        (folder / name).write_bytes(build())
    return folder / name
