"""The file's tokenizer."""

from collections.abc import Iterable

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError


class PromptTooLong(UserError):
    """`n_tokens` is an estimate when the text is many times too long, and exact otherwise."""

    def __init__(self, n_tokens: int, limit: int) -> None:
        super().__init__(f"the text has {n_tokens} tokens, more than the limit of {limit}; shorten it")
        self.n_tokens = n_tokens
        self.limit = limit


class Tokenizer:
    """Safe to share between threads."""

    n_vocab: int
    end_tokens: list[int]  # at most MAX_END_TOKENS

    def encode(self, text: str, *, add_bos: bool = True, limit: int | None = None) -> list[int]:
        """Tokenizes a raw prompt, in which control tokens count. Releases the GIL.

        With `add_bos` it starts with BOS if the model wants one. More than `limit` tokens raise `PromptTooLong`, in
        a time that depends on the limit and not on the text.
        """
        raise NotImplementedError

    def decode(self, tokens: Iterable[int]) -> str:
        """The inverse of `encode`: control tokens are spelled out. An unknown id raises `UserError`."""
        raise NotImplementedError

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for, which may be part of a character. A control token is spelled out."""
        raise NotImplementedError


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Raises `UserError` for a kind of tokenizer that htserve does not know."""
    raise NotImplementedError
