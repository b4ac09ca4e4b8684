import pytest

from tests.builders.synthetic import build_quick

SHAPE = {"n_embd": 32, "ffn": 32, "n_heads": 2, "n_kv_heads": 2, "n_key_heads": 2, "n_value_heads": 2, "n_vocab": 320}


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    return build_quick(tmp_path_factory.mktemp("sparse") / "model.gguf", noise=0.5, n_experts=32, **SHAPE)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return build_quick(tmp_path_factory.mktemp("dense") / "model.gguf", noise=0.5, **SHAPE | {"ffn": 256})
