"""The tags around a model's thought, and the variables by which templates govern it."""

from collections.abc import Sequence
from dataclasses import dataclass

from htserve.text.patterns import tags_in

THINKING_KWARGS = ("enable_thinking", "thinking")  # Qwen's name and DeepSeek's
EFFORT_KWARGS = ("reasoning_effort", "reasoning_strength")  # the usual name and Muse's
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(asked: object, taken: Sequence[str]) -> str | None:
    """The level in `taken` that is nearest to the one asked for, and the higher of two. None if there is none."""
    if not (isinstance(asked, str) and asked.lower() in EFFORTS):
        return None
    rank = EFFORTS.index(asked.lower())
    return min(reversed(taken), key=lambda level: abs(EFFORTS.index(level) - rank), default=None)


@dataclass(frozen=True)
class Channels:
    """A reply that is a series of messages, each with a header that says what it is. The thought is one of them."""

    thought: str  # what only a thought's header holds
    answer: str  # the header of an answer
    body: str = "<|message|>"  # ends every header


@dataclass(frozen=True)
class ThoughtTags:
    opener: str
    closer: str
    margin: str  # what the model was trained to write between each tag and its thought
    gap: str  # and between the closer and its answer
    channels: Channels | None = None  # with these, the closer ends every message but the last
    efforts: tuple[str, ...] = EFFORTS  # the levels that such models know

    @property
    def answer_header(self) -> str:
        return self.channels.answer if self.channels else ""

    @property
    def markers(self) -> list[str]:
        """Its parts that may be tokens of their own."""
        return tags_in(self.opener, self.closer, self.gap)

    def is_in(self, source: str) -> bool:
        """Whether a template uses these tags. What ends a channel ends a turn in other templates."""
        return self.opener in source or (self.closer in source and not self.channels)

    @property
    def opening(self) -> str:
        return self.opener + self.margin

    @property
    def closing(self) -> str:
        return self.margin + self.closer + self.gap


THOUGHT_TAGS = (
    ThoughtTags("<think>", "</think>", "\n", "\n\n"),
    ThoughtTags("[THINK]", "[/THINK]", "", ""),
    ThoughtTags("<seed:think>", "</seed:think>", "", ""),
    ThoughtTags("<|channel>thought", "<channel|>", "\n", ""),  # Gemma 4
    ThoughtTags(  # Harmony
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "",
        "<|start|>assistant",
        Channels("<|channel|>analysis", "<|channel|>final<|message|>"),
        efforts=("low", "medium", "high"),
    ),
    ThoughtTags(
        " to=self<|message|>", "<|eom|>", "", "<|start|>assistant", Channels("to=self<", " to=user<|message|>")
    ),
)


@dataclass(frozen=True)
class Thought:
    """A thought at the start of a reply: one that the prompt has opened, or one that the model may open."""

    tags: ThoughtTags
    is_open: bool
    is_begun: bool = False  # the prompt holds its first words, so white space at its start counts

    def is_going_on(self, reply: str) -> bool:
        """Whether the reply so far ends inside the thought."""
        return self._is_in(reply) and self.tags.closer not in reply

    def extent(self, reply: str) -> tuple[int, bool]:
        """How much of the reply so far surely comes before the answer's text, and whether that is all that does."""
        has_thought, channels = self._is_in(reply), self.tags.channels
        if not (has_thought or channels):
            return 0, not self.tags.opener.startswith(reply.lstrip())
        answer = reply.partition(self.tags.closer)[2] if has_thought else reply
        answer = (answer.partition(channels.body)[2] if channels else answer).lstrip()
        return len(reply) - len(answer), bool(answer)

    def _is_in(self, reply: str) -> bool:
        return self.is_open or reply.lstrip().startswith(self.tags.opener.lstrip())
