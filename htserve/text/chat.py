"""From a conversation to the prompt that the model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from htserve.checkpoint import Checkpoint
from htserve.messages import Constraint
from htserve.text.conversation import Conversation, OutputFormat
from htserve.text.detokenizer import Detokenizer
from htserve.text.reply import ReplyParser
from htserve.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    """Each choice of a reply is read by its own pair: `parser.feed(detokenizer.feed(tokens))`."""

    tokens: list[int]
    branch_points: list[int]
    constraint: Constraint | None

    def detokenizer(self, stop: Sequence[str] = ()) -> Detokenizer:
        """It keeps the control tokens that the parser needs, and looks for `stop` only outside the thought."""
        raise NotImplementedError

    def parser(self) -> ReplyParser:
        raise NotImplementedError


class Chat:
    """Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, template: str | None = None) -> None:
        """`template` is Jinja source to use in place of the file's. One that does not compile raises `UserError`.

        A file without a template is accepted, and `prepare` then says that only text completions work.
        """
        raise NotImplementedError

    def prepare(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        """Blocks, so call it off the event loop.

        Raises `PromptTooLong` beyond `limit` tokens, and `UserError` for what the template or the grammar cannot do:
        tools without a way to call them, a choice of a tool that is not offered, a schema that cannot be enforced.
        A billing header that opens the system prompt is dropped here, so protocols pass it on as it came.
        """
        raise NotImplementedError

    def constrain(self, output_format: OutputFormat) -> Constraint:
        """The checked constraint for a text completion. Blocks, like `prepare`."""
        raise NotImplementedError
