"""Splits a reply, as it streams, into its thought, its text and its tool calls."""

from htserve.text.conversation import Event


class ReplyParser:
    """The events add up to the same reply however the text is cut into chunks."""

    def feed(self, text: str) -> list[Event]:
        raise NotImplementedError

    def finish(self) -> list[Event]:
        """The events that were held back. Call it once, whatever ended the reply."""
        raise NotImplementedError
