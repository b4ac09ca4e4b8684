"""Ministral 3, Devstral 2 and Mistral Small 3.1: Llama, with its own YaRN magnitude and a query temperature."""

from msgspec.structs import replace

from htserve.models import llama
from htserve.specs import Header, ModelSpec, QueryTemperature, read_attention
from htserve.specs.rope import original_context, yarn_mscale


def read(gguf: Header) -> ModelSpec:
    # The key holds `mscale_all_dim` itself, where DeepSeek's files hold a tenth of it.
    mscale_all_dim = gguf.amount("rope.scaling.yarn_log_multiplier", 0.0, zero=True)
    magnitude = yarn_mscale(gguf) / yarn_mscale(gguf, 0.1 * mscale_all_dim) if mscale_all_dim else None
    attention = read_attention(gguf, interleaved=True, yarn_magnitude=magnitude)
    temperature = QueryTemperature(gguf.amount("attention.temperature_scale", 0.0, zero=True), original_context(gguf))
    return llama.read_with(gguf, replace(attention, temperature=temperature))
