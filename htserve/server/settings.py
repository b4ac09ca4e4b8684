"""How to generate: the part of a request that all protocols share."""

import secrets
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from htserve.checkpoint import Metadata
from htserve.errors import UserError
from htserve.messages import GREEDY_BELOW, Sampling

MAX_STOPS, MAX_STOP_CHARS = 64, 1024
SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the second choice of seed 1 is not the first of seed 2
BANNED = -100.0  # as a logit bias
RECOMMENDED = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}

ModelName = Annotated[Any, Meta(description="Picks a model of a library. A single model answers to any name.")]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Repetition = Annotated[float, Meta(ge=0.01, le=100)]
TokenLimit = Annotated[int, Meta(ge=-1, description="-1 is no limit.")]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]


def stop_strings(given: str | list[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


class SamplingFields(Struct, kw_only=True):
    """The base of every request that generates. What it leaves out takes the server's default, or the model's."""

    model: ModelName = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, description="0 and -1 are off.")] | None = None
    min_p: Share | None = None
    repetition_penalty: Repetition | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(description="-1 draws one at random.")] = -1
    ignore_eos: bool = False
    # llama.cpp's names
    repeat_penalty: Repetition | None = None
    n_predict: TokenLimit | None = None
    reasoning_budget_tokens: TokenLimit | None = None
    thinking_budget_tokens: TokenLimit | None = None

    def __post_init__(self) -> None:
        self.repetition_penalty = self.repetition_penalty or self.repeat_penalty

    def thinking_budget(self, own: int | None = None) -> int | None:
        """The smallest budget that is given, in these fields or in the protocol's `own`."""
        budgets = own, self.reasoning_budget_tokens, self.thinking_budget_tokens
        return min((budget for budget in budgets if budget is not None and budget >= 0), default=None)


@dataclass(frozen=True)
class Settings:
    fields: SamplingFields
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    top_logprobs: int | None = None
    idle_seconds: float | None = None  # after which the model then sleeps, if the request says
    scores: bool = False  # wants the prompt's logprobs
    least_tokens: int = 1  # of a limit; 0 where reading the prompt is of use by itself

    def __post_init__(self) -> None:
        if 0 in (self.max_tokens, self.fields.n_predict) and self.least_tokens:
            raise UserError("The token limit must be at least 1.")

    def token_limit(self, room: int) -> int:
        """Agents ask for tens of thousands of tokens whatever the context, so a generous limit is clamped."""
        limits = room, self.max_tokens, self.fields.n_predict
        return min(limit for limit in limits if limit is not None and limit >= 0)

    def samplings(self, defaults: Sampling, n_vocab: int) -> list[Sampling]:
        """One for each of the `n` choices."""
        fields = self.fields
        if unknown := [token for token in fields.logit_bias if not 0 <= token < n_vocab]:
            raise UserError(f"logit_bias names token {unknown[0]}, but this model's ids run from 0 to {n_vocab - 1}.")
        bias = defaults.logit_bias | fields.logit_bias
        sampling = replace(overridden(defaults, fields), logit_bias=bias, top_logprobs=self.top_logprobs)
        if min(sampling.temperature, sampling.top_p) < GREEDY_BELOW:
            sampling = replace(sampling, temperature=0.0, top_p=1.0)
        if not 0 <= sampling.top_k < n_vocab:
            sampling = replace(sampling, top_k=0)
        seed = secrets.randbits(64) if fields.seed == -1 else fields.seed
        return [replace(sampling, seed=(seed + choice * SEED_STRIDE) % 2**64) for choice in range(self.n)]


def recommended_sampling(metadata: Metadata) -> Sampling:
    """The model's makers' own defaults, where the file has them."""
    keys = {name: f"general.sampling.{key}" for name, key in RECOMMENDED.items()}
    given = {name: metadata.number(key) for name, key in keys.items() if key in metadata}
    try:
        fields = msgspec.convert(given | {"top_k": metadata.integer("general.sampling.top_k", 0)}, SamplingFields)
    except msgspec.ValidationError as error:
        raise UserError(f"{metadata.source} recommends impossible sampling: {error}. Convert it again.") from None
    return replace(overridden(Sampling(), fields), logit_bias=dict.fromkeys(_suppressed_tokens(metadata), BANNED))


def _suppressed_tokens(metadata: Metadata) -> list[int]:
    """Those that the model is known to say by mistake, as Gemma 4 12B does its markers of images and sound."""
    key, n_vocab = "tokenizer.ggml.suppress_tokens", metadata.length("tokenizer.ggml.tokens")
    return [token for token in metadata.integers(key) if 0 <= token < n_vocab] if key in metadata else []


def overridden(sampling: Sampling, fields: Struct) -> Sampling:
    """With what `fields` has under the same names."""
    names = set(Sampling.__struct_fields__) & set(fields.__struct_fields__) - {"seed"}
    return replace(sampling, **{name: value for name in names if (value := getattr(fields, name)) is not None})
