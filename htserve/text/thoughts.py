"""The tags around a model's thought."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtTags:
    opener: str
    closer: str
    gap: str  # what the model was trained to write between the closer and its answer


THOUGHT_TAGS = (ThoughtTags("<think>", "</think>", "\n\n"), ThoughtTags("[THINK]", "[/THINK]", ""))


@dataclass(frozen=True)
class Thought:
    """A thought at the start of a reply: one that the prompt has opened, or one that the model may open."""

    tags: ThoughtTags
    is_open: bool

    def extent(self, reply: str) -> tuple[int, bool]:
        """How much of the reply so far is surely the thought or the blanks after it, and whether that is all of it."""
        if not self.is_open and not (start := reply.lstrip()).startswith(self.tags.opener):
            return 0, not self.tags.opener.startswith(start)
        answer = reply.partition(self.tags.closer)[2].lstrip()
        return len(reply) - len(answer), bool(answer)
