import functools
import random

import numpy as np
import pytest

from htserve.text.chat import Chat
from htserve.text.masks import MaskFactory
from htserve.text.tokenizer import load_tokenizer
from tests.text.samples import TEMPLATES, gather, train_bpe, write_vocabulary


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


@pytest.fixture(scope="module")
def matcher_for(checkpoint, tokenizer):
    factory = MaskFactory(checkpoint)
    return lambda prompt: factory.matcher(prompt.constraint, tokenizer.end_tokens)


@pytest.fixture
def masks(tokenizer):
    def fill(matcher, drafts=()):
        out = np.zeros((len(drafts) + 1, -(-tokenizer.n_vocab // 32)), np.int32)
        matcher.fill(list(drafts), out)
        return np.unpackbits(out.view(np.uint8), axis=1, bitorder="little")[:, : tokenizer.n_vocab].astype(bool)

    return fill


@pytest.fixture
def babble(matcher_for, masks, tokenizer):
    def run(prompt, seed, begun=""):
        pick, matcher, tokens = random.Random(seed), matcher_for(prompt), tokenizer.encode(begun)
        matcher.advance(tokens)
        while not tokens or tokens[-1] not in tokenizer.end_tokens:
            assert len(tokens) < 2000
            tokens.append(int(pick.choice(np.flatnonzero(masks(matcher)[0]))))
            matcher.advance(tokens[-1:])
        detokenizer, parser = prompt.detokenizer(), prompt.parser()
        return gather(parser.feed(detokenizer.feed(tokens) + detokenizer.finish()) + parser.finish())

    return run


@pytest.fixture
def allows(matcher_for, masks, tokenizer):
    def check(prompt, reply):
        tokens = [*tokenizer.encode(reply), tokenizer.eos]
        return masks(matcher_for(prompt), tokens[:-1])[range(len(tokens)), tokens].all()

    return check
