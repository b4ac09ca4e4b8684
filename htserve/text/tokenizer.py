"""The file's tokenizer, run by the `tokenizers` library."""

import re
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from htserve.checkpoint import Checkpoint, Metadata
from htserve.errors import UserError
from htserve.text import quoting
from htserve.text.encoder_tokenizers import ENCODER_TOKENIZERS
from htserve.text.vocabulary import (
    KEY,
    SPACE,
    find_end_tokens,
    load_merges,
    load_vocabulary,
    named_token,
    tokenizer_model,
)
from htserve.text.words import WordRule, word_rule

SLICE_CHARS = 1 << 16
CHARS_PER_TOKEN = 6  # more than prose or code has, so a text with this many for each allowed token is suspect


class PromptTooLong(UserError):
    """`n_tokens` is an estimate when the text is many times too long, and exact otherwise."""

    def __init__(self, n_tokens: int, limit: int) -> None:
        super().__init__(f"the text has {n_tokens} tokens, more than the limit of {limit}; shorten it")
        self.n_tokens = n_tokens
        self.limit = limit


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, metadata: Metadata) -> None:
        rule, encoder = word_rule(metadata), ENCODER_TOKENIZERS.get(tokenizer_model(metadata))
        self.metadata, self.vocabulary = metadata, load_vocabulary(metadata)
        self.n_vocab = len(self.vocabulary.pieces)
        self.end_tokens = find_end_tokens(metadata, self.vocabulary)
        self.bos, self.eos = named_token(metadata, "bos"), named_token(metadata, "eos")
        self.adds_space = tokenizer_model(metadata) == "llama" and metadata.boolean(KEY + "add_space_prefix", True)
        self._adds_bos = metadata.boolean(KEY + "add_bos_token", rule.adds_bos)
        self.adds_eos = metadata.boolean(KEY + "add_eos_token", False)  # only to a text that is pooled
        self.n_eos_between = encoder.n_between if encoder else 1  # of a reranker's two texts
        if encoder:  # files name these in several ways, or not at all
            self.bos, self.eos = map(self.vocabulary.literals.get, (encoder.opener, encoder.closer))
            self.adds_space = self._adds_bos = self.adds_eos = True
        literals = _literal_tokens(metadata, self.vocabulary.literals)
        backend = encoder.build(metadata, self.vocabulary) if encoder else _bpe(metadata, rule, self.adds_space)
        backend.add_tokens(literals)
        unguard = normalizers.Replace(Regex(quoting.GUARD_PATTERN), "")
        backend.normalizer = normalizers.Sequence([unguard, backend.normalizer])
        self._backend = backend

    def encode(self, text: str, *, add_bos: bool = True, limit: int | None = None) -> list[int]:
        """Tokenizes a raw prompt, in which control tokens count. Releases the GIL.

        With `add_bos` it starts with BOS if the model wants one. More than `limit` tokens raise `PromptTooLong`, in
        a time that depends on the limit and not on the text.
        """
        return self.encode_quoted(quoting.trust(text), add_bos=add_bos, limit=limit)[0]

    def encode_quoted(
        self, text: str, places: Sequence[int] = (), *, add_bos: bool = True, limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        """The tokens of a rendered prompt, and the index of the token that holds each character in `places`."""
        if limit is not None and len(text) > max(limit * CHARS_PER_TOKEN, SLICE_CHARS):
            self._refuse_if_hopeless(text, limit)
        # Only the batch calls release the GIL, and only the slower of them tracks where tokens came from.
        encode = self._backend.encode_batch if places else self._backend.encode_batch_fast
        (encoding,) = encode([text], add_special_tokens=False)
        tokens: list[int] = encoding.ids
        bos = [self.bos] if add_bos and self._adds_bos and self.bos is not None and tokens[:1] != [self.bos] else []
        if limit is not None and len(bos) + len(tokens) > limit:
            raise PromptTooLong(len(bos) + len(tokens), limit)
        indices = map(encoding.char_to_token, places)
        return bos + tokens, [len(bos) + index for index in indices if index is not None]

    def decode(self, tokens: Iterable[int]) -> str:
        """The inverse of `encode`: control tokens are spelled out. An unknown id raises `UserError`."""
        parts = []
        starts_text = self.adds_space
        spaced_after = frozenset(self.vocabulary.literals.values() if self.adds_space else ())
        for token in tokens:
            piece = self.token_bytes(token)
            parts.append(piece.removeprefix(b" ") if starts_text else piece)
            starts_text = token in spaced_after
        return b"".join(parts).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for, which may be part of a character. A control token is spelled out."""
        if not 0 <= token < self.n_vocab:
            raise UserError(f"there is no token {token}; this model's ids run from 0 to {self.n_vocab - 1}")
        return self.vocabulary.pieces[token]

    def _refuse_if_hopeless(self, text: str, limit: int) -> None:
        """Counts slice by slice, and gives up at a count that the few tokens split by the cuts cannot explain."""
        n_tokens = 0
        for start in range(0, len(text), SLICE_CHARS):
            stop = min(start + SLICE_CHARS, len(text))
            n_tokens += len(self._backend.encode_batch_fast([text[start:stop]], add_special_tokens=False)[0])
            if n_tokens > 1.25 * limit + 64:
                raise PromptTooLong(n_tokens * len(text) // stop, limit)


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Raises `UserError` for a kind of tokenizer that htserve does not know."""
    return Tokenizer(checkpoint.metadata)


def _literal_tokens(metadata: Metadata, literals: Iterable[str]) -> list[AddedToken]:
    """Phi-3's swallow the white space after them. No key says so, and llama.cpp too goes by the model's name."""
    is_phi3 = bool(re.search("phi-?3", metadata.string("general.name", ""), re.IGNORECASE))
    return [
        AddedToken(text, normalized=False, rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"))
        for text in literals
    ]


def _bpe(metadata: Metadata, rule: WordRule, adds_space: bool) -> tokenizers.Tokenizer:
    merges = load_merges(metadata)
    model = tokenizers.models.BPE(
        merges.ids, merges.pairs, byte_fallback=not rule.is_byte_level, ignore_merges=rule.whole_words
    )
    backend = tokenizers.Tokenizer(model)
    steps: list[normalizers.Normalizer] = []
    cuts: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Split(Regex(each), "isolated") for each in rule.patterns]
    if metadata.boolean(KEY + "normalizer.nfc", False):
        steps.append(normalizers.NFC())
    if adds_space:
        steps.append(normalizers.Prepend(SPACE))
    if rule.is_byte_level:
        cuts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    else:
        steps.append(normalizers.Replace(" ", SPACE))
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Sequence(cuts)
    return backend
