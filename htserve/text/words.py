"""How each family cuts text into words before byte-level BPE, by the name that GGUF gives the rule."""

from dataclasses import dataclass

from htserve.checkpoint import Metadata
from htserve.errors import UserError


@dataclass(frozen=True)
class WordRule:
    patterns: tuple[str, ...]  # each one cuts the pieces that those before it left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    adds_bos: bool = False  # when the file does not say


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u10D0-\u10FF\u2D00-\u2D2D\x{1D400}-\x{1D7CB}]]"
_ASIAN = r"[\u0800-\u9FA5\uAC00-\uD7FF]+"

_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])
_QWEN2 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])
_QWEN35 = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS])
_TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS]
)
_DEEPSEEK3 = "|".join(
    [r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _BLANKS]
)
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3001\u3002]+"
_LAST_BLANKS = r"(?<!\s)\s+\z"  # the look-behind keeps a long run of blanks from taking quadratic time

WORD_RULES = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], WordRule((_LLAMA3,), whole_words=True, adds_bos=True)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], WordRule((_QWEN2,))),
    **dict.fromkeys(["tekken", "pixtral"], WordRule((_TEKKEN,), whole_words=True, adds_bos=True)),
    "qwen35": WordRule((_QWEN35,)),
    "smaug-bpe": WordRule((_LLAMA3,)),
    "smollm": WordRule((r"\p{N}", _GPT2)),
    "gpt-2": WordRule((_GPT2,)),
    "deepseek-llm": WordRule((r"[\r\n]", rf"\s?{_CASED}+", _DEEPSEEK_PUNCTUATION, _LAST_BLANKS, _ASIAN, r"\p{N}+")),
    "deepseek-coder": WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    "deepseek-v3": WordRule((r"\p{N}{1,3}", r"[\u4E00-\u9FA5\u3040-\u30FF]+", _DEEPSEEK3)),
}


def word_rule(metadata: Metadata) -> WordRule:
    name = metadata.string("tokenizer.ggml.pre", "default")
    if name not in WORD_RULES:
        raise UserError(
            f"{metadata.source} has the pre-tokenizer {name!r}, which htserve does not know. Convert the model again "
            f"if the file is old, or use one with: {', '.join(sorted(WORD_RULES))}."
        )
    return WORD_RULES[name]
