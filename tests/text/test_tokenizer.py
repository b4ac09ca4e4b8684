import io
import json
import shutil
import subprocess
import unicodedata

import pytest
import sentencepiece
from tokenizers import BertWordPieceTokenizer

from htserve.errors import UserError
from htserve.text import vocabulary
from htserve.text.tokenizer import PromptTooLong, load_tokenizer
from htserve.text.words import WORD_RULES
from tests.text.samples import mixed_text, write_vocabulary


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    """A trained SentencePiece model, and its vocabulary as a file and as fields."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([mixed_text(seed, 12) for seed in range(500)]), model_writer=model, model_type="bpe",
        vocab_size=600, byte_fallback=True, character_coverage=0.98, normalization_rule_name="identity",
        remove_extra_whitespaces=False, allow_whitespace_only_pieces=True, num_threads=1, minloglevel=2,
    )  # fmt: skip
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(trained.vocab_size())
    fields = {
        "model": "llama",
        "tokens": [trained.id_to_piece(i) for i in ids],
        "scores": [trained.get_score(i) for i in ids],
        "token_type": [2, 3, 3] + [6 if trained.is_byte(i) else 1 for i in ids[3:]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return trained, write_vocabulary(tmp_path_factory.mktemp("spm") / "spm.gguf", fields), fields


def llama_tokenize(checkpoint, text):
    if not (program := shutil.which("llama-tokenize")):
        pytest.skip("needs llama-tokenize")
    command = [program, "-m", checkpoint.files[0], "--stdin", "--ids", "--log-disable", "--no-escape"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


@pytest.mark.parametrize("pre", sorted(WORD_RULES.keys() - {"pixtral", "glm5"}))  # newer than b9222
def test_bpe_equals_llama_cpp(pre, bpe_fields, tmp_path):
    checkpoint = write_vocabulary(tmp_path / "v.gguf", bpe_fields | {"pre": pre})
    text = mixed_text(-1, 3000) + "<|im_end|> x<think>  "
    if pre == "tekken":  # llama.cpp knows only ASCII's case, unlike Mistral's tokenizer
        text = "".join(char for char in text if char.isascii() or not char.islower())
    if pre in ("tekken", "gpt-4o", "llama4", "kanana2"):  # b9222 parts a mark from its letter, unlike later builds
        text = "".join(char for char in text if not unicodedata.category(char).startswith("M"))
    assert load_tokenizer(checkpoint).encode(text) == llama_tokenize(checkpoint, text)


def test_sentencepiece_equals_llama_cpp(spm):
    text = mixed_text(-1, 3000) + "</s>x<s> y"
    assert load_tokenizer(spm[1]).encode(text) == llama_tokenize(spm[1], text)


def test_phi3s_markers_swallow_white_space_as_in_llama_cpp(spm, tmp_path):
    added = {"tokens": ["<|endoftext|>", "<|end|>"], "token_type": [3, 3], "scores": [0.0, 0.0]}
    fields = spm[2] | {key: spm[2][key] + values for key, values in added.items()}
    checkpoint, text = write_vocabulary(tmp_path / "v.gguf", fields, "Phi3"), "a<|end|>\n hello<|endoftext|>\nZ<s> a"
    assert load_tokenizer(checkpoint).encode(text) == llama_tokenize(checkpoint, text)


def test_gemma4s_bpe_equals_llama_cpp(spm, tmp_path):
    merges = [" ".join(pair) for pair in vocabulary.load_merges(spm[1].metadata).pairs]
    fields = spm[2] | {"model": "gemma4", "merges": merges, "add_bos_token": True}
    checkpoint, text = write_vocabulary(tmp_path / "v.gguf", fields), mixed_text(-1, 3000) + "</s> x"
    tokenizer = load_tokenizer(checkpoint)
    assert tokenizer.encode(text) == llama_tokenize(checkpoint, text)
    assert tokenizer.decode(tokenizer.encode(text, add_bos=False)) == text


@pytest.mark.parametrize("added", [["<|end|>"], ["<|end|>", "<|return|>", "<|call|>"]], ids=["Phi", "gpt-oss"])
def test_end_ends_a_reply_unless_it_parts_its_channels(bpe_fields, tmp_path, added):
    fields = {"tokens": bpe_fields["tokens"] + added, "token_type": bpe_fields["token_type"] + [3] * len(added)}
    tokenizer = load_tokenizer(write_vocabulary(tmp_path / "v.gguf", bpe_fields | fields))
    assert {tokenizer.decode([token]) for token in tokenizer.end_tokens} & {*added} == set(added[1:] or added)


def test_sentencepiece_equals_its_own_library(spm):
    trained, checkpoint, _ = spm
    tokenizer = load_tokenizer(checkpoint)
    for seed in range(1000, 1100):
        text = mixed_text(seed, 20)
        assert tokenizer.encode(text) == [1, *trained.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text + "</s>x")) == f"<s>{text}</s>x"


def test_decoding_undoes_encoding(tokenizer):
    text = mixed_text(0, 2000) + "\0<|im_end|>[\u2980\u2980"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode("cut \ud83d")) == "cut \ufffd"


def test_bos_comes_once(spm):
    tokenizer = load_tokenizer(spm[1])
    assert tokenizer.encode("<s>hello") == tokenizer.encode("hello") == [1, *tokenizer.encode("hello", add_bos=False)]


def test_nfc_follows_the_file(tokenizer, bpe_fields, tmp_path):
    composing = load_tokenizer(write_vocabulary(tmp_path / "v.gguf", bpe_fields | {"normalizer.nfc": True}))
    assert composing.encode("e\u0301") == tokenizer.encode("é") != tokenizer.encode("e\u0301")


def test_end_tokens_include_those_that_the_file_does_not_name(tokenizer):
    assert [tokenizer.decode([token]) for token in tokenizer.end_tokens] == ["</s>", "<|im_end|>", "<|eot_id|>"]


def test_the_limit_is_exact(tokenizer):
    for text in ("hello World", " " * 300_000):  # the second is suspect for its length, and fits all the same
        n_tokens = len(tokenizer.encode(text))
        assert len(tokenizer.encode(text, limit=n_tokens)) == n_tokens
        with pytest.raises(PromptTooLong) as refusal:
            tokenizer.encode(text, limit=n_tokens - 1)
        assert refusal.value.n_tokens == n_tokens


@pytest.mark.parametrize("unit", ["qz", "lamp on "])
def test_hopeless_text_is_refused_with_an_estimate(tokenizer, unit):
    with pytest.raises(PromptTooLong) as refusal:
        tokenizer.encode(unit * 1_500_000, limit=4096)
    assert refusal.value.n_tokens == pytest.approx(len(tokenizer.encode(unit * 1500)) * 1000, rel=0.01)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"pre": "klingon"}, "'klingon'"), ({"model": "rwkv"}, "'rwkv'"), ({"token_type": [1]}, "1 token types")],
)
def test_bad_vocabularies_are_refused(bpe_fields, tmp_path, change, words):
    with pytest.raises(UserError, match=words):
        load_tokenizer(write_vocabulary(tmp_path / "v.gguf", bpe_fields | change))


def test_unknown_ids_are_refused(tokenizer):
    for token in (-1, tokenizer.n_vocab):
        with pytest.raises(UserError, match="no token"):
            tokenizer.decode([token])


def test_the_cache_is_used_and_mended(checkpoint, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load_tokenizer(checkpoint)
    files = list((tmp_path / "htserve" / "tokenizers").iterdir())
    assert files
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"hello", b"jello"))
    assert load_tokenizer(checkpoint).vocabulary == tokenizer.vocabulary
    monkeypatch.delattr(vocabulary, "_read_tokens")
    assert load_tokenizer(checkpoint).encode("hello World") == tokenizer.encode("hello World")


def test_an_unwritable_cache_does_no_harm(checkpoint, tokenizer, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert load_tokenizer(checkpoint).vocabulary == tokenizer.vocabulary


def test_the_tokens_that_end_a_file_end_a_text(bpe_fields, tmp_path):
    added = ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<next file>", "<|fim_middle|>"]
    first = len(bpe_fields["tokens"])
    fields = {"tokens": bpe_fields["tokens"] + added, "token_type": bpe_fields["token_type"] + [4, 3, 3, 3, 3]}
    file = write_vocabulary(tmp_path / "fim.gguf", bpe_fields | fields | {"fim_sep_token_id": first + 3})
    ends = load_tokenizer(file).end_tokens
    assert sorted(token - first for token in ends if token >= first) == [0, 1, 2, 3]


@pytest.mark.parametrize("lowercase", [True, False])
def test_wordpiece_gives_the_tokens_of_berts_own_tokenizer(tmp_path, lowercase):
    corpus = ["Héllo, unbelievable worlds! [x] 你好 naïve 1984's", "The quick brown fox\tjumps over the lazy dog."]
    reference = BertWordPieceTokenizer(lowercase=lowercase)
    reference.train_from_iterator(corpus, 90, min_frequency=1, show_progress=False)
    pieces = sorted(reference.get_vocab(), key=reference.token_to_id)
    spelled = pieces[:5] + [piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces[5:]]
    fields = {"model": "bert", "tokens": spelled, "token_type": [3] * 5 + [1] * (len(pieces) - 5)}
    tokenizer = load_tokenizer(write_vocabulary(tmp_path / "v.gguf", fields | {"normalizer.lowercase": lowercase}))
    for text in *corpus, "HÉLLO\u200b lazyfox\0 🦩 [SEP]", "":
        assert tokenizer.encode(text) == [reference.token_to_id("[CLS]"), *reference.encode(text).ids]
