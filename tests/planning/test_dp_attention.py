import pytest

from htserve.checkpoint import open_checkpoint
from htserve.errors import UserError
from htserve.planning import Options, make_plan, parse_cards
from tests.builders import writer
from tests.builders.synthetic import QWEN_35B_A3B, write_hollow


def planned(checkpoint, cards, parked=(), **options):
    return make_plan(checkpoint, parse_cards(cards), Options(enable_dp_attention=True, **options), parked)


def test_only_the_targets_experts_are_dealt_and_they_even_out_the_cards(header):
    plan = planned(header(shape=QWEN_35B_A3B), "RTX 3090,RTX 5080")
    for first, second in zip(*(rank.layers for rank in plan.ranks), strict=True):
        assert first.mixer == second.mixer and first.cache == second.cache
        assert len(first.ffn) + len(second.ffn) == (256 if first.model == "target" else 512)
    spare = [rank.card.free_bytes - rank.budget.total for rank in plan.ranks]
    assert plan.drafter == "mtp" and 0 <= min(spare) <= max(spare) < 1 << 29

    kept = planned(header(shape=QWEN_35B_A3B), "RTX 3090:24000,RTX 5080", [plan.sharing])
    assert kept.ratio == plan.ratio != planned(header(shape=QWEN_35B_A3B), "RTX 3090:24000,RTX 5080").ratio


def deepseek_v2_lite(path):
    """Its header, in Q4_0, with a small vocabulary."""
    keys = {"block_count": 27, "context_length": 163_840, "embedding_length": 2048, "rope.dimension_count": 64}
    keys |= {"expert_count": 64, "expert_used_count": 6, "expert_shared_count": 2}
    attention = {"head_count": 16, "kv_lora_rank": 512, "key_length": 192, "value_length": 128}
    keys |= {f"attention.{key}": value for key, value in (attention | {"layer_norm_rms_epsilon": 1e-6}).items()}
    shapes = {"token_embd": (1024, 2048), "output": (1024, 2048), "output_norm": (2048,)}
    for index in range(27):
        block = {"attn_norm": (2048,), "attn_q": (3072, 2048), "attn_kv_a_mqa": (576, 2048), "attn_kv_a_norm": (512,)}
        block |= {"attn_kv_b": (4096, 512), "attn_output": (2048, 2048), "ffn_norm": (2048,)}
        block |= {"ffn_gate_inp": (64, 2048)} if index else {}
        for suffix, (*stack, width) in ({"_exps": (64, 1408), "_shexp": (2816,)} if index else {"": (10944,)}).items():
            block |= {f"ffn_{part}{suffix}": (*stack, width, 2048) for part in ("gate", "up")}
            block[f"ffn_down{suffix}"] = *stack, 2048, width
        shapes |= {f"blk.{index}.{name}": dims for name, dims in block.items()}
    weights = {f"{name}.weight": dims for name, dims in shapes.items()}
    return write_hollow(writer.start(path, "deepseek2", keys, 1024), path, weights, lambda name, dims: "Q4_0")


@pytest.mark.parametrize("n_cards", [2, 4])
def test_the_same_cards_hold_nearly_n_times_a_latent_models_tokens(tmp_path, n_cards):
    checkpoint, cards = open_checkpoint(deepseek_v2_lite(tmp_path / "model.gguf")), ",".join(["RTX 3090"] * n_cards)
    options = {"rank_tp_ratio": (1,) * n_cards, "max_running_requests": 8}
    by_heads = make_plan(checkpoint, parse_cards(cards), Options(**options))
    assert 0.9 * n_cards < planned(checkpoint, cards, **options).total_pages / by_heads.total_pages <= n_cards


@pytest.mark.parametrize(
    ("sparse", "cards", "options", "refusal"),
    [
        (False, "RTX 5090,RTX 5090", {}, "this model has none"),
        (True, "RTX 5090", {}, "two ranks or more"),
        (True, "RTX 5090", {"dp_size": 2}, "--dp-size is 2 for 1 card"),
        (True, "RTX 5090,RTX 5090", {"dp_size": 3, "rank_tp_ratio": (1, 1)}, "counts the ranks, and there are 2"),
        (True, "RTX 5090,RTX 5090", {"rank_kv_ratio": "auto"}, "splits only experts"),
        (True, "RTX 5090,RTX 5090", {"cpu_offload_gb": 4}, "keeps all weights on the cards"),
        (True, "RTX 3060,RTX 3060", {}, "which --enable-dp-attention rules out"),
    ],
)
def test_refusals(header, sparse, cards, options, refusal):
    with pytest.raises(UserError, match=refusal):
        planned(header(shape=QWEN_35B_A3B) if sparse else header(), cards, **options)
