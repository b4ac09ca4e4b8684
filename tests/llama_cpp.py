"""llama.cpp's programs, as the source of real files and as an oracle. Tests that need one skip unless it is on PATH."""

import json
import multiprocessing
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import torch

from tests.builders.writer import TEMPLATE, tokenizer_keys

START_SECONDS = 120

# The converter knows only published tokenizers, so it is handed the tests' own. All else is its work.
CONVERT = """
import runpy, sys
import conversion, gguf

def prepare_metadata(self, vocab_only, original=conversion.TextModel.prepare_metadata):
    self.set_vocab = lambda: add_vocabulary(self.gguf_writer)
    original(self, vocab_only)

def add_vocabulary(writer):
    for key, value in vocabulary.items():
        type = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, type)

conversion.TextModel.prepare_metadata = prepare_metadata
sys.argv = list(map(str, command))
runpy.run_path(command[0], run_name="__main__")
"""


def program(name):
    return shutil.which(name) or pytest.skip(f"needs llama.cpp's {name} on PATH")


def run_with_gguf_py(code, **variables):
    """Runs Python code that imports the converter's own `gguf` package, which is newer than the published one.

    Its process is forked from one that has made the slow imports, which saves seconds each time.
    """
    source = Path(program("convert_hf_to_gguf.py")).resolve().parent
    start = f"import sys; sys.dont_write_bytecode = True; sys.path[:0] = {[str(source), str(source / 'gguf-py')]}\n"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "pytest", "transformers.models.auto.tokenization_auto"])
    process = context.Process(target=exec, args=(start + code, variables))
    process.start()
    process.join()
    assert process.exitcode == 0


def convert(model, folder, **options):
    """Saves a transformers model in `folder`, and returns the F32 file that llama.cpp's converter makes of it."""
    program("convert_hf_to_gguf.py")
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.clone()  # safetensors refuses views
    model.save_pretrained(folder / "hf")
    return convert_saved(folder, model.config.get_text_config().vocab_size, **options)


def convert_saved(folder, n_vocab, outtype="f32", first="", keys=None, flags=()):
    """Converts the checkpoint in `folder / "hf"`. `first` is code that the converter's process starts with."""
    keys, path = keys or tokenizer_keys(n_vocab), folder / "converted.gguf"
    tokenizer = {"model": {"vocab": keys["tokenizer.ggml.tokens"]}, "added_tokens": []}  # Gemma's counts them there
    (folder / "hf/tokenizer.json").write_text(json.dumps(tokenizer))
    command = program("convert_hf_to_gguf.py"), folder / "hf", "--outtype", outtype, "--outfile", path, *flags
    run_with_gguf_py(first + CONVERT, command=command, vocabulary=keys | {"tokenizer.chat_template": TEMPLATE})
    return path


def convert_tower(folder, settings):
    """Writes the mmproj file beside what `convert` made. `settings` are those of the image processor."""
    (folder / "hf/preprocessor_config.json").write_text(json.dumps(settings))
    flags = "--mmproj", "--outtype", "f32", "--outfile", folder / "mmproj-converted.gguf"
    run_with_gguf_py(CONVERT, command=(program("convert_hf_to_gguf.py"), folder / "hf", *flags))


def logprobs(path, prompt, tokens, n_vocab, *flags):
    """[tokens, vocabulary]: what llama.cpp expects in the place of each of `tokens`, which follow `prompt`."""
    rows = torch.full((len(tokens), n_vocab), torch.nan)
    # It reports no logprobs with a token that is half a character, so it is made to say "!". They are from before that.
    fields = {"n_predict": 1, "n_probs": n_vocab, "temperature": 0, "logit_bias": [[0, 1000]]}
    with server(path, *flags) as http:
        for index, row in enumerate(rows):
            reply = http.post("/completion", json={"prompt": prompt + tokens[:index], **fields}).raise_for_status()
            for entry in reply.json()["completion_probabilities"][0]["top_logprobs"]:
                row[entry["id"]] = entry["logprob"]
    return rows


@contextmanager
def server(path, *flags):
    """A client of llama-server, which computes on the CPU and keeps its KV cache in fp32."""
    exact = "--device", "none", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/llama.sock"
        command = [program("llama-server"), "--model", path, "--host", socket, "--threads", "1", "--parallel", "1"]
        with (
            subprocess.Popen([*command, *exact, *flags], stdin=subprocess.DEVNULL) as process,
            httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost", timeout=120) as http,
        ):
            try:
                deadline = time.monotonic() + START_SECONDS
                while not _is_ready(http):
                    assert process.poll() is None and time.monotonic() < deadline, "llama-server did not start"
                    time.sleep(0.1)
                yield http
            finally:
                process.kill()


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False
