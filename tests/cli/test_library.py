"""A real server with two tiny models, on the CPU."""

import os
from pathlib import Path

import httpx

from tests.builders.synthetic import build_quick
from tests.serving import serving

PROMPT = list(range(300, 450))


def children(pid):
    return {int(it) for task in Path(f"/proc/{pid}/task").iterdir() for it in (task / "children").read_text().split()}


def test_two_models_take_turns_and_find_their_conversations_again(tmp_path):
    (models := tmp_path / "models").mkdir()
    for seed, name in enumerate(["first", "second"]):
        build_quick(models / f"{name}.gguf", seed=seed)
    flags = "--models-max", 1, "--device", "cpu", "--context-length", "2k", "--hibernate-dir", tmp_path / "parked"
    with serving(f"--models-dir={models}", *flags, env=os.environ | {"LLAMA_API_KEY": "old"}) as server:
        http = httpx.Client(base_url=server.url, trust_env=False, timeout=600)

        def ask(name, prompt):
            body = {"model": name, "prompt": prompt, "temperature": 0, "return_token_ids": True}
            reply = http.post("/v1/completions", json=body).raise_for_status().json()
            return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        def pid_of(name):
            return http.get(f"/status?model={name}").json()["ranks"][0]["pid"]

        def states():
            return [card["status"]["value"] for card in http.get("/v1/models").json()["data"]]

        (first, _), (second, n_cached) = ask("first", PROMPT), ask("second", PROMPT)
        assert first != second and n_cached == 0 and states() == ["asleep", "ready"]
        pid = pid_of("second")
        assert ask("first", [*PROMPT, *first, 7])[1] >= len(PROMPT)

        http.post("/hibernate?model=second").raise_for_status()
        assert states() == ["ready", "parked"] and not Path(f"/proc/{pid}").exists()
        waiting = children(server.process.pid) - {pid_of("first")}
        assert ask("second", [*PROMPT, *second, 7])[1] >= len(PROMPT) and pid_of("second") in waiting
        assert ask("second", PROMPT)[0] == second
        processes = children(server.process.pid)
        assert server.stop() == 0 and not any(Path(f"/proc/{pid}").exists() for pid in processes)
        assert "$LLAMA_API_KEY is llama-server's, and is not read: this server is open." in server.log
    assert len(list(tmp_path.glob("parked/*/*.pages"))) == 2 and not list(tmp_path.glob("parked/*/*.weights"))
