"""The tokenizers that only encoders have: BERT's WordPiece, and the Unigram of XLM-RoBERTa's multilingual kin."""

from collections.abc import Callable
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from htserve.checkpoint import Metadata
from htserve.errors import UserError
from htserve.text.vocabulary import KEY, SPACE, Vocabulary

FOLLOWS = "##"
NEVER = -1e4  # the score that keeps a marker's spelling, typed as text, from becoming the marker


class EncoderTokenizer(NamedTuple):
    build: Callable[[Metadata, Vocabulary], tokenizers.Tokenizer]
    opener: str
    closer: str
    n_between: int  # closers between a query and a document


def _wordpiece(metadata: Metadata, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """GGUF marks a word's first piece as SentencePiece does, where BERT marks the others."""
    literals, pieces = vocabulary.literals, enumerate(metadata.strings(KEY + "tokens"))
    ids = {text[1:] if text.startswith(SPACE) else FOLLOWS + text: id for id, text in pieces if text not in literals}
    _unknown(metadata, vocabulary, "[UNK]")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids | literals, unk_token="[UNK]"))
    lowers = metadata.boolean(KEY + "normalizer.lowercase", True)
    strips = metadata.boolean(KEY + "normalizer.strip_accents", lowers)
    backend.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowers)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def _unigram(metadata: Metadata, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    scored = zip(metadata.strings(KEY + "tokens"), metadata.numbers(KEY + "scores"), strict=False)
    pieces = [(text, NEVER if text in vocabulary.literals else score) for text, score in scored]
    unknown, table = _unknown(metadata, vocabulary, "<unk>"), metadata.raw(KEY + "precompiled_charsmap")
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unknown))
        backend.normalizer = normalizers.Precompiled(table)
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{metadata.source} has a damaged tokenizer: {error}. Download it again.") from None
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return backend


def _unknown(metadata: Metadata, vocabulary: Vocabulary, spelling: str) -> int:
    if spelling not in vocabulary.literals:
        raise UserError(f"{metadata.source} has no token for unknown words. Download or convert it again.")
    return vocabulary.literals[spelling]


ENCODER_TOKENIZERS = {  # by GGUF's name for the kind
    "bert": EncoderTokenizer(_wordpiece, "[CLS]", "[SEP]", 1),
    "t5": EncoderTokenizer(_unigram, "<s>", "</s>", 2),
}
