import pytest

from tests.builders.synthetic import build_quick
from tests.offload.conftest import SHAPE


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """Its matrices end inside a tile."""
    return build_quick(tmp_path_factory.mktemp("dense") / "model.gguf", noise=0.5, **SHAPE)
