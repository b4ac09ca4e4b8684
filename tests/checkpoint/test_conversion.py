import json
import os
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from htserve.checkpoint import open_checkpoint, resolve
from htserve.errors import UserError
from htserve.models import read_model
from htserve.specs import Header
from htserve.text.tokenizer import load_tokenizer
from tests.builders.models import build
from tests.comparing import max_error

TEXT = "It's 2048 o'clock, naïve   Wörld!\n\n\tdef twice(x): return x * 2  # 日本 🙂"
CORPUS = [TEXT.replace("🙂", ""), "the quick brown fox returns twice to the world, at 12 or 20 o'clock"] * 3
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
    r"\s+(?!\S)|\s+"
)


def train(kind):
    special, alphabet = ["<s>", "</s>"], pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece", ignore_merges=kind == "llama3"))
    if kind == "sentencepiece":
        special, alphabet = special + [f"<0x{byte:02X}>" for byte in range(256)], []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        pattern = {"llama3": LLAMA3, "qwen2": LLAMA3.replace("{1,3}", ""), "strange": r"\w+"}.get(kind)
        first = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, spelling])
    trainer = trainers.BpeTrainer(
        vocab_size=350, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if kind in ("sentencepiece", "llama3"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    fields = json.loads(tokenizer.to_str())
    return json.dumps(fields | {"added_tokens": fields["added_tokens"][:2]})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "htserve" / "converted"


def save(tmp_path, architecture="llama", kind="smollm", dtype=torch.bfloat16, **variant):
    folder = tmp_path / "Model"
    model = build(architecture, tmp_path / "reference.gguf", config={"num_hidden_layers": 2}, **variant)
    model.to(dtype).save_pretrained(folder, max_shard_size="1MB")
    (folder / "tokenizer.json").write_text(train(kind))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def floats(checkpoint, name):
    return gguf.dequantize(checkpoint.data(name), gguf.GGMLQuantizationType[checkpoint.tensors[name].type])


@pytest.mark.parametrize(
    ("architecture", "kind", "variant"),
    [
        ("llama", "smollm", {"tied": True}),
        ("llama", "llama3", {"rope": "llama3"}),
        ("llama", "sentencepiece", {"rope": "linear", "dtype": torch.float16}),
        ("qwen2", "qwen2", {"rope": "yarn"}),
        ("qwen3", "qwen2", {}),
    ],
)
def test_a_converted_model_has_the_weights_settings_and_tokens_of_its_source(tmp_path, architecture, kind, variant):
    folder = save(tmp_path, architecture, kind, **variant)
    ours, reference = open_checkpoint(resolve(str(folder))), open_checkpoint(tmp_path / "reference.gguf")
    assert ours.tensors.keys() == reference.tensors.keys()
    for name, tensor in ours.tensors.items():
        expected = floats(reference, name)
        assert tensor.type == ("Q8_0" if expected.ndim == 2 else "F32")
        assert max_error(floats(ours, name), expected) < 0.01 * np.abs(expected).max()

    spec, expected = read_model(Header(ours)), read_model(Header(reference))
    rope, expected_rope = (each.blocks[0].mixer.operator.rope for each in (spec, expected))
    assert rope.frequencies == pytest.approx(expected_rope.frequencies, rel=1e-5)
    assert rope.magnitude == expected_rope.magnitude
    assert (spec.n_layers, spec.eps, spec.context_length) == (2, expected.eps, expected.context_length)

    tokenizer = load_tokenizer(ours)
    assert tokenizer.encode(TEXT) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert (tokenizer.eos, ours.metadata.string("tokenizer.chat_template")) == (1, "{{ messages }}")


def test_conversion_happens_once_and_again_when_the_source_changes(tmp_path):
    folder = save(tmp_path)
    first = resolve(str(folder))
    inode = first.stat().st_ino
    assert resolve(f"{folder}:q8_0").stat().st_ino == inode
    os.utime(next(folder.glob("*.safetensors")), (0, 0))
    assert resolve(str(folder)) != first


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "gemma"}, "'gemma' model"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 100}, "its embedding 100"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, changes, complaint):
    config = save(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(UserError, match=complaint):
        resolve(str(config.parent))


def test_the_name_of_a_hub_models_owner_does_not_make_it_an_embedding_model(tmp_path, monkeypatch):
    folder = save(tmp_path)
    info = SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=file.name) for file in folder.iterdir()])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, revision: folder / file)
    assert resolve("embedding-lab/Model") == resolve(str(folder))
    with pytest.raises(UserError, match="has no 1_Pooling"):
        resolve("lab/Model-Embedding")


def test_an_unknown_word_rule_is_refused(tmp_path):
    with pytest.raises(UserError, match="cuts words"):
        resolve(str(save(tmp_path, kind="strange")))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model-00002-*"])
def test_a_damaged_file_is_named_and_nothing_is_cached(tmp_path, cache, name):
    (file,) = save(tmp_path).glob(name)
    for content in file.read_bytes()[:-10], b"version https://git-lfs.github.com/spec/v1\n", b"[]", b"":
        file.write_bytes(content)
        with pytest.raises(UserError, match=f"{file.name} is damaged or incomplete"):
            resolve(str(file.parent))
    assert list(cache.glob("*")) == []


def test_parts_named_as_qwen_does_are_found_and_all_are_needed(tmp_path):
    folder = save(tmp_path)
    expected = resolve(str(folder)).read_bytes()
    for part in sorted(folder.glob("*.safetensors")):
        last = part.rename(part.with_name(part.name.replace("model-", "model.safetensors-")))
    assert resolve(str(folder)).read_bytes() == expected
    last.unlink()
    with pytest.raises(UserError, match="lacks some parts"):
        resolve(str(folder))
