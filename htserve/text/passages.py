"""From texts to what an embedding model or a reranker reads."""

from htserve.errors import UserError
from htserve.text.quoting import quote
from htserve.text.tokenizer import PromptTooLong, Tokenizer

RERANK_TEMPLATE_KEY = "tokenizer.chat_template.rerank"  # no Jinja, but text with these two holes
QUERY, DOCUMENT = "{query}", "{document}"
KEPT_CHARS = 32  # for each allowed token, of a text that is to be truncated; tokenizing the rest would be for nothing


class Passages:
    """Its methods block, and raise `PromptTooLong` for more than `limit` tokens unless they are to `truncate`."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._template = tokenizer.metadata.string(RERANK_TEMPLATE_KEY, "")
        self._closing = [tokenizer.eos] if tokenizer.adds_eos and tokenizer.eos is not None else []

    def single(self, text: str | list[int], *, truncate: bool) -> list[int]:
        """Token ids are taken as they are."""
        if isinstance(text, str):
            return self._framed([], "", text, self._closing, truncate)
        if text and not 0 <= min(text) <= max(text) < self._tokenizer.n_vocab:
            raise UserError(
                f"An input has an unknown token: this model's ids run from 0 to {self._tokenizer.n_vocab - 1}. "
                "Send text. LangChain does that with check_embedding_ctx_length=False."
            )
        if len(text) > self._limit and not truncate:
            raise PromptTooLong(len(text), self._limit)
        return text[: self._limit]

    def pair(self, query: str, document: str, *, truncate: bool) -> list[int]:
        """Only the document is ever truncated."""
        if not self._template:
            opening = self.single(query, truncate=False) + self._closing * (self._tokenizer.n_eos_between - 1)
            return self._framed(opening, "", document, self._closing, truncate)
        before, _, after = (part.replace(QUERY, quote(query)) for part in self._template.partition(DOCUMENT))
        self._encode(before, self._limit, add_bos=True)
        return self._framed([], before, document, self._encode(after, self._limit, add_bos=False), truncate)

    def _framed(self, opening: list[int], lead: str, text: str, closing: list[int], truncate: bool) -> list[int]:
        """`lead` is a template's text, whose last word may join the first of `text`."""
        kept = text[: KEPT_CHARS * self._limit] if truncate else text
        try:
            tokens = opening + self._encode(lead + quote(kept), None if truncate else self._limit, add_bos=not opening)
        except PromptTooLong as error:
            raise PromptTooLong(len(opening) + error.n_tokens + len(closing), self._limit) from None
        room = self._limit - len(closing)
        if len(tokens) > room and not (truncate and len(opening) < room):
            raise PromptTooLong(len(tokens) + len(closing), self._limit)
        return tokens[:room] + closing

    def _encode(self, quoted: str, limit: int | None, *, add_bos: bool) -> list[int]:
        return self._tokenizer.encode_quoted(quoted, add_bos=add_bos, limit=limit)[0]
