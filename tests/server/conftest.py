import pytest

from tests.server.scripted import scripted_front, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    recommended = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    return write_model(tmp_path_factory.mktemp("server") / "scripted.gguf", **recommended)


@pytest.fixture(scope="session")
def shared_front(model):
    with scripted_front(model) as front:
        yield front


@pytest.fixture
def front(shared_front):
    shared_front.ranks.reset()
    return shared_front
