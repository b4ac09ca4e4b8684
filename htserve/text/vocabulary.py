"""The tables that a file's token list stands for, worked out once and kept on disk."""

import contextlib
import re
import tempfile
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs
import xxhash

from htserve.checkpoint import Metadata
from htserve.errors import UserError
from htserve.messages import MAX_END_TOKENS

KEY = "tokenizer.ggml."
CACHE_VERSION = 3  # goes up whenever a table's contents change
SPACE = "▁"  # as SentencePiece writes it
TAG = re.compile(r"<.+>|\[.+\]")
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
END_NAMES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # the last three end a file in a repository's text
# Files often name only one of the tokens that end a text. llama.cpp ends one at these too.
END_MARKERS = (
    "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>", "<|EOT|>",
    "<｜end▁of▁sentence｜>", "<|eot|>", "<EOT>", "[EOT]", "[EOS]", "<eos>", "<end_of_turn>", "<turn|>",
    "<end_of_utterance>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>", "<|tool_response>",
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]",
    "<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>", "<|plamo:file_separator|>",
)  # fmt: skip
TURN_ENDS = {"<|call|>", "<|calls|>"}  # where a vocabulary has one of these, <|end|> ends only a part of a turn

Table = TypeVar("Table")


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary(msgspec.Struct, frozen=True):
    pieces: list[bytes]  # what each token stands for; nothing for padding
    literals: dict[str, int]  # tokens that are found in a text as they are spelled, before any merge
    markers: dict[str, int]  # the literals that give a prompt its structure, such as <|im_end|> and <think>
    control: frozenset[int]  # tokens that a reply does not show


class Merges(msgspec.Struct, frozen=True):
    ids: dict[str, int]
    pairs: list[tuple[str, str]]  # the first to be merged comes first


def tokenizer_model(metadata: Metadata) -> str:
    """Refuses a kind that htserve does not know."""
    model = metadata.string(KEY + "model")
    if model not in ("gpt2", "llama", "gemma4", "bert", "t5"):
        raise UserError(
            f"{metadata.source} has a tokenizer of the kind {model!r}. Use a model with byte-level BPE ('gpt2'), "
            "SentencePiece ('llama'), Gemma 4's BPE ('gemma4'), WordPiece ('bert') or Unigram ('t5')."
        )
    return model


def load_vocabulary(metadata: Metadata) -> Vocabulary:
    return _cached(metadata, Vocabulary, _read_vocabulary)


def load_merges(metadata: Metadata) -> Merges:
    return _cached(metadata, Merges, _read_merges)


def named_token(metadata: Metadata, name: str) -> int | None:
    """The token that the file calls `name`, such as "bos"."""
    token = metadata.integer(f"{KEY}{name}_token_id", -1)
    return token if 0 <= token < metadata.length(KEY + "tokens") else None


def find_end_tokens(metadata: Metadata, vocabulary: Vocabulary) -> list[int]:
    found = [named_token(metadata, name) for name in END_NAMES]
    found += map(vocabulary.markers.get, END_MARKERS)
    part_end = None if TURN_ENDS.isdisjoint(vocabulary.markers) else vocabulary.markers.get("<|end|>")
    tokens = [token for token in dict.fromkeys(found) if token is not None and token != part_end]
    if not tokens:
        raise UserError(f"{metadata.source} names no token that ends a text. Download or convert it again.")
    return tokens[:MAX_END_TOKENS]


def _cached(metadata: Metadata, table: type[Table], read: Callable[[Metadata], Table]) -> Table:
    digest = xxhash.xxh3_128()
    for name in ("model", "tokens", "token_type", "merges", "scores"):
        digest.update(xxhash.xxh3_128_digest(metadata.raw(KEY + name) if KEY + name in metadata else b""))
    folder = platformdirs.user_cache_path("htserve") / "tokenizers"
    path = folder / f"{digest.hexdigest()}-{table.__name__.lower()}-v{CACHE_VERSION}"
    with contextlib.suppress(OSError):
        stored = memoryview(path.read_bytes())
        if stored[:16] == xxhash.xxh3_128_digest(stored[16:]):
            return msgspec.msgpack.decode(stored[16:], type=table)

    value = read(metadata)
    packed = msgspec.msgpack.encode(value)
    with contextlib.suppress(OSError):  # a full or read-only disk only makes the next start as slow as this one
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private, path.name)
            draft.write_bytes(xxhash.xxh3_128_digest(packed) + packed)
            draft.replace(path)
    return value


def _read_tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    tokens = metadata.strings(KEY + "tokens")
    kinds = metadata.integers(KEY + "token_type") if KEY + "token_type" in metadata else [Kind.NORMAL] * len(tokens)
    _check_length(metadata, "token types", len(kinds))
    return tokens, list(kinds)


def _check_length(metadata: Metadata, what: str, length: int) -> None:
    if length != (n_tokens := metadata.length(KEY + "tokens")):
        raise UserError(f"{metadata.source} has {length} {what} for {n_tokens} tokens. Download or convert it again.")


def _read_vocabulary(metadata: Metadata) -> Vocabulary:
    spell = _byte_level_speller() if tokenizer_model(metadata) == "gpt2" else _sentencepiece_bytes
    pieces, literals, control = [], {}, set()
    for token, (text, kind) in enumerate(zip(*_read_tokens(metadata), strict=True)):
        if kind in (Kind.NORMAL, Kind.BYTE):
            pieces.append(spell(text))
        elif kind == Kind.UNUSED or not text:
            pieces.append(b"")
        else:
            pieces.append(text.encode())
            literals[text] = token
            if kind != Kind.USER_DEFINED or text in END_MARKERS:
                control.add(token)
    markers = {text: token for text, token in literals.items() if TAG.fullmatch(text)}
    return Vocabulary(pieces, literals, markers, frozenset(control))


def _sentencepiece_bytes(text: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace(SPACE, " ").encode()


def _byte_level_speller() -> Callable[[str], bytes]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 on."""
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    bytes_of = {0x100 + index: byte for index, byte in enumerate(invisible)}
    return lambda text: text.translate(bytes_of).encode("latin-1", "replace")


def _read_merges(metadata: Metadata) -> Merges:
    tokens, kinds = _read_tokens(metadata)
    ids = {text: token for token, text in enumerate(tokens)}
    if tokenizer_model(metadata) == "llama":
        # It joins whichever neighbours make the best-scoring token. Among equals, such as runs of spaces, the leftmost
        # wins, which is the one whose left part has grown longest.
        scores = metadata.numbers(KEY + "scores")
        _check_length(metadata, "scores", len(scores))
        pairs = [(text[:cut], text[cut:]) for text in ids for cut in range(1, len(text))]
        pairs.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))
    elif tokenizer_model(metadata) in ("bert", "t5"):
        pairs = []
    else:
        pairs = [merge.partition(" ")[::2] for merge in metadata.strings(KEY + "merges")]
    ordinary = {text for text, kind in zip(tokens, kinds, strict=True) if kind == Kind.NORMAL}
    possible = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ordinary]
    return Merges(ids, possible)
