"""Turns a stream of tokens into text, up to the first stop string."""

from collections.abc import Iterable, Sequence

from htserve.text.tokenizer import Tokenizer


class Detokenizer:
    """Control tokens yield no text. For a chat reply, take the one from `Prompt.detokenizer`."""

    n_kept: int  # tokens fed so far; after a stop, those up to and including the one that completed the stop string
    stopped_by: str | None  # the stop string that ended the text; later tokens are ignored

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        raise NotImplementedError

    def feed(self, tokens: Iterable[int]) -> str:
        """The text that is now certain: whole characters that cannot be the start of a stop string."""
        raise NotImplementedError

    def finish(self) -> str:
        """The text that was held back."""
        raise NotImplementedError
