"""Writes a hub model's tokenizer.json and chat template as GGUF keys."""

import base64
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
UNUSED_SCORE = -1e4

_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _BLANKS])

# GGUF names a way of cutting words. The keys are its steps in tokenizer.json, and whether whole words skip the merges.
PRE_NAMES = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    (("|".join([_WORDS, r"\p{N}", _SIGNS + r"[\r\n]*", _BLANKS]),), False): "qwen2",
    (("|".join([_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _BLANKS]),), True): "tekken",
}


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, tokenizer: dict[str, Any], n_vocab: int) -> None:
    """`tokenizer` is the folder's tokenizer.json. Raises ValueError for one that GGUF has no name for."""
    model = tokenizer["model"]
    if "merges" in model:
        _add_bpe(writer, folder, tokenizer, n_vocab)
    elif "continuing_subword_prefix" in model:
        _add_wordpiece(writer, tokenizer, n_vocab)
    elif isinstance(model["vocab"], list):
        _add_unigram(writer, tokenizer, n_vocab)
    else:
        raise ValueError("its tokenizer is not BPE, WordPiece or Unigram")


def _add_bpe(writer: gguf.GGUFWriter, folder: Path, tokenizer: dict[str, Any], n_vocab: int) -> None:
    model = tokenizer["model"]
    sentencepiece = bool(model.get("byte_fallback"))
    tokens, types = _tokens(tokenizer, n_vocab, sentencepiece)
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    normalizers = _steps(tokenizer["normalizer"], "normalizers")
    cuts = _steps(tokenizer["pre_tokenizer"], "pretokenizers")
    if sentencepiece:
        # A token's score is the order in which it is merged, which is all that SentencePiece's BPE uses it for.
        products = [merge.replace(" ", "") if isinstance(merge, str) else "".join(merge) for merge in model["merges"]]
        order = {product: rank for rank, product in enumerate(dict.fromkeys(products))}
        writer.add_token_scores([-float(order.get(token, len(order))) for token in tokens])
        writer.add_add_space_prefix(any(map(_prepends_space, normalizers + cuts)))
    else:
        writer.add_tokenizer_pre(_pre_name(cuts, bool(model.get("ignore_merges"))))
        if others := {step["type"] for step in normalizers} - {"NFC"}:
            raise ValueError(f"its tokenizer normalizes text by {', '.join(sorted(others))}")
        writer.add_bool("tokenizer.ggml.normalizer.nfc", bool(normalizers))

    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=n_vocab)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _add_wordpiece(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], n_vocab: int) -> None:
    """GGUF marks a word's first piece, where BERT marks the others."""
    (normalizer,) = _steps(tokenizer["normalizer"], "normalizers")
    follows = tokenizer["model"]["continuing_subword_prefix"]
    if (normalizer["type"], tokenizer["pre_tokenizer"]["type"]) != ("BertNormalizer", "BertPreTokenizer"):
        raise ValueError("its WordPiece tokenizer cuts words in another way than BERT's")
    tokens, types = _tokens(tokenizer, n_vocab, sentencepiece=False)
    for token, text in enumerate(tokens):
        if types[token] == TokenType.NORMAL:
            tokens[token] = text.removeprefix(follows) if text.startswith(follows) else "▁" + text
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(tokens.index("[CLS]"))
    writer.add_sep_token_id(tokens.index("[SEP]"))
    lowers, strips = normalizer["lowercase"], normalizer["strip_accents"]
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowers)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", lowers if strips is None else strips)


def _add_unigram(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], n_vocab: int) -> None:
    """XLM-RoBERTa's, whose normalizer is SentencePiece's table."""
    steps = {step["type"]: step for step in _steps(tokenizer["normalizer"], "normalizers")}
    if "Precompiled" not in steps or steps.keys() - {"Precompiled", "Replace", "Strip"}:  # the last two are of spaces
        raise ValueError(f"its Unigram tokenizer normalizes text by {', '.join(steps) or 'nothing'}")
    scored = tokenizer["model"]["vocab"]
    ids = {text: token for token, (text, _) in enumerate(scored)}
    tokens, types = _tokens(tokenizer | {"model": {"vocab": ids}}, n_vocab, sentencepiece=False)
    writer.add_tokenizer_model("t5")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_scores([float(score) for _, score in scored] + [UNUSED_SCORE] * (n_vocab - len(scored)))
    writer.add_precompiled_charsmap(base64.b64decode(steps["Precompiled"]["precompiled_charsmap"]))
    writer.add_bos_token_id(ids["<s>"])
    writer.add_eos_token_id(ids["</s>"])
    writer.add_sep_token_id(ids["</s>"])


def _tokens(tokenizer: dict[str, Any], n_vocab: int, sentencepiece: bool) -> tuple[list[str], list[TokenType]]:
    entries = {
        token: (text, TokenType.BYTE if sentencepiece and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL)
        for text, token in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if max(entries) >= n_vocab:
        raise ValueError(f"its tokenizer has {max(entries) + 1:,} tokens and its embedding {n_vocab:,}")
    padded = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(n_vocab)]
    return [text for text, _ in padded], [type for _, type in padded]


def _steps(stage: dict[str, Any] | None, sequence_key: str) -> list[dict[str, Any]]:
    return list(stage.get(sequence_key, [stage])) if stage else []


def _prepends_space(step: dict[str, Any]) -> bool:
    return bool(step["type"] == "Prepend" or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never"))


def _pre_name(cuts: list[dict[str, Any]], whole_words: bool) -> str:
    # A ByteLevel step without its regex only respells bytes, as every byte-level tokenizer does.
    steps = tuple(cut.get("pattern", {}).get("Regex", cut["type"]) for cut in cuts if cut.get("use_regex", True))
    unusual = any(cut.get("add_prefix_space") or not cut.get("individual_digits", True) for cut in cuts)
    if unusual or (steps, whole_words) not in PRE_NAMES:
        raise ValueError("its tokenizer cuts words in a way that htserve does not know")
    return PRE_NAMES[steps, whole_words]
