import shutil

import pytest

from tests.builders.synthetic import build_quick


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return build_quick(tmp_path_factory.mktemp("model") / "model.gguf", noise=1.0)


@pytest.fixture
def model(original, tmp_path):
    """A copy that the test may change."""
    return shutil.copy(original, tmp_path / "model.gguf")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "parked"
