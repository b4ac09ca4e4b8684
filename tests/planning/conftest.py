import functools

import pytest

from htserve.checkpoint import open_checkpoint


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """The checkpoint and the transformers model of one of the builders' cases."""

    @functools.cache
    def opened(name):
        from tests.builders.models import CASES, build

        path = tmp_path_factory.mktemp(name) / "model.gguf"
        model = build(path=path, **CASES[name])
        return open_checkpoint(path), model

    return opened
