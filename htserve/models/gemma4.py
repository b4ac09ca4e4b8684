"""Gemma 4. Its global layers have fewer and longer heads than its local ones, and may use their keys as values.

The sparse size runs a dense FFN beside its experts. The small ones embed each token anew for every block, and their
later blocks attend to the KV of earlier ones.
"""

from msgspec.structs import replace

from htserve.models import gemma3
from htserve.specs import Attention, Block, Branches, Header, LayerInput, ModelSpec, Sublayer, read_experts
from htserve.specs.attention import read_block_attention
from htserve.specs.header import LANES


def read(gguf: Header) -> ModelSpec:
    windows = gguf.windows(period=6)
    mixers = _share_kv(gguf, [_attention(gguf, index, window) for index, window in enumerate(windows[: gguf.n_layers])])

    def block(index: int) -> Block:
        block = gemma3.block(mixers[index])
        scale = "layer_output_scale" if f"blk.{index}.layer_output_scale.weight" in gguf.tensors else None
        if f"blk.{index}.ffn_gate_inp.weight" in gguf.tensors:
            block = replace(block, ffn=_beside_experts(gguf, block.ffn))
        if width := gguf.count("embedding_length_per_layer_input", 0, least=0):
            if width % LANES:
                raise gguf.unsupported(f"per-layer embeddings of {width} values, which is no multiple of {LANES}")
            return replace(block, layer_input=LayerInput(width, scale))
        return replace(block, ffn=replace(block.ffn, stream_scale=scale))

    return gemma3.read_with(gguf, block)


def _attention(gguf: Header, index: int, window: int | None) -> Attention:
    has_values = any(f"blk.{index}.{name}.weight" in gguf.tensors for name in ("attn_v", "attn_qkv"))
    return replace(read_block_attention(gguf, index, window), v_norm=True, v_from_k=not has_values)


def _beside_experts(gguf: Header, dense: Sublayer) -> Branches:
    return Branches(
        operator=replace(read_experts(gguf), activation="geglu", logit_scale=gguf.n_embd**-0.5),
        norm="pre_ffw_norm_2",
        experts_post_norm="post_ffw_norm_2",
        dense=replace(dense, post_norm="post_ffw_norm_1"),
        post_norm=dense.post_norm,
    )


def _share_kv(gguf: Header, mixers: list[Attention]) -> list[Attention]:
    """Each of the last blocks reads the rows of the last block of its kind that has its own."""
    n_own = len(mixers) - gguf.count("attention.shared_kv_layers", 0, least=0, most=len(mixers) - 1)
    lenders = {(it.window, it.n_heads, it.n_kv_heads): index for index, it in enumerate(mixers[:n_own])}
    for index, mixer in enumerate(mixers[n_own:], n_own):
        lender = lenders.get((mixer.window, mixer.n_heads, mixer.n_kv_heads))
        if lender is None:
            raise gguf.damaged(f"block {index} shares KV, but no earlier block is of its kind")
        mixers[lender], mixers[index] = replace(mixers[lender], lends_kv=True), replace(mixer, kv_from=lender)
    return mixers
