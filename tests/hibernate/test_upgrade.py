"""What the first release parked, today's code restores."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch

from tests.builders import models
from tests.builders.seeded import prompt_of
from tests.builders.synthetic import build_quick
from tests.comparing import max_error
from tests.models.logprobs import SERVED, complete, completion_error
from tests.serving import ROOT, placed, serving

pytestmark = pytest.mark.slow

FIRST_RELEASE = "4fb96e6"
SPLITS = {"one rank": [], "tensors": ["--rank-tp-ratio", "2,1"], "layers": ["--rank-layer-ratio", "1,1"]}


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The arguments with which `serving` starts that commit's code."""
    if subprocess.run(["git", "cat-file", "-e", f"{FIRST_RELEASE}^{{commit}}"], cwd=ROOT).returncode:
        pytest.skip(f"this checkout lacks commit {FIRST_RELEASE}: fetch the whole history")
    folder = tmp_path_factory.mktemp("first-release")
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "htserve", "tests/emulator"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    python, env = [sys.executable, "-P"], os.environ | {"PYTHONPATH": str(folder)}  # -P: not the working directory's
    found = subprocess.check_output([*python, "-c", "import htserve; print(htserve.__file__)"], cwd=ROOT, env=env)
    assert found.decode().startswith(str(folder))
    return {"command": [*python, "-m", "htserve"], "env": env}


def status(server):
    return httpx.get(f"{server.url}/status", trust_env=False).raise_for_status().json()


@pytest.mark.parametrize("split", SPLITS)
def test_a_conversation_goes_on_after_an_upgrade(tmp_path, folder, first_release, split):
    """The draft depth and the page size are left to their defaults, which shape the caches."""
    path, prompt = tmp_path / "model.gguf", prompt_of(150)
    model = models.build(path=path, **models.CASES["qwen35"] | {"quantized": torch.cuda.is_available()})
    flags = placed(*SPLITS[split], "--speculative-algorithm", "mtp", "--max-running-requests", 2)
    with serving(path, *flags, "--hibernate-dir", folder, **first_release) as server:
        assert status(server)["boot"] == "cold"
        first_turn = [*prompt, *complete(server, prompt)["choices"][0]["token_ids"]]
        assert server.stop() == 0

    next_turn = [*first_turn, 500, 501]
    with serving(path, *flags, "--hibernate-dir", folder) as server:
        # On a CPU that release parked its weights as fp32, so today's come from the model's file.
        assert status(server)["boot"] == ("restored" if torch.cuda.is_available() else "cold"), server.log
        completion = complete(server, next_turn)
    assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] == len(first_turn) - 1
    assert completion_error(model, next_turn, completion) < SERVED


def test_so_does_one_on_the_one_of_two_3090s_that_the_first_release_chose(tmp_path, folder, first_release):
    shape = {"n_layers": 8, "n_embd": 32, "ffn": 32, "n_kv_heads": 8, "head_dim": 256, "context_length": 262_144}
    path = build_quick(tmp_path / "model.gguf", noise=1, **shape)

    def start(env, folder, prompt):
        script = Path(__file__).with_name("two_3090s.py")
        command = [sys.executable, "-P", script, path, folder, json.dumps(prompt)]
        return json.loads(subprocess.check_output(command, env=env))

    today, prompt = os.environ | {"PYTHONPATH": str(ROOT)}, prompt_of(60)
    first = start(first_release["env"], folder, prompt)
    shutil.copytree(folder, tmp_path / "copy")
    next_turn = [*prompt, *first["tokens"], 500, 501]
    then, now = start(first_release["env"], tmp_path / "copy", next_turn), start(today, folder, next_turn)
    assert (then["ranks_afresh"], now["ranks_afresh"]) == (1, 2)
    assert (now["boot"], now["n_cached"], now["tokens"]) == ("restored", 62, then["tokens"])
    assert max_error(now["logprobs"], then["logprobs"]) < 0.02
