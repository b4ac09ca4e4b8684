"""The tags around a model's thought, and the variables by which templates govern it."""

from collections.abc import Sequence
from dataclasses import dataclass

THINKING_KWARGS = ("enable_thinking", "thinking")  # Qwen's name and DeepSeek's
EFFORT_KWARG = "reasoning_effort"
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(asked: object, taken: Sequence[str]) -> str | None:
    """The level in `taken` that is nearest to the one asked for, and the higher of two. None if there is none."""
    if not (isinstance(asked, str) and asked.lower() in EFFORTS):
        return None
    rank = EFFORTS.index(asked.lower())
    return min(reversed(taken), key=lambda level: abs(EFFORTS.index(level) - rank), default=None)


@dataclass(frozen=True)
class ThoughtTags:
    opener: str
    closer: str
    margin: str  # what the model was trained to write between each tag and its thought
    gap: str  # and between the closer and its answer

    @property
    def opening(self) -> str:
        return self.opener + self.margin

    @property
    def closing(self) -> str:
        return self.margin + self.closer + self.gap


THOUGHT_TAGS = (ThoughtTags("<think>", "</think>", "\n", "\n\n"), ThoughtTags("[THINK]", "[/THINK]", "", ""))


@dataclass(frozen=True)
class Thought:
    """A thought at the start of a reply: one that the prompt has opened, or one that the model may open."""

    tags: ThoughtTags
    is_open: bool
    is_begun: bool = False  # the prompt holds its first words, so white space at its start counts

    def is_going_on(self, reply: str) -> bool:
        """Whether the reply so far ends inside the thought."""
        return (self.is_open or reply.lstrip().startswith(self.tags.opener)) and self.tags.closer not in reply

    def extent(self, reply: str) -> tuple[int, bool]:
        """How much of the reply so far is surely the thought or the blanks after it, and whether that is all of it."""
        if not self.is_open and not (start := reply.lstrip()).startswith(self.tags.opener):
            return 0, not self.tags.opener.startswith(start)
        answer = reply.partition(self.tags.closer)[2].lstrip()
        return len(reply) - len(answer), bool(answer)
