import random

import pytest

from htserve.text.conversation import Conversation, Message
from htserve.text.detokenizer import Detokenizer
from tests.text.samples import mixed_text


def stream(detokenizer, tokens):
    return "".join(detokenizer.feed([token]) for token in tokens) + detokenizer.finish()


def test_any_tokens_stream_as_they_decode(tokenizer):
    for seed in range(50):
        tokens = random.Random(seed).choices(range(tokenizer.n_vocab), k=40)
        visible = [token for token in tokens if token not in tokenizer.vocabulary.control]
        assert stream(Detokenizer(tokenizer), tokens) == tokenizer.decode(visible)


def test_stops_equal_a_search_after_each_token(tokenizer):
    for seed in range(300):
        pick = random.Random(seed)
        text = mixed_text(seed, 25)
        tokens = tokenizer.encode(text)
        stop = [text[at : at + pick.randint(1, 6)] + pick.choice(["", "@"]) for at in pick.sample(range(20), 3)]
        want = text, len(tokens)
        for n_tokens in range(len(tokens) + 1):
            seen = tokenizer.decode(tokens[:n_tokens])
            if places := [seen.index(string) for string in stop if string in seen]:
                want = seen[: min(places)], n_tokens
                break
        detokenizer = Detokenizer(tokenizer, stop)
        assert (detokenizer.feed(tokens) + detokenizer.finish(), detokenizer.n_kept) == want
        assert text[len(want[0]) :].startswith(detokenizer.stopped_by or "")


def test_only_a_possible_stop_is_held_back(tokenizer):
    detokenizer = Detokenizer(tokenizer, ["lo!", ""])
    assert detokenizer.feed(tokenizer.encode("hello")) == "hel"
    assert detokenizer.feed(tokenizer.encode("?")) == "lo?"


@pytest.mark.parametrize("stop", ["[INST]", "\n[INST]user"])
def test_a_control_token_that_a_stop_string_spells_ends_the_text(tokenizer, stop):
    detokenizer = Detokenizer(tokenizer, [stop, "x!"])
    assert stream(detokenizer, tokenizer.encode("[ARGS]return x[INST]other.py")) == "return x"
    assert (detokenizer.stopped_by, detokenizer.n_kept) == (stop, len(tokenizer.encode("[ARGS]return x[INST]")))


@pytest.mark.parametrize(
    ("template", "reply", "kept"),
    [
        ("xml", "a\nb</think>\n\nc\nd", "a\nb</think>\n\nc"),
        ("json", "<think>\na\n</think>\n\nc\nd", "<think>\na\n</think>\n\nc"),
        ("json", "<th\nd", "<th"),
    ],
)
def test_a_stop_does_not_count_in_the_thought(chat, tokenizer, template, reply, kept):
    prompt = chat(template).prepare(Conversation((Message("user", "Hi"),)))
    assert stream(prompt.detokenizer(["\n"]), tokenizer.encode(reply)) == kept
