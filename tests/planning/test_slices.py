"""Every weight is owned once or is a declared copy, and lies in bytes of its own."""

import math
import random
import re
from collections import defaultdict
from itertools import pairwise

import gguf
import numpy as np
import pytest

from htserve.checkpoint import open_checkpoint
from htserve.checkpoint.blocks import BLOCKS
from htserve.planning import Options, make_plan, parse_cards
from htserve.specs import GatedDeltaNet, LatentAttention, caches
from htserve.specs.span import Span
from tests.builders.models import CASES
from tests.builders.synthetic import Shape, build_header

ON_EVERY_RANK = re.compile(r"norm|eh_proj|ffn_gate_inp|exp_probs_b")
WITH_ANY_HEADS = re.compile(r"attn_q_a\.|attn_kv_a_mqa")


def indices(spans):
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])


def random_options(rng, n_layers):
    pipeline_parallel = rng.random() < 0.3
    n_ranks = rng.randint(1, min(8, n_layers) if pipeline_parallel else 8)

    def ratio():
        return tuple(rng.choice([1, 2, 3, rng.uniform(0.01, 10)]) for _ in range(n_ranks))

    ratios = {"rank_layer_ratio": ratio()}
    if not pipeline_parallel:
        ratios = {"rank_tp_ratio": ratio(), "rank_vocab_ratio": rng.choice([None, ratio()])}
        ratios["rank_kv_ratio"] = rng.choice([None, None, "auto", ratio()])
    elif 1 < n_ranks <= 4 and rng.random() < 0.7:
        ratios["rank_tp_ratio"] = tuple(ratio()[: rng.randint(1, 8 // n_ranks)] for _ in range(n_ranks))
        n_ranks = sum(map(len, ratios["rank_tp_ratio"]))
    place = rng.choice([{"device": "cpu"}, {"rank_gpu_id": ("0",) * n_ranks}])
    drafting = {"speculative_algorithm": rng.choice(["auto", "none"]), "kv_cache_dtype": rng.choice(["f16", "q8_0"])}
    return Options(**ratios, **place, **drafting)


def check_ownership(checkpoint, plan):
    owners = {
        name: np.zeros((*tensor.shape[:-1], tensor.shape[-1] // BLOCKS[tensor.type].size), np.int8)
        for name, tensor in checkpoint.tensors.items()
    }
    for rank in plan.ranks:
        for vector in rank.layout.vectors.values():
            owned = owners[vector.tensor][indices(vector.rows)]
            assert owned.size == math.prod(vector.shape)
            owners[vector.tensor][indices(vector.rows)] += 1
        for part in {part for parts in rank.layout.matrices.values() for part in parts}:
            size = BLOCKS[part.type].size
            assert all(span.start % size == span.stop % size == 0 and span for span in part.columns)
            stack = [indices([part.stack])] if part.stack else []
            place = np.ix_(*stack, indices(part.rows), indices(part.columns)[::size] // size)
            np.atleast_2d(owners[part.tensor])[place] += 1

    for name, counts in owners.items():
        block = int(name.split(".")[1]) if name.startswith("blk.") else None
        if name == "rope_freqs.weight" or (block == plan.target.n_layers and plan.drafter != "mtp"):
            expected = 0
        elif name == "token_embd.weight":
            expected = 1 + (plan.pipeline_parallel and (plan.drafter == "mtp" or "output.weight" not in owners))
        else:
            sharers = [layer for rank in plan.ranks for layer in rank.layers if layer.index == block]
            expected = len(sharers or plan.stages[-1]) if ON_EVERY_RANK.search(name) else 1
            expected = sum(bool(layer.mixer) for layer in sharers) if WITH_ANY_HEADS.search(name) else expected
        assert (counts == expected).all(), name


def check_buffers(plan):
    for rank in plan.ranks:
        extents = {(part.offset, part.n_bytes) for parts in rank.layout.matrices.values() for part in parts}
        extents |= {(vector.offset, 4 * math.prod(vector.shape)) for vector in rank.layout.vectors.values()}
        assert all(offset % 256 == 0 and size for offset, size in extents)
        ordered = [*sorted(extents), (rank.layout.n_bytes, 0)]
        assert all(0 <= after - (offset + size) < 256 for (offset, size), (after, _) in pairwise(ordered))


def check_shares(plan):
    """The spans that the layers read agree with the matrices, and the caches tile a page and a slot."""
    units, n_units = defaultdict(list), {}
    for rank in plan.ranks:
        matrices, page, slot = rank.layout.matrices, 0, caches.slot_header_bytes(plan.target.n_embd)
        for layer in rank.layers:
            mixer, n_own = plan.models.block(layer.model, layer.index).mixer.operator, len(layer.mixer)
            recurrent = isinstance(mixer, GatedDeltaNet)
            output = matrices.get(f"blk.{layer.index}.{'ssm_out' if recurrent else 'attn_output'}")
            assert layer.cache_offset == (slot if recurrent else page)
            if recurrent:
                n_units[layer.index], dim = mixer.n_key_heads, mixer.head_dim
                n_heads = n_own * mixer.n_value_heads // mixer.n_key_heads
                slot += n_heads * mixer.head_bytes(plan.max_window)
            elif isinstance(mixer, LatentAttention):
                n_units[layer.index], n_heads, dim = mixer.n_heads, n_own, mixer.value_dim
                row_bytes = caches.kv_row_bytes(mixer.kv_rank + mixer.rope_dim, plan.kv_dtype)
                page += bool(plan.context_parallel or n_own) * len(rank.page_share) * row_bytes
            else:
                n_units[layer.index], dim = mixer.n_kv_heads, mixer.head_dim
                n_heads = n_own * mixer.n_heads // mixer.n_kv_heads
                n_cached = mixer.n_kv_heads if plan.context_parallel else n_own
                page += n_cached * len(rank.page_share) * caches.kv_row_bytes(2 * dim, plan.kv_dtype)
            assert (output[0].n_columns if output else 0) == n_heads * dim
            if f"blk.{layer.index}.ffn_gate_inp" in matrices:
                experts = matrices.get(f"blk.{layer.index}.ffn_down_exps")
                assert len(layer.ffn) == (len(experts[0].stack) if experts else 0)
            units[layer.index] += list(indices([layer.mixer]))
        assert (page, slot) == (rank.page_bytes, rank.slot_bytes)
        if "output" in matrices:
            assert matrices["output"][0].rows == (rank.vocab,)
            assert rank.vocab.start % 32 == 0
    for index in range(plan.target.n_layers + (plan.drafter == "mtp")):
        assert units[index] == list(range(n_units[index]))
    shares = [rank.page_share for rank in plan.ranks]
    assert all(shares)
    assert list(indices(shares if plan.context_parallel else set(shares))) == list(range(plan.page_tokens))


def check(checkpoint, options):
    plan = make_plan(checkpoint, parse_cards("H100"), options, host_bytes=1 << 36)
    check_ownership(checkpoint, plan)
    check_buffers(plan)
    check_shares(plan)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_architecture_under_random_splits(case, name):
    rng = random.Random(name)
    for _ in range(6):
        check(case(name)[0], random_options(rng, 4))


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_types_under_random_splits(tmp_path, seed):
    rng = random.Random(seed)
    n_kv_heads, n_key_heads = rng.randint(1, 6), rng.randint(1, 8)
    shape = Shape(
        n_layers=rng.randint(1, 9),
        n_embd=rng.choice([96, 256]),
        ffn=rng.choice([32, 160, 768, 2080, 2304]),
        n_heads=n_kv_heads * rng.randint(1, 4),
        n_kv_heads=n_kv_heads,
        head_dim=rng.choice([32, 64, 96, 128, 256]),
        n_key_heads=n_key_heads,
        n_value_heads=n_key_heads * rng.randint(1, 4),
        gdn_dim=rng.choice([32, 64, 128]),
        n_vocab=rng.randint(260, 700),
        n_experts=rng.choice([0, 0, 2, 5]),
        mtp=rng.random() < 0.7,
    )

    def types(_, dims):
        return rng.choice([type for type, block in BLOCKS.items() if dims[-1] % block.size == 0 and block.size > 1])

    checkpoint = open_checkpoint(build_header(tmp_path / "m.gguf", shape, types=types))
    check(checkpoint, random_options(rng, shape.n_layers))


def gathered(checkpoint, part):
    values = gguf.dequantize(checkpoint.data(part.tensor), gguf.GGMLQuantizationType[part.type])
    return values[..., indices(part.rows), :][..., indices(part.columns)]


@pytest.mark.parametrize("name", ["qwen35", "qwen35-fused"])
def test_a_rank_holds_the_value_heads_of_its_own_key_heads(case, name):
    checkpoint, model = case(name)
    mixer = model.model.layers[0].linear_attn
    q, k, v = np.split(mixer.in_proj_qkv.weight.numpy().reshape(-1, 32, 128), [4, 8])
    for rank in make_plan(checkpoint, [], Options(rank_tp_ratio=(2, 1, 1))).ranks:
        keys = indices([rank.layers[0].mixer])
        values = [3 * key + run for run in range(3) for key in keys]  # transformers keeps a key's value heads together
        qkv, z, beta, alpha = (gathered(checkpoint, part) for part in rank.layout.matrices["blk.0.ssm_in"])
        assert np.array_equal(qkv, np.concatenate([q[keys], k[keys], v[values]]).reshape(-1, 128))
        assert np.array_equal(z, mixer.in_proj_z.weight.view(12, 32, 128)[values].flatten(0, 1))
        assert np.array_equal(beta, mixer.in_proj_b.weight[values])
        assert np.array_equal(alpha, mixer.in_proj_a.weight[values])
        output = gathered(checkpoint, *rank.layout.matrices["blk.0.ssm_out"])
        assert np.array_equal(output, mixer.out_proj.weight.view(128, 12, 32)[:, values].flatten(1))


def test_a_tied_head_is_the_embedding(case):
    matrices = make_plan(case("llama")[0], [], Options()).ranks[0].layout.matrices
    assert matrices["output"] == matrices["token_embd"]


def test_rounding_is_carried_from_layer_to_layer(header):
    plan = make_plan(header(), parse_cards("H100,H100,H100"), Options(rank_tp_ratio=(1, 1, 1)))
    for rank in plan.ranks:  # 4 KV heads do not divide by 3, but 16 layers of them nearly do
        assert sum(len(layer.cache.kv_heads) for layer in rank.layers_of("target")) in (21, 22)


def test_speculation_does_not_move_the_trunk(header):
    on, off = (
        make_plan(header(), parse_cards("H100,H100"), Options(rank_tp_ratio=(5, 2), speculative_algorithm=algorithm))
        for algorithm in ("mtp", "none")
    )
    for with_mtp, without in zip(on.ranks, off.ranks, strict=True):
        assert without.layout.matrices.items() < with_mtp.layout.matrices.items()


@pytest.mark.parametrize("ratio", [(1, 1), (2, 1, 1), (1, 4), (3, 1, 2, 1, 1), (1792, 760, 760), (1,) * 8])
def test_the_27b_is_shared_within_three_percent(header, ratio):
    plan = make_plan(header(), parse_cards(",".join(["H100"] * len(ratio))), Options(rank_tp_ratio=ratio))
    sizes = np.array([rank.budget.weights for rank in plan.ranks])
    assert sizes / sizes.sum() == pytest.approx(np.array(ratio) / sum(ratio), rel=0.03)
    assert sizes.sum() < 1.03 * header().files[0].stat().st_size


def test_stages_follow_their_ratio_and_never_are_empty(header):
    plan = make_plan(header(), parse_cards("H100,H100,H100"), Options(rank_layer_ratio=(3, 1e-9, 1)))
    assert [len(rank.layers_of("target")) for rank in plan.ranks] == [47, 1, 16]
    assert [rank.vocab for rank in plan.ranks] == [Span(0, 248_320), Span(), Span(0, 248_320)]
    assert [bool(rank.layers_of("draft")) for rank in plan.ranks] == [False, False, True]
