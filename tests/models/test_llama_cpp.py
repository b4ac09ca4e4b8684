"""Where a file's keys leave room for two readings, llama.cpp's decides. Prompts pass YaRN's original context."""

import gguf
import pytest

from tests import llama_cpp
from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.comparing import max_error
from tests.driving import Driver
from tests.models.logprobs import SERVED, TWINS, complete, completion_error, reference_rows, reply_error, serving_split
from tests.models.sparse import same_experts

FP32 = 1e-3  # how far two programs that compute in fp32 may differ in a logprob
PROMPT = prompt_of(300)
CASES = {
    "mixtral": {"architecture": "llama", "experts": True},
    "mistral3": {"architecture": "mistral3", "rope": "yarn"},
}
SPLITS = {"one rank": [], "tensors": ["--rank-tp-ratio", "2,1,1"], "layers": ["--rank-layer-ratio", "1,1"]}


def assert_llama_cpp_matches(path, model, tokens):
    """So what matches `model` matches llama.cpp, which cannot be made to follow the engine's choice of experts."""
    rows = llama_cpp.logprobs(path, PROMPT, tokens, model.config.vocab_size)
    assert max_error(rows, reference_rows(model, PROMPT, tokens)) < FP32


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    """The model, the converter's file and the builder's."""
    folder = tmp_path_factory.mktemp(request.param)
    model = models.build(path=folder / "built.gguf", **CASES[request.param])
    return model, llama_cpp.convert(model, folder), folder / "built.gguf"


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_a_converted_file_gives_the_logprobs_of_transformers_and_llama_cpp(converted, routers, split):
    model, path, _ = converted
    with serving_split(path, *SPLITS[split], command=routers.command()) as server:
        completion = complete(server, PROMPT)
    with same_experts(model, routers, SERVED):
        assert completion_error(model, PROMPT, completion) < SERVED
    assert_llama_cpp_matches(path, model, completion["choices"][0]["token_ids"])


@pytest.mark.slow
def test_the_builder_writes_what_the_converter_does(converted):
    """So the tests that use only the builder are about real files too."""
    theirs, ours = map(gguf.GGUFReader, converted[1:])
    tensors = [
        {tensor.name: (tensor.shape.tolist(), tensor.data.tobytes()) for tensor in file.tensors}
        for file in (theirs, ours)
    ]
    assert tensors[0].keys() == tensors[1].keys()
    assert [name for name in tensors[0] if tensors[0][name] != tensors[1][name]] == []
    for key, field in ours.fields.items():
        assert key.startswith("GGUF.") or field.contents() == theirs.fields[key].contents(), key


@pytest.mark.parametrize(
    ("architecture", "multiplier", "its_meaning"),
    [("llama", 1.0, {}), ("mistral3", 0.5, {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1})],
)
def test_the_yarn_log_multiplier_means_what_it_does_to_llama_cpp(tmp_path, architecture, multiplier, its_meaning):
    """A llama file's means nothing. Read as DeepSeek's, it would multiply the attention scores by 26.6."""
    path, metadata = tmp_path / "model.gguf", {f"{architecture}.rope.scaling.yarn_log_multiplier": multiplier}
    rope = {"rope_type": "yarn", "rope_theta": 10_000.0, "factor": 64.0, "original_max_position_embeddings": 128}
    config = {"rope_parameters": rope | its_meaning, "max_position_embeddings": 64 * 128}
    model = models.build(architecture, path, config=config, metadata=metadata)
    reply = Driver(path).generate(PROMPT, 8, temperature=1.0, top_logprobs=5)
    assert reply_error(model, PROMPT, reply) < TWINS
    assert_llama_cpp_matches(path, model, reply.tokens)
