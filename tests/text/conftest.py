import functools

import pytest

from htserve.text.chat import Chat
from htserve.text.tokenizer import load_tokenizer
from tests.text.samples import TEMPLATES, train_bpe, write_vocabulary


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def bpe_fields():
    return train_bpe()


@pytest.fixture(scope="module")
def checkpoint(bpe_fields, tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "bpe.gguf", bpe_fields)


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return load_tokenizer(checkpoint)


@pytest.fixture(scope="module")
def chat(checkpoint, tokenizer):
    """Makes a Chat from a sample template's name, or from Jinja source."""
    return functools.cache(lambda template: Chat(checkpoint, tokenizer, TEMPLATES.get(template, template)))
