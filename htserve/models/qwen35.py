"""Qwen3.5 and later: most blocks mix by Gated DeltaNet, and the rest by gated attention."""

from msgspec.structs import replace

from htserve.specs import Block, Experts, Header, ModelSpec, Sublayer, block_ffn, read_attention, read_gdn


def read(gguf: Header, experts: Experts | None = None, reordered: bool = True) -> ModelSpec:
    grouped = not gguf.boolean("ssm.v_head_reordered", reordered)  # only Ollama's files say
    attention = replace(read_attention(gguf), qk_norm=True, gated=True)
    recurrent = _recurrent_layers(gguf)

    def block(index: int) -> Block:
        mixer = replace(read_gdn(gguf), grouped=grouped) if index in recurrent else attention
        return Block(Sublayer(mixer, "attn_norm"), Sublayer(block_ffn(gguf, index, experts), "post_attention_norm"))

    return ModelSpec.of(gguf, block, mtp=True)


def _recurrent_layers(gguf: Header) -> set[int]:
    if "attention.recurrent_layers" in gguf:
        flags = gguf.booleans("attention.recurrent_layers")
        return {index for index, flag in enumerate(flags[: gguf.n_layers]) if flag}
    interval = gguf.count("full_attention_interval", 4)
    return {index for index in range(gguf.n_layers) if (index + 1) % interval}
