"""`htserve plan` refuses what `serve` would, and both refuse a hub model before they download it."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from htserve.checkpoint import open_checkpoint, remote
from htserve.cli import main
from tests.builders import vision
from tests.builders.drafters import N_VOCAB, build_drafter
from tests.builders.synthetic import build_quick

COMMIT = "a" * 40
UNSERVABLE = [
    ({"tokenizer.ggml.pre": "unheard-of"}, "pre-tokenizer 'unheard-of'"),
    ({"tokenizer.ggml.model": "rwkv"}, "tokenizer of the kind 'rwkv'"),
    ({"tokenizer.ggml.merges": None}, "merges is missing"),
    ({"tokenizer.ggml.token_type": [1] * 1024, "tokenizer.ggml.eos_token_id": None}, "no token that ends"),
    ({"tokenizer.chat_template": "\n{% if %}"}, "not valid Jinja (line 2"),
    ({"tokenizer.chat_template.tool_use": "{% if %}"}, "not valid Jinja"),
    ({"general.sampling.temp": -1.0}, "impossible sampling"),
]


@pytest.fixture
def refusal(capsys):
    def run(command, model, *flags):
        assert main([command, str(model), "--device", "cpu", "--port", "0", *map(str, flags)]) == 1
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(("metadata", "words"), UNSERVABLE)
def test_a_file_that_cannot_be_served_has_no_plan(tmp_path, refusal, metadata, words):
    assert words in refusal("plan", build_quick(tmp_path / "model.gguf", metadata=metadata))


def test_flags_that_cannot_be_served_have_no_plan(model, tmp_path, refusal):
    (tmp_path / "file").write_text("chatml")
    assert "never shows the user's text" in refusal("plan", model, "--chat-template", tmp_path / "file")
    assert "is not a folder" in refusal("plan", model, "--hibernate-dir", tmp_path / "file/parked")
    assert main(["plan", str(model), "--device", "cpu", "--hibernate-dir", str(tmp_path / "new/parked")]) == 0
    assert not (tmp_path / "new").exists()


class Hub(BaseHTTPRequestHandler):
    """Serves the files in `server.folder` as the repository owner/repo."""

    def do_GET(self):
        with suppress(ConnectionError):
            self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        folder = self.server.folder
        if self.path == "/api/models/owner/repo":
            siblings = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.gguf")]
            body = json.dumps({"id": "owner/repo", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = (folder / self.path.removeprefix(f"/owner/repo/resolve/{COMMIT}/")).read_bytes()
        wanted = self.server.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted else 200)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        body = body[int(wanted[1]) : int(wanted[2]) + 1] if wanted else body
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.server.n_sent += len(body) if self.command == "GET" else 0
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.cache = tmp_path / "repository", tmp_path / "cache"
        server.takes_ranges, server.n_sent = True, 0
        server.folder.mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(remote, "FIRST_READ_BYTES", 4096)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("metadata", "flags", "words"),
    [
        ({"general.architecture": "unheard-of"}, [], "architecture 'unheard-of'"),
        ({"tokenizer.ggml.pre": "unheard-of"}, [], "pre-tokenizer 'unheard-of'"),
        ({}, ["--context-length", 999_999], "--context-length"),
    ],
)
def test_a_hub_model_that_cannot_run_is_not_downloaded(hub, refusal, metadata, flags, words):
    model = build_quick(hub.folder / "M-Q8_0.gguf", metadata=metadata)
    assert words in refusal("plan", "owner/repo", *flags)
    assert not list(hub.cache.rglob("*.gguf")) and hub.n_sent < model.stat().st_size / 10


def test_a_hub_model_that_can_run_is_downloaded_without_a_sidecar_that_it_does_not_need(hub):
    (hub.folder / "MTP").mkdir()
    model = build_quick(hub.folder / "M-Q8_0.gguf")
    build_quick(hub.folder / "MTP/mtp-M-Q8_0.gguf")
    assert main(["plan", "owner/repo", "--device", "cpu"]) == 0
    assert [path.read_bytes() for path in hub.cache.rglob("*.gguf")] == [model.read_bytes()]


@pytest.mark.parametrize(("mtp", "wanted"), [(False, {"eagle3-M.gguf"}), (True, set())])
def test_a_hub_model_brings_the_drafter_that_it_will_use(hub, capsys, mtp, wanted):
    build_quick(hub.folder / "M-Q8_0.gguf", n_vocab=N_VOCAB, mtp=mtp)
    build_drafter(hub.folder / "dflash-M.gguf", "dflash", target_layers=[1, 40])
    build_drafter(hub.folder / "eagle3-M.gguf", "eagle3")
    assert main(["plan", "owner/repo", "--device", "cpu"]) == 0
    assert {path.name for path in hub.cache.rglob("*.gguf")} == {"M-Q8_0.gguf", *wanted}
    assert ("MTP" if mtp else "EAGLE-3") + " drafts" in capsys.readouterr().out


def test_a_drafter_has_a_hub_name_too(hub, tmp_path, capsys):
    model = build_quick(tmp_path / "M.gguf", n_vocab=N_VOCAB)
    build_drafter(hub.folder / "dspark-M.gguf", "dspark")
    assert main(["plan", str(model), "--device", "cpu", "--speculative-draft-model-path", "owner/repo"]) == 0
    assert "DSpark drafts" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "fetched"), [([], ["mmproj-F16.gguf"]), (["--mmproj", "none"], [])])
def test_one_mmproj_file_comes_with_a_hub_model(hub, tmp_path, capsys, flags, fetched):
    converted = vision.smolvlm(tmp_path / "seeing").path
    shutil.copy(converted, hub.folder / "M-Q8_0.gguf")
    for name in "mmproj-BF16.gguf", "mmproj-F16.gguf":
        shutil.copy(next(converted.parent.glob("mmproj*")), hub.folder / name)
    capsys.readouterr()
    assert main(["plan", "owner/repo", "--device", "cpu", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["reads_images"] == bool(fetched)
    assert [path.name for path in hub.cache.rglob("mmproj*")] == fetched


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_remote_model_reads_as_the_file_does(hub, takes_ranges):
    hub.takes_ranges = takes_ranges
    here = open_checkpoint(build_quick(hub.folder / "M.gguf"))
    there = remote.RemoteCheckpoint("owner/repo", COMMIT, ["M.gguf"], [])
    assert list(there.tensors) == list(here.tensors) and list(there.metadata) == list(here.metadata)
    assert there.data("output.weight").tolist() == here.data("output.weight").tolist()
