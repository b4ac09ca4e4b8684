"""Reads the model as the options ask for it: with a context that it was trained for, or that YaRN stretches it to."""

import math

from msgspec.structs import replace

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.models import read_model
from htserve.planning.options import MAX_YARN_FACTOR, Options
from htserve.specs import Header, ModelSpec
from htserve.specs.model import MAX_CONTEXT
from htserve.specs.rope import is_scaled, yarn_keys


def read_target(checkpoint: Checkpoint, options: Options) -> tuple[Header, ModelSpec]:
    gguf = Header(checkpoint, options.context_length)
    target = trained = read_model(gguf)
    original = options.yarn_original_context or trained.context_length
    if factor := options.yarn_factor:
        if not _takes_yarn(gguf, trained):
            raise UserError(
                f"--yarn-factor cannot stretch {gguf.metadata.source}, whose RoPE is scaled already, or does not limit "
                f"its {trained.context_length:,} tokens of context. Leave the flag out."
            )
        if original > trained.context_length:
            raise UserError(f"--yarn-original-context is more than the model's {trained.context_length:,} tokens.")
        gguf = gguf.overruled(yarn_keys(factor, original))
        target = replace(read_model(gguf), rope_choice=f"YaRN of {factor:g} from {original}")
    if (asked := options.context_length or 0) > target.context_length:
        advice, needed = "Lower it, or leave it out.", math.ceil(asked / original)
        if asked <= MAX_CONTEXT and needed <= MAX_YARN_FACTOR and (factor or _takes_yarn(gguf, trained)):
            advice = f"Lower it, or stretch the model with --yarn-factor {needed}, at some cost in quality."
        most = target.context_length
        raise UserError(f"--context-length is {asked:,}, but this model attends to at most {most:,} tokens. {advice}")
    return gguf, target


def _takes_yarn(gguf: Header, trained: ModelSpec) -> bool:
    if is_scaled(gguf):
        return False
    doubled = read_model(gguf.overruled(yarn_keys(2, trained.context_length)))
    return doubled.blocks != trained.blocks and doubled.context_length > trained.context_length
