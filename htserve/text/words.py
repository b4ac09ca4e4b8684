"""How each family cuts text into words before BPE, by the name that GGUF gives the rule."""

from dataclasses import dataclass

from htserve.checkpoint import Metadata
from htserve.errors import UserError
from htserve.text.vocabulary import KEY, tokenizer_model


@dataclass(frozen=True)
class WordRule:
    patterns: tuple[str, ...]  # each one cuts the pieces that those before it left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    adds_bos: bool = False  # when the file does not say
    is_byte_level: bool = True  # or else it merges characters, and spells spaces and rare bytes as SentencePiece does


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_NOT_SMALL, _NOT_CAPITAL = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # llama.cpp knows only ASCII's case
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u10D0-\u10FF\u2D00-\u2D2D\x{1D400}-\x{1D7CB}]]"
_ASIAN = r"[\u0800-\u9FA5\uAC00-\uD7FF]+"
_CHINESE_OR_JAPANESE = r"[\u4E00-\u9FA5\u3040-\u30FF]+"
_HAN = r"[\u3400-\u4DBF\u4E00-\u9FFF\uF900-\uFAFF\x{20000}-\x{2A6DF}\x{2A700}-\x{2EBEF}\x{2F800}-\x{2FA1F}]"

_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])
_QWEN2 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])
_QWEN35 = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS])
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SIGNS, _BLANKS])
_O200K_WORD = f"{_LEAD}(?:{_NOT_SMALL}*{_NOT_CAPITAL}+|{_NOT_SMALL}+{_NOT_CAPITAL}*)(?:{_SUFFIX})?"
_O200K = "|".join([_O200K_WORD, r"\p{N}{1,3}", _SIGNS, _BLANKS])
_YOUTU = "|".join([rf"{_LEAD}[\p{{L}}\p{{M}}]+(?:{_SUFFIX})?", r"\p{N}", _SIGNS, _BLANKS])
_KIMI_WORD = rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_SUFFIX})?"
_KIMI = "|".join([f"{_HAN}+", _KIMI_WORD, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])
_YOUTU_SCRIPTS = (
    r"[\uAC00-\uD7A3\u3131-\u318E]+|[\uFF01\u2026\u201C\u201D\u2018\u2019\u2014\uFF1A\uFF1B\uFF0C\u3001-\u303F"
    rf"\uFE30-\uFE4F]+|[\u3105-\u312F]+|{_CHINESE_OR_JAPANESE}"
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
    **dict.fromkeys(["smaug-bpe", "dbrx"], WordRule((_LLAMA3,))),
    **dict.fromkeys(["glm4", "glm5"], WordRule((_LLAMA3,), whole_words=True)),
    **dict.fromkeys(["gpt-4o", "llama4", "kanana2"], WordRule((_O200K,))),
    "kimi-k2": WordRule((_KIMI,)),
    "youtu": WordRule((_YOUTU_SCRIPTS, _YOUTU), whole_words=True),
    "smollm": WordRule((r"\p{N}", _GPT2)),
    **dict.fromkeys(["gpt-2", "phi-2", "gigachat"], WordRule((_GPT2,))),
    "deepseek-llm": WordRule((r"[\r\n]", rf"\s?{_CASED}+", _DEEPSEEK_PUNCTUATION, _LAST_BLANKS, _ASIAN, r"\p{N}+")),
    "deepseek-coder": WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    **dict.fromkeys(["deepseek-v3", "joyai-llm"], WordRule((r"\p{N}{1,3}", _CHINESE_OR_JAPANESE, _DEEPSEEK3))),
}
_RULES_OF_MODELS = {  # the kinds of tokenizer whose files name no rule
    "llama": WordRule((), adds_bos=True, is_byte_level=False),
    "gemma4": WordRule((r"\n+",), adds_bos=True, is_byte_level=False),
    **dict.fromkeys(["bert", "t5"], WordRule(())),  # see encoder_tokenizers.py
}


def word_rule(metadata: Metadata) -> WordRule:
    if rule := _RULES_OF_MODELS.get(tokenizer_model(metadata)):
        return rule
    name = metadata.string(KEY + "pre", "default")
    if name not in WORD_RULES:
        raise UserError(
            f"{metadata.source} has the pre-tokenizer {name!r}, which htserve does not know. Convert the model again "
            f"if the file is old, or use one with: {', '.join(sorted(WORD_RULES))}."
        )
    return WORD_RULES[name]
