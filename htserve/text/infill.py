"""Fill in the middle: a prompt that has a model write what belongs between two pieces of a file."""

from collections.abc import Sequence
from typing import NamedTuple

from htserve.errors import UserError
from htserve.text.quoting import quote
from htserve.text.tokenizer import Tokenizer
from htserve.text.vocabulary import named_token

# The keys that may name each token, and how families spell it. Most files have no key for it.
PREFIX = ("fim_pre", "prefix"), "<|fim_prefix|> <fim_prefix> <fim-prefix> <｜fim▁begin｜> <PRE> <|code_prefix|>"
SUFFIX = ("fim_suf", "suffix"), "<|fim_suffix|> <fim_suffix> <fim-suffix> <｜fim▁hole｜> <SUF> <|code_suffix|>"
MIDDLE = ("fim_mid", "middle"), "<|fim_middle|> <fim_middle> <fim-middle> <｜fim▁end｜> <MID> <|code_middle|>"
REPOSITORY = ("fim_rep",), "<|repo_name|> <|fim_repo|> <fim-repo> <REPO> <reponame>"
FILE = ("fim_sep",), "<|file_sep|>"
SUFFIX_SHARE = 0.25  # of the room, if both pieces are too long
MAX_TOKEN_CHARS = 32  # for each token of room; what lies further from the gap is not worth tokenizing


class SourceFile(NamedTuple):
    name: str
    text: str


class Gap(NamedTuple):
    prefix: str
    suffix: str
    line: str = ""  # goes on from `prefix`, and is what changes as a person types
    others: Sequence[SourceFile] | None = None  # of the repository, the most relevant last


class InfillPrompt(NamedTuple):
    tokens: list[int]
    branch_points: list[int]
    is_truncated: bool


def can_infill(tokenizer: Tokenizer) -> bool:
    return all(_find(tokenizer, *kind) for kind in (PREFIX, SUFFIX, MIDDLE))


def infill_prompt(tokenizer: Tokenizer, gap: Gap, room: int) -> InfillPrompt:
    """Blocks. What exceeds `room` tokens is left out: other files first, and then the text far from the gap."""
    if not can_infill(tokenizer):
        raise UserError("This model has no fill-in-the-middle tokens. Use one that has, such as Qwen2.5-Coder.")
    before, after, middle = (_find(tokenizer, *kind) for kind in (PREFIX, SUFFIX, MIDDLE))
    n_chars = MAX_TOKEN_CHARS * room
    prefix, line = (_encode(tokenizer, text[-n_chars:]) for text in (gap.prefix, gap.line))
    suffix, others = _encode(tokenizer, gap.suffix[:n_chars]), _repository(tokenizer, gap.others, n_chars)
    opening = tokenizer.encode("")

    room = max(room - len(opening + before + after + middle), 0)
    kept_suffix = suffix[: max(int(SUFFIX_SHARE * room), room - len(prefix + line))]
    kept_prefix = _last(prefix + line, room - len(kept_suffix))
    lead = opening + _last(others, room - len(kept_suffix) - len(kept_prefix))
    tokens = lead + before + kept_prefix + after + kept_suffix + middle
    points = {len(lead), len(lead) + len(before) + max(len(kept_prefix) - len(line), 0)} - {0}
    is_cut = max(map(len, (gap.prefix, gap.line, gap.suffix))) > n_chars or len(others + prefix + line + suffix) > room
    return InfillPrompt(tokens, sorted(points), is_cut)


def _repository(tokenizer: Tokenizer, files: Sequence[SourceFile] | None, n_chars: int) -> list[int]:
    """In the form of Qwen2.5-Coder's training. No request names the repository or the file, so these are made up."""
    if files is None:
        return []
    repository, separator = _find(tokenizer, *REPOSITORY), _find(tokenizer, *FILE)
    tokens = separator and separator + _encode(tokenizer, "filename\n")
    for file in reversed(files):
        if n_chars <= 0:
            return tokens
        heading = f"{file.name[:n_chars]}\n" if separator else "\n\n--- snippet ---\n\n"
        tokens = separator + _encode(tokenizer, heading) + _encode(tokenizer, file.text[-n_chars:]) + tokens
        n_chars -= len(heading) + len(file.text)
    return (repository and repository + _encode(tokenizer, "myproject\n")) + tokens


def _find(tokenizer: Tokenizer, names: Sequence[str], spellings: str) -> list[int]:
    """The token, or nothing."""
    found = [named_token(tokenizer.metadata, name) for name in names]
    found += map(tokenizer.vocabulary.markers.get, spellings.split())
    return [token for token in found if token is not None][:1]


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_quoted(quote(text), add_bos=False)[0]


def _last(tokens: list[int], n: int) -> list[int]:
    return tokens[max(len(tokens) - n, 0) :]
