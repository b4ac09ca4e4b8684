"""BERT and XLM-RoBERTa, and the embedding models and cross-encoders that are made of them."""

from htserve.specs import Block, FeedForward, Header, ModelSpec, Rope, Sublayer
from htserve.specs.encoder import EncoderAttention, Mlp
from htserve.specs.pooling import CLASSIFIER, BertInput

SEPARATOR_KEY = "tokenizer.ggml.seperator_token_id"  # as GGUF spells it


def read(gguf: Header) -> ModelSpec:
    return read_with(gguf, Mlp())


def read_with(gguf: Header, ffn: Mlp | FeedForward, rope: Rope | None = None) -> ModelSpec:
    n_heads, n_positions = gguf.count("attention.head_count"), gguf.count("context_length", least=2)
    if gguf.boolean("attention.causal", False):
        raise gguf.unsupported("causal attention")
    head_dim = gguf.n_embd // n_heads
    attention = EncoderAttention(n_heads, n_heads, head_dim, head_dim**-0.5, rope)
    block = Block(
        Sublayer(attention, "attn_output_norm", norms_sum=True), Sublayer(ffn, "layer_output_norm", norms_sum=True)
    )
    reads_pairs = f"{CLASSIFIER}.weight" in gguf.tensors and SEPARATOR_KEY in gguf.metadata
    separator = gguf.metadata.integer(SEPARATOR_KEY) if reads_pairs else None
    return ModelSpec(
        architecture=gguf.architecture,
        n_embd=gguf.n_embd,
        n_vocab=gguf.n_vocab,
        context_length=n_positions,
        eps=gguf.amount("attention.layer_norm_epsilon"),
        blocks=dict.fromkeys(range(gguf.n_layers), block),
        bert_input=BertInput(0 if rope else n_positions, separator),
    ).pooled(gguf)
