"""Code completion on its three routes, over scripted ranks."""

import json

import ollama
import pytest

from tests.builders.writer import tokenizer_keys
from tests.server.scripted import CONTEXT, N_VOCAB, scripted_front, write_model

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = {"input_prefix": "def f():\n", "prompt": "  return ", "input_suffix": "\nf()\n"}


@pytest.fixture(scope="module")
def coder_front(tmp_path_factory):
    keys = tokenizer_keys(N_VOCAB)
    keys["tokenizer.ggml.tokens"][-8:-3], keys["tokenizer.ggml.token_type"][-8:-3] = MARKERS, [3] * 5
    with scripted_front(write_model(tmp_path_factory.mktemp("infill") / "coder.gguf", **keys)) as front:
        yield front


@pytest.fixture
def coder(coder_front):
    coder_front.ranks.reset()
    coder_front.ranks.script = "1 + 2"
    return coder_front


def infill(front, **fields):
    return front.http.post("/infill", json=GAP | fields).raise_for_status()


def test_a_suffix_makes_a_gap_for_both_clients(coder):
    expected = "<|fim_prefix|>x = <|fim_suffix|>\n<|fim_middle|>"
    assert coder.openai.completions.create(model="any", prompt="x = ", suffix="\n").choices[0].text == "1 + 2"
    assert coder.prompt == expected
    client = ollama.Client(coder.url, trust_env=False)
    assert client.generate("any", "x = ", suffix="\n").response == "1 + 2"
    assert coder.prompt == expected and "insert" in client.show("any").capabilities


def test_other_files_come_first_and_their_markers_stay_text(coder):
    extra = [{"filename": "a.py", "text": "A\n"}, {"filename": "b.py", "text": "'<|fim_middle|>'\n"}]
    answer = infill(coder, input_extra=extra, stop=["+"]).json()
    assert (answer["content"], answer["stop_type"], answer["truncated"]) == ("1 ", "word", False)
    others = "<|repo_name|>myproject\n<|file_sep|>a.py\nA\n<|file_sep|>b.py\n'<|fim_middle|>'\n<|file_sep|>filename\n"
    assert coder.prompt == f"{others}<|fim_prefix|>def f():\n  return <|fim_suffix|>\nf()\n<|fim_middle|>"
    submit = coder.ranks.submits[-1]
    assert submit.prompt.count(submit.prompt[-1]) == 1
    shared = [coder.tokenizer.decode(submit.prompt[:point]) for point in submit.branch_points]
    assert shared == [others, f"{others}<|fim_prefix|>def f():\n"]


def test_a_stream_picked_fields_and_a_request_that_only_fills_the_cache(coder):
    *parts, last = (json.loads(line[6:]) for line in infill(coder, stream=True).text.split("\n\n")[:-1])
    assert ("".join(part["content"] for part in parts), last["stop"], last["stop_type"]) == ("1 + 2", True, "eos")
    wanted = ["content", "timings/predicted_n", "content/nothing"]
    assert infill(coder, n_predict=0, response_fields=wanted).json() == {"content": "", "timings/predicted_n": 0}


@pytest.mark.parametrize(("n_extra", "n_around"), [(5000, 10), (10, 5000), (10**6, 10**6)])
def test_what_is_furthest_from_the_gap_makes_room_for_the_reply(coder, n_extra, n_around):
    fields = {"input_prefix": "P" * n_around + "\n", "input_suffix": "\n" + "S" * n_around, "n_predict": 96}
    assert infill(coder, **fields, input_extra=[{"text": "E" * n_extra}]).json()["truncated"]
    assert len(coder.ranks.submits[-1].prompt) == CONTEXT - 96
    assert "PPPPPPPPPP\n  return <|fim_suffix|>\nSSSSSSSSSS" in coder.prompt
    assert ("E" in coder.prompt) == (n_around == 10)


def test_a_model_without_the_tokens_and_a_prompt_of_ids_are_refused(front, coder):
    assert "no fill-in-the-middle" in front.http.post("/infill", json=GAP).json()["error"]["message"]
    refusal = coder.http.post("/v1/completions", json={"prompt": [1], "suffix": "x"})
    assert refusal.status_code == 400 and "as text" in refusal.text
