"""Small seeded embedding models and rerankers, saved as the hub holds them, with transformers' results for them."""

import io
import json
import math
import os
from unittest.mock import patch

import gguf
import torch
import transformers
from sentencepiece import SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import BertWordPieceTokenizer, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from htserve.checkpoint import resolve
from tests.builders import seeded, writer

CORPUS = [
    "The quick brown fox jumps over the lazy dog.",
    "Héllo, unbelievable worlds! [x] <y> 1984's answer is yes, or no.",
    "yes",
    "no",
]
SHAPE = {
    "vocab_size": 400,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 320,
}
DECODER = {**SHAPE, "num_key_value_heads": 2, "head_dim": 32}
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
POOLS = {
    "mean_tokens": lambda rows: rows.mean(0),
    "cls_token": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
}


class Saved:
    """A folder of safetensors, whose matrices Q8_0 holds exactly."""

    def __init__(self, folder, model, tokenizer, pooling=None):
        self.folder, self.model, self.tokenizer, self._pooling = folder, randomized(model), tokenizer, pooling
        model.save_pretrained(folder)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text("{}")
        if pooling:
            (folder / "1_Pooling").mkdir()
            (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
            (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling"}]))

    @property
    def path(self):
        with patch.dict(os.environ, XDG_CACHE_HOME=str(self.folder / ".cache")):
            return resolve(str(self.folder))

    def pooled(self, tokens):
        return POOLS[self._pooling](self.model(torch.tensor([tokens])).last_hidden_state[0])

    def embedding(self, text):
        return torch.nn.functional.normalize(self.pooled(self.tokenizer.encode(text).ids), dim=0)


def randomized(model):
    for name, tensor in model.eval().requires_grad_(False).named_parameters():
        noise = seeded.normal(tensor.shape, 0, name)
        if tensor.ndim == 2:
            blocks = gguf.quantize(noise / math.sqrt(tensor.shape[1]), gguf.GGMLQuantizationType.Q8_0)
            tensor.copy_(torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)))
        elif tensor.ndim > 2:
            tensor.copy_(torch.from_numpy(noise / math.sqrt(tensor[0].numel())))
        else:
            is_scale = name.endswith("weight") and model.config.model_type != "gemma3_text"  # which scales by 1 + w
            tensor.copy_(torch.from_numpy(0.2 * noise + is_scale))
    return model


def wordpiece():
    untrained = BertWordPieceTokenizer()
    untrained.train_from_iterator(CORPUS, 200, min_frequency=1, show_progress=False)
    pieces = sorted(untrained.get_vocab())  # training numbers them in no set order
    return BertWordPieceTokenizer({piece: index for index, piece in enumerate(pieces)})


def byte_level(closing=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=390, initial_alphabet=alphabet, special_tokens=MARKERS, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if closing:
        added = [(closing, tokenizer.token_to_id(closing))]
        tokenizer.post_processor = processors.TemplateProcessing(f"$A {closing}", f"$A $B {closing}", added)
    return tokenizer


def bert(folder, pooling="mean_tokens"):
    return Saved(folder, transformers.BertModel(transformers.BertConfig(**SHAPE)), wordpiece(), pooling)


def cross_encoder(folder):
    config = transformers.BertConfig(**SHAPE, num_labels=1)
    return Saved(folder, transformers.BertForSequenceClassification(config), wordpiece())


def unigram():
    """With the normalizing table that SentencePiece builds."""
    options = {"vocab_size": 50, "hard_vocab_limit": False, "bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3}
    file = io.BytesIO()
    SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=file, minloglevel=2, **options)
    trained = ModelProto.FromString(file.getvalue())
    pieces = [(piece.piece, piece.score) for piece in trained.pieces]
    tokenizer = Tokenizer(models.Unigram(pieces, 3))
    tokenizer.add_special_tokens([text for text, _ in pieces[:4]])
    tokenizer.normalizer = normalizers.Precompiled(trained.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def xlm_roberta_reranker(folder):
    config = transformers.XLMRobertaConfig(**SHAPE | {"max_position_embeddings": 322}, num_labels=1, type_vocab_size=1)
    return Saved(folder, transformers.XLMRobertaForSequenceClassification(config), unigram())


def qwen_embedding(folder):
    model = transformers.Qwen3Model(transformers.Qwen3Config(**DECODER))
    saved = Saved(folder, model, byte_level("<|endoftext|>"), "lasttoken")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    return saved


def qwen_reranker(folder):
    config = transformers.Qwen3Config(**DECODER, tie_word_embeddings=True)
    return Saved(folder, transformers.Qwen3ForCausalLM(config), byte_level())


# These two are served from GGUF alone. Each writes `path`, and returns the pooled vector as a function of the tokens.

NOMIC_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "attn_output_norm",
    "post_mlp_layernorm": "layer_output_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "layers": "blk",
}
SHAPE_KEYS = {"block_count": 2, "embedding_length": 128, "feed_forward_length": 256, "context_length": 320}
SHAPE_KEYS |= {"attention.head_count": 4, "attention.causal": False, "pooling_type": 1}


def nomic(path):
    config = transformers.NomicBertConfig(**SHAPE, rope_parameters={"rope_type": "default", "rope_theta": 1000.0})
    model, tensors = randomized(transformers.NomicBertModel(config)), {}
    for name, tensor in model.state_dict().items():
        for old, new in NOMIC_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    for prefix in "blk.0.", "blk.1.":
        parts = [tensors.pop(f"{prefix}self_attn.{part}_proj.weight") for part in "qkv"]
        tensors[f"{prefix}attn_qkv.weight"] = torch.cat(parts)
    _write(path, "nomic-bert", {"attention.layer_norm_epsilon": 1e-12, "rope.freq_base": 1000.0}, tensors)
    return lambda tokens: model(torch.tensor([tokens])).last_hidden_state[0].mean(0)


def gemma(path):
    """Its config has the whole window, as the GGUF file has."""
    fields = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
    config = transformers.Gemma3TextConfig(**DECODER, **fields, use_bidirectional_attention=True)
    model, names = randomized(transformers.Gemma3TextModel(config)), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, 2)
    tensors = {
        names.get_name(f"model.{name}", (".weight",)): tensor + (tensor.ndim == 1)
        for name, tensor in model.state_dict().items()
    }
    up, down = (torch.from_numpy(seeded.normal(shape, 0, "dense")) / 12 for shape in [(192, 128), (96, 192)])
    keys = {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    keys |= {"attention.sliding_window": 16, "attention.sliding_window_pattern": 2}
    _write(path, "gemma-embedding", keys, tensors | {"dense_2.weight": up, "dense_3.weight": down})
    return lambda tokens: down @ (up @ model(torch.tensor([tokens])).last_hidden_state[0].mean(0))


def _write(path, architecture, keys, tensors):
    file = writer.start(path, architecture, SHAPE_KEYS | keys, SHAPE["vocab_size"], template=None)
    for name, tensor in tensors.items():
        writer.add_tensor(file, name, tensor.numpy())
    writer.finish(file)
