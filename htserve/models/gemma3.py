"""Gemma 3: five sliding-window layers to each global one, with norms before and after every sublayer."""

from collections.abc import Callable

from msgspec.structs import replace

from htserve.specs import Attention, Block, FeedForward, Header, ModelSpec, Sublayer, read_attention, read_local_rope

LAYERS_OF_27B = 62


def read(gguf: Header) -> ModelSpec:
    full = replace(read_attention(gguf), qk_norm=True)
    if gguf.n_layers == LAYERS_OF_27B:  # no file has this size's own scale, so llama.cpp knows it by its depth too
        full = replace(full, scale=(gguf.n_embd // full.n_heads) ** -0.5)
    local_rope, windows = read_local_rope(gguf, full.head_dim, 10_000.0), gguf.windows(period=6)
    return read_with(gguf, lambda i: block(replace(full, rope=local_rope, window=windows[i]) if windows[i] else full))


def block(attention: Attention) -> Block:
    return Block(
        Sublayer(attention, "attn_norm", "post_attention_norm"),
        Sublayer(FeedForward("geglu"), "ffn_norm", "post_ffw_norm"),
    )


def read_with(gguf: Header, block: Callable[[int], Block]) -> ModelSpec:
    gguf.keys_read.add("hidden_activation")  # llama.cpp takes GELU whatever this says
    cap = gguf.amount("final_logit_softcapping", 0.0, zero=True)
    return replace(ModelSpec.of(gguf, block), embedding_scale=gguf.n_embd**0.5, logit_cap=cap)
