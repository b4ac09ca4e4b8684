"""BERT's tokenizer. GGUF marks a word's first piece as SentencePiece does, where BERT marks the others with ##."""

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from htserve.checkpoint import Metadata
from htserve.errors import UserError
from htserve.text.vocabulary import KEY, SPACE, Vocabulary

FOLLOWS = "##"


def wordpiece_backend(metadata: Metadata, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    literals = vocabulary.literals
    pieces = enumerate(metadata.strings(KEY + "tokens"))
    ids = {text[1:] if text.startswith(SPACE) else FOLLOWS + text: id for id, text in pieces if text not in literals}
    if "[UNK]" not in literals:
        raise UserError(f"{metadata.source} has no token for unknown words. Download or convert it again.")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids | literals, unk_token="[UNK]"))
    lowers = metadata.boolean(KEY + "normalizer.lowercase", True)
    strips = metadata.boolean(KEY + "normalizer.strip_accents", lowers)
    backend.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowers)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend
