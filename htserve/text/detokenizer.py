"""Turns a stream of tokens into text, up to the first stop string."""

import codecs
from collections.abc import Iterable, Sequence

from htserve.text.scanner import first_match, first_partial_match
from htserve.text.thoughts import Thought
from htserve.text.tokenizer import Tokenizer


class Detokenizer:
    """Control tokens yield no text, and one that a stop string spells ends it.

    For a chat reply, take the one from `Prompt.detokenizer`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        shown: Iterable[int] = (),
        thought: Thought | None = None,
    ) -> None:
        """The control tokens in `shown` are spelled out after all. No stop string counts within `thought`."""
        self.n_kept = 0  # tokens fed so far; after a stop, those up to and including the one that completed it
        self.stopped_by: str | None = None  # the stop string that ended the text; later tokens are ignored
        self._pieces = tokenizer.vocabulary.pieces
        self._hidden = tokenizer.vocabulary.control.difference(shown)
        self._stop = [string for string in stop if string]
        self._thought = thought if self._stop else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._thought_text = ""

    def feed(self, tokens: Iterable[int]) -> str:
        """The text that is now certain: whole characters that cannot be the start of a stop string."""
        parts = []
        for token in tokens:
            if self.stopped_by is not None:
                break
            self.n_kept += 1
            if token not in self._hidden:
                parts.append(self._release(self._decoder.decode(self._pieces[token])))
            elif stop := self._stop_that_spells(token):
                parts.append(self.finish())
                self.stopped_by = stop
        return "".join(parts)

    def finish(self) -> str:
        """The text that was held back."""
        if self.stopped_by is not None:
            return ""
        rest, self._held = self._held + self._decoder.decode(b"", final=True), ""
        return rest

    def _stop_that_spells(self, token: int) -> str | None:
        spelling = self._pieces[token].decode()
        return next((string for string in self._stop if spelling in string), None)

    def _release(self, new: str) -> str:
        text, start = self._held + new, 0
        if self._thought:
            extent, is_over = self._thought.extent(self._thought_text + text)
            start = extent - len(self._thought_text)
            if not is_over:
                self._thought_text += text[:start]
                self._held = text[start:]
                return text[:start]
            self._thought = None
        if found := first_match(text, self._stop, start):
            end, self.stopped_by = found
        else:
            end = first_partial_match(text, self._stop, start)
        self._held = text[end:]
        return text[:end]
