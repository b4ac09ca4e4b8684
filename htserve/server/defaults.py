"""What the server's owner has chosen for requests that do not say."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from htserve.text.conversation import Conversation
from htserve.text.thoughts import THINKING_KWARGS


def thinking_of(effort: str | None) -> bool | None:
    return effort.lower() not in ("none", "off") if effort else None


class Defaults(Struct, frozen=True, kw_only=True):
    """Each field is the flag of that name. None leaves it to the model."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def fill(self, conversation: Conversation) -> Conversation:
        """A request that sets any of the switches for thinking overrides all of the server's."""
        asked = conversation.template_kwargs
        kwargs = dict(self.chat_template_kwargs or {})
        if (thinking := thinking_of(self.reasoning_effort) if self.thinking is None else self.thinking) is not None:
            kwargs |= dict.fromkeys(THINKING_KWARGS, thinking)
        if any(name in asked for name in THINKING_KWARGS):
            kwargs = {name: value for name, value in kwargs.items() if name not in THINKING_KWARGS}
        budget = conversation.thinking_budget
        return replace(
            conversation,
            effort=conversation.effort or self.reasoning_effort,
            thinking_budget=self.thinking_budget if budget is None else budget,
            template_kwargs=kwargs | asked,
        )
