"""Latent attention and the experts as whole sublayers. Ranks are threads here, so that the emulator can run them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from htserve.layers.kv_cache import KvPages
from htserve.layers.latent_attention import LatentAttention
from htserve.layers.latent_rotary import LatentRotary
from htserve.layers.moe.layer import MixtureOfExperts
from htserve.layers.paged_attention import Merge, PagedAttention
from htserve.layers.quantization.gguf import Activations
from htserve.layers.residual import evaluate
from htserve.specs.attention import Sight
from tests.builders import models
from tests.builders.models import REAL_LATENT
from tests.comparing import relative_error
from tests.driving import load_context, plan_for
from tests.emulator import CompilingGpu
from tests.layers.contexts import batch_of, live_rows, mixer_of
from tests.threads import TURN, in_threads, thread_group

LAYER = 1
PASSES = [([(0, 0, 70), (1, 0, 3)], None), ([(0, 70, 4), (1, 3, 2), (0, 0, 0)], 4)]


def contexts_of(path, gpu, **options):
    if gpu:
        options["rank_gpu_id"] = ("0",) * len(options.get("rank_tp_ratio", [1]))
    plan = plan_for(path, gpu, **options)
    group = thread_group(len(plan.ranks), takes_turns=True)
    contexts = [replace(load_context(path, plan, gpu, tp.rank), tp=tp) for tp in group]
    for ctx in contexts:
        ctx.requests.page_tables[:2, :2] = torch.tensor([[3, 1], [0, 2]])
        ctx.caches.pages.fill_(255)  # NaN, wherever nothing was written
    return contexts


def outputs(contexts, kind):
    """What every rank gives for a prefill pass and for verify windows, padding included."""

    def run(ctx):
        results = []
        with TURN:
            if ctx.requests.device.type == "cuda":
                torch.cuda.synchronize()  # makes the context current in this thread
            block = ctx.target.blocks[LAYER]
            spec = (block.mixer if kind is LatentAttention else block.ffn).operator
            layer = kind(ctx, spec, ctx.rank.layers[LAYER])
            for spans, width in PASSES:
                batch, generator = batch_of(ctx, spans, width), torch.Generator().manual_seed(len(results))
                x = torch.randn(batch.n_rows, ctx.target.n_embd, generator=generator).half().float()
                delta = layer(Activations.of(ctx.gpu, x.to(ctx.requests.device), batch.tiled), batch)
                results.append(evaluate(delta).cpu())
        return results

    return in_threads([partial(run, ctx) for ctx in contexts])


def assert_all_match(ranks, expected, tolerance):
    for results in ranks:
        assert all(relative_error(got, wanted) < tolerance for got, wanted in zip(results, expected, strict=True))


@pytest.mark.parametrize(
    ("joined", "kv_dtype", "split"),
    [
        (False, "f16", {}),
        pytest.param(True, "q8_0", {"rank_tp_ratio": (3, 0.01, 2)}, marks=pytest.mark.slow),
        (False, "q8_0", {"rank_tp_ratio": (0.01, 3, 2), "rank_kv_ratio": (1, 4, 3)}),
    ],
)
def test_latent_kernels_match_one_ranks_twins(tmp_path, gpu, joined, kv_dtype, split):
    path = tmp_path / "model.gguf"
    models.build("deepseek2", path, rope="yarn", quantized=True, mtp=False, joined_kv=joined, config=REAL_LATENT)
    (expected,) = outputs(contexts_of(path, None, kv_cache_dtype=kv_dtype), LatentAttention)
    for device in None, gpu:
        contexts = contexts_of(path, device, kv_cache_dtype=kv_dtype, **split)
        assert sorted(len(ctx.rank.layers[LAYER].mixer) for ctx in contexts) == ([0, 2, 3] if split else [5])
        assert_all_match(outputs(contexts, LatentAttention), expected, 5e-3)


@pytest.mark.parametrize(("kv_rank", "kv_dtype"), [(512, "q4_0"), (224, "q4_0"), (224, "f16")])
def test_latent_attention_matches_its_twin_on_equal_projections(tmp_path, gpu, kv_rank, kv_dtype):
    """Projections that differ by rounding would flip 4-bit quants. Two warps share the 7 blocks of a rank of 224."""
    path, config = tmp_path / "model.gguf", REAL_LATENT | {"kv_lora_rank": kv_rank}
    models.build("deepseek2", path, rope="yarn", quantized=True, mtp=False, config=config)
    results = []
    for device in None, gpu:
        torch.manual_seed(0)
        (ctx,) = contexts_of(path, device, kv_cache_dtype=kv_dtype)
        spec, cache = mixer_of(ctx, LAYER), KvPages(ctx, ctx.rank.layers[LAYER], 1)
        rotary, merge = LatentRotary(ctx, spec.rope, LAYER, cache), Merge(ctx, kv_rank)
        attend = PagedAttention(ctx, cache, spec.n_heads, cache.n_values, kv_rank, spec.scale, Sight())
        results.append([])
        for spans, width in PASSES:
            batch = batch_of(ctx, spans, width)
            x = torch.randn(batch.n_rows, spec.n_heads + 1, cache.n_values).to(ctx.requests.device)
            queries = rotary(*x[:, :-1].split([kv_rank, spec.rope_dim], 2), x[:, -1], batch)
            results[-1].append(merge.to_one_split(attend(queries, batch)).cpu()[live_rows(batch), :, :kv_rank])
    assert_all_match(results[1:], results[0], 5e-3)


@pytest.mark.slow
def test_4_bit_latents_under_context_parallelism_match_one_rank(tmp_path, gpu):
    path = tmp_path / "model.gguf"
    models.build("deepseek2", path, rope="yarn", quantized=True, mtp=False, config=REAL_LATENT)
    for device in None, gpu:
        (expected,) = outputs(contexts_of(path, device, kv_cache_dtype="q4_0"), LatentAttention)
        contexts = contexts_of(path, device, kv_cache_dtype="q4_0", rank_tp_ratio=(0.01, 3, 2), rank_kv_ratio=(1, 4, 3))
        assert_all_match(outputs(contexts, LatentAttention), expected, 5e-3)


@pytest.mark.parametrize("on_kernels", [False, True])
def test_every_rank_follows_the_first_ranks_router(tmp_path, gpu, on_kernels):
    """The others' routers are wiped. The second rank holds no expert at all."""
    path, device = tmp_path / "model.gguf", gpu if on_kernels else None
    models.build("deepseek2", path, quantized=True, mtp=False, config=REAL_LATENT)
    (expected,) = outputs(contexts_of(path, device), MixtureOfExperts)
    contexts = contexts_of(path, device, rank_tp_ratio=(1, 0.001, 9))
    assert [len(ctx.rank.layers[LAYER].ffn) for ctx in contexts] == [2, 0, 14]
    for ctx in contexts[1:]:
        (router,) = ctx.rank.layout.matrices[f"blk.{LAYER}.ffn_gate_inp"]
        ctx.weights.buffer[router.offset : router.offset + router.n_bytes].zero_()
    assert_all_match(outputs(contexts, MixtureOfExperts), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "joined", "kv_dtype"),
    [
        ("sm_75", False, "f16"),
        ("sm_75", True, "q8_0"),
        ("sm_86", False, "f16"),
        ("sm_120", True, "q8_0"),
        ("sm_89", False, "q4_0"),
    ],
)
def test_kernels_compile_for_consumer_cards_and_launch_within_their_limits(tmp_path, arch, joined, kv_dtype):
    path = tmp_path / "model.gguf"
    config = REAL_LATENT | {"n_routed_experts": 64, "num_experts_per_tok": 16}
    models.build("deepseek2", path, quantized=True, mtp=False, joined_kv=joined, config=config)
    contexts = contexts_of(path, CompilingGpu(arch), kv_cache_dtype=kv_dtype)
    for kind in LatentAttention, MixtureOfExperts:
        outputs(contexts, kind)
