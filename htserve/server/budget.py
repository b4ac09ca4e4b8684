"""Budget forcing: a thought that reaches its budget is closed for the model, which then answers.

The ranks know nothing of it. The generation is cancelled, and a second one starts from the prompt, the thought and its
closer, most of which is in the prefix cache.
"""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from htserve.engine import Engine
from htserve.messages import Logprobs, Output, Submit
from htserve.text.chat import ThinkingBudget


class BudgetedGeneration:
    """Reads as one `Generation`, among whose tokens are the closer's."""

    def __init__(self, engine: Engine, submit: Submit, budget: ThinkingBudget) -> None:
        self._engine, self._submit, self._budget = engine, submit, budget
        self._generation = engine.generate(submit)
        self._n_earlier = 0  # tokens of the reply that are in the present generation's prompt

    def cancel(self, n_kept: int | None = None) -> None:
        self._generation.cancel(None if n_kept is None else max(0, n_kept - self._n_earlier))

    async def __aiter__(self) -> AsyncIterator[Output]:
        submit = self._submit
        tokens: list[int] = []
        async for output in self._generation:
            n_before = len(tokens)
            tokens += output.tokens
            if (n_thought := self._budget.spent_at(tokens, n_before)) is not None:
                break
            yield output
        else:
            return

        self._generation.cancel(n_kept=n_thought)
        closing = self._budget.closing[: submit.max_tokens - n_thought]
        reply = tokens[:n_thought] + closing
        if room := submit.max_tokens - len(reply):
            answer = replace(submit, prompt=submit.prompt + reply, max_tokens=room, constraint=self._budget.constraint)
            self._generation, self._n_earlier = self._engine.generate(answer), len(reply)
        certain = [Logprobs(0.0, [])] * len(closing)
        logprobs = output.logprobs and output.logprobs[: n_thought - n_before] + certain
        yield replace(output, tokens=reply[n_before:], logprobs=logprobs, finish=None if room else "length")
        async for output in self._generation:
            yield output
