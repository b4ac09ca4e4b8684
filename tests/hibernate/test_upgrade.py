"""What the first release parked, today's code restores. Both are driven only through the command and HTTP."""

import os
import subprocess
import sys

import httpx
import pytest

from tests.builders import models
from tests.builders.seeded import prompt_of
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
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "htserve"], cwd=ROOT)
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
    model = models.build(path=path, **models.CASES["qwen35"])
    flags = placed(*SPLITS[split], "--speculative-algorithm", "mtp", "--max-running-requests", 2)
    with serving(path, *flags, "--hibernate-dir", folder, **first_release) as server:
        assert status(server)["boot"] == "cold"
        first_turn = [*prompt, *complete(server, prompt)["choices"][0]["token_ids"]]
        assert server.stop() == 0

    next_turn = [*first_turn, 500, 501]
    with serving(path, *flags, "--hibernate-dir", folder) as server:
        assert status(server)["boot"] == "restored", server.log
        completion = complete(server, next_turn)
    assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] == len(first_turn) - 1
    assert completion_error(model, next_turn, completion) < SERVED
