"""Every type's kernels compile for the cards that users have, and launch within their limits."""

import itertools

import pytest
import torch

from htserve.checkpoint.blocks import BLOCKS
from htserve.layers.moe.experts import DirectExperts
from htserve.layers.quantization.gguf import Activations
from htserve.layers.quantization.gguf.int8.product import MAX_COLUMNS, int8_launches
from htserve.layers.quantization.gguf.launches import BUCKETS, MAX_TURNS, candidates
from htserve.layers.quantization.gguf.sketch import Sketch
from htserve.layers.residual import evaluate
from htserve.specs.moe import MAX_EXPERTS, MAX_USED, Experts
from htserve.specs.span import Span
from tests.emulator import CONSUMER_ARCHS, CompilingGpu
from tests.layers.quantization.matrices import random_weights
from tests.layers.quantization.test_stacks import Layer, random_stacks

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("arch", CONSUMER_ARCHS)]


@pytest.mark.parametrize("type", BLOCKS)
def test_every_type(tmp_path, arch, type):
    gpu = CompilingGpu(arch)
    linear = random_weights(tmp_path, gpu, [(type, 32)], 256)[0].linear("w")
    layer = Layer(tmp_path, gpu, [type] * 6, 256, 256, 256, Span(0, 6))
    for n_tokens in 1, 32:
        linear(Activations.of(gpu, torch.zeros(n_tokens, 256), tiled=True))
    linear.use_int8(int8_launches(gpu.target)[0])
    linear(Activations.of(gpu, torch.zeros(32, 256), tiled=False))
    for n_tokens in 1, 2:  # direct.cu, and batched.cu
        layer.run(layer.direct, *layer.inputs(n_tokens), tiled=True)
    layer.run(layer.grouped, *layer.inputs(2), tiled=False)
    gpu.finish()


@pytest.mark.parametrize("types", [("Q4_K", "Q6_K"), ("IQ1_S", "IQ2_S")])
def test_every_launch_that_tuning_tries(tmp_path, arch, types):
    """A gated matrix of eight slices has the most sums in shared memory, and those two IQ types the largest grids."""
    gpu = CompilingGpu(arch)
    linear = random_weights(tmp_path, gpu, [(type, 32) for type in types], 2048)[0].linear("w")
    for bucket, turns in itertools.product(BUCKETS, range(1, MAX_TURNS + 1)):
        for launch in candidates(bucket, True, linear.n_slices, turns, gpu.target):
            linear.launches[bucket] = launch
            linear.gated(Activations.of(gpu, torch.zeros(bucket, 2048), tiled=True))


@pytest.mark.parametrize("n_used", [8, MAX_USED])
def test_the_most_experts_with_the_largest_grids(tmp_path, arch, n_used):
    """Their list of jobs and the grids share a block's static shared memory, which the compiler limits."""
    gpu, shape = CompilingGpu(arch), (256, 256)
    matrices = {
        "ffn_gate_up_exps": [("IQ1_S", (1, *shape)), ("IQ2_S", (1, *shape))],
        "ffn_gate_up_shexp": [("IQ2_XS", shape), ("IQ3_S", shape)],
        "ffn_down_exps": [("IQ1_S", (1, *shape))],
        "ffn_down_shexp": [("IQ2_S", shape)],
    }
    weights, _ = random_stacks(tmp_path, gpu, matrices, Span(0, 1))
    experts = DirectExperts(gpu, weights, "", Span(0, 1), Experts(MAX_EXPERTS, n_used, "softmax", True))
    choices = torch.zeros(64, n_used + 1, 2, dtype=torch.int32)
    evaluate(experts(Activations.of(gpu, torch.zeros(64, 256), tiled=True), choices))


@pytest.mark.parametrize("type", ["Q6_K", "F32"])
def test_a_sketch(tmp_path, arch, type):
    gpu = CompilingGpu(arch)
    weights, _ = random_weights(tmp_path, gpu, [(type, 512)], 1280)
    sketch = Sketch(gpu, *weights.linear("w").parts, weights.buffer)
    sketch.draw()
    sketch.best_tiles(torch.zeros(8, 1280))


def test_every_int8_launch_at_the_longest_row(tmp_path, arch):
    gpu = CompilingGpu(arch)
    linear = random_weights(tmp_path, gpu, [("F16", 16), ("F16", 16)], MAX_COLUMNS)[0].linear("w")
    for launch in int8_launches(gpu.target):
        linear.use_int8(launch)
        linear.gated(Activations.of(gpu, torch.zeros(8, MAX_COLUMNS), tiled=False))
