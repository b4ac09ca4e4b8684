"""A library's front, from its config file on, over scripted ranks that say their model's name."""

import shutil
from itertools import chain

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from htserve.cli import main
from htserve.server import wire
from tests.builders import drafters, pooled, vision
from tests.builders.synthetic import build_quick
from tests.server.scripted import scripted_library, wait_until, write_model

CONFIG = """
models-dir = "models"
models-max = 1
default-model = "main"
device = "cpu"
top-k = 7

[models.alpha]
aliases = ["main"]
temperature = 0.25
reasoning-effort = "low"
context-length = "2k"

[models.alpha.presets]
quick = { thinking = false, presence-penalty = 1.5 }
deep = { thinking = true }
"""
HI = [{"role": "user", "content": "Hi"}]
NO_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.fixture
def library(model, tmp_path):
    (tmp_path / "models/maker").mkdir(parents=True)
    for name in "alpha", "maker/beta":
        shutil.copy(model, tmp_path / f"models/{name}.gguf")
    (tmp_path / "models/cut.gguf").write_bytes(model.read_bytes()[:1000])
    (tmp_path / "htserve.toml").write_text(CONFIG)
    with scripted_library(tmp_path / "htserve.toml") as library:
        yield library


def ask(library, model, **fields):
    reply = library.openai.chat.completions.create(model=model, messages=HI, **fields)
    return reply.model, reply.choices[0].message.content


def states(library):
    return {card.id: card.status["value"] for card in library.openai.models.list()}


def test_the_name_picks_the_model_in_every_protocol(library):
    assert states(library) == dict.fromkeys(["alpha", "quick", "deep", "beta", "cut"], "parked")
    assert ask(library, "beta") == ("beta", "beta")
    assert library.openai.completions.create(model="alpha", prompt="Hi").choices[0].text == "alpha"
    assert library.openai.responses.create(model="beta", input="Hi").output_text == "beta"
    assert library.anthropic.messages.create(model="alpha", messages=HI, max_tokens=9).content[0].text == "alpha"
    assert {ask(library, name) for name in ("main", "ALPHA:latest", None)} == {("alpha", "alpha")}
    assert states(library) == dict.fromkeys(["alpha", "quick", "deep"], "ready") | {"beta": "asleep", "cut": "parked"}


def test_an_unknown_name_gets_the_list_and_is_never_a_path(library, model):
    for name in "gamma", str(model), "maker/beta.gguf", "../models/alpha.gguf", 7, ["alpha"]:
        with pytest.raises(openai.NotFoundError, match="The models are: alpha, quick, deep, beta, cut") as refusal:
            ask(library, name)
        assert refusal.value.code == "model_not_found"


def test_files_come_break_mend_and_go_without_a_restart(library, model, tmp_path):
    with pytest.raises(openai.InternalServerError, match="cut cannot be served"):
        ask(library, "cut")
    assert states(library)["cut"] == "broken" and library.http.get("/health").status_code == 200
    for name in "cut", "new":
        shutil.copy(model, tmp_path / f"models/{name}.gguf")
        assert ask(library, name) == (name, name)
    write_model(tmp_path / "next.gguf", **{"general.sampling.temp": 0.75}).replace(tmp_path / "models/new.gguf")
    ask(library, "new")
    assert library.ranks["new"].submits[-1].sampling.temperature == 0.75
    (tmp_path / "models/new.gguf").unlink()
    with pytest.raises(openai.NotFoundError):
        ask(library, "new")


def test_presets_share_one_model_and_a_request_overrides_them(library):
    def sent(name, **fields):
        assert ask(library, name, **fields) == (name, "alpha")
        ranks = library.ranks["alpha"]
        sampling = ranks.submits[-1].sampling
        return sampling.temperature, sampling.top_k, sampling.presence_penalty, ranks.prompt.endswith(NO_THOUGHT)

    assert sent("alpha") == (0.25, 7, 0, False)
    ranks = library.ranks["alpha"]
    assert ranks.prompt.startswith("Effort: low")
    assert sent("quick") == (0.25, 7, 1.5, True)
    assert sent("quick", temperature=1, presence_penalty=0, reasoning_effort="high") == (1, 7, 0, False)
    assert not sent("quick", extra_body={"chat_template_kwargs": {"thinking": True}})[-1]
    for name, is_off in ("alpha", False), ("quick", True), ("beta", True):  # Anthropic's own default is off
        library.anthropic.messages.create(model=name, messages=HI, max_tokens=9)
        assert library.ranks["beta" if name == "beta" else "alpha"].prompt.endswith(NO_THOUGHT) == is_off
    assert library.ranks["alpha"] is ranks
    shown = (library.http.post("/api/show", json={"model": name}).json() for name in ("deep", "quick"))
    assert ["thinking" in about["capabilities"] for about in shown] == [True, False]


def test_a_stream_is_kept_alive_while_another_model_finishes(library, monkeypatch):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    ask(library, "alpha")
    library.ranks["alpha"].ending = "hang"
    first = library.openai.chat.completions.create(model="alpha", messages=HI, stream=True)
    body = {"model": "beta", "messages": HI, "stream": True}
    with library.http.stream("POST", "/v1/chat/completions", json=body) as second:
        lines = second.iter_lines()
        assert next(lines) == ": keep-alive"
        status = library.http.get("/status?model=beta").json()
        assert (status["state"], status["load"]["waiting"]) == ("parked", 1)
        first.close()
        assert "data: [DONE]" in list(lines)


def test_a_client_that_leaves_the_queue_causes_no_swap(library):
    ask(library, "alpha")
    library.ranks["alpha"].ending = "hang"
    with library.openai.chat.completions.create(model="alpha", messages=HI, stream=True):
        library.openai.chat.completions.create(model="beta", messages=HI, stream=True).close()
        wait_until(lambda: library.http.get("/status?model=beta").json()["load"]["waiting"] == 0)
    library.ranks["alpha"].ending = "stop"
    ask(library, "alpha")
    assert library.ranks.keys() == {"alpha"} and not library.ranks["alpha"].controls


def test_logs_metrics_and_commands_name_the_model(library, caplog, capsys):
    def run(*arguments):
        assert main([*arguments, "--url", library.url]) == 0
        return capsys.readouterr().out

    caplog.set_level("INFO", "htserve")
    unstarted = dict(line.split(maxsplit=1) for line in run("status").splitlines())
    assert unstarted["State"] == "parked" and unstarted["Rank"].endswith(" planned")
    assert [run("chat", "Hi", *flags) for flags in ([], ["--model", "beta"], ["--model", "quick"])] == [
        "alpha\n",
        "beta\n",
        "alpha\n",
    ]
    assert "[beta] chat stop: " in caplog.text and "[alpha] Went to sleep" in caplog.text
    families = list(text_string_to_metric_families(library.http.get("/metrics").text))
    (requests,) = (family for family in families if family.name == "htserve_requests")
    assert {sample.labels["model"]: sample.value for sample in requests.samples} == {"alpha": 2, "beta": 1}

    run("wake", "--model", "beta")
    assert "beta, 4,096 tokens" in run("status") and "asleep" in run("status", "--model", "alpha")
    run("sleep")
    alpha, _, _, beta, cut = (" ".join(line.split()) for line in run("models").splitlines())
    assert alpha.startswith("alpha, main asleep 2,048 tokens of context, ") and beta.startswith("beta asleep 4,096")
    assert cut.startswith("cut broken ") and "cut.gguf" in cut


@pytest.fixture
def mixed(model, tmp_path, monkeypatch):
    """One flat folder, where the names of an embedder and a reranker come first."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "models").mkdir()
    seeing = vision.smolvlm(tmp_path).path
    shutil.copy(seeing, folder / "seeing.gguf")
    shutil.copy(next(seeing.parent.glob("mmproj*")), folder / "mmproj-seeing.gguf")
    shutil.copy(model, folder / "plain.gguf")
    pooled.nomic(folder / "embedder.gguf")
    pooled.cross_encoder(folder / "cross")
    build_quick(folder / "drafted.gguf", mtp=False, n_vocab=drafters.N_VOCAB)
    drafters.build_drafter(folder / "dflash-drafted.gguf", "dflash")
    (tmp_path / "htserve.toml").write_text('models-dir = "models"\ndevice = "cpu"\ncontext-length = "6k"')
    with scripted_library(tmp_path / "htserve.toml") as library:
        yield library


def modalities(library):
    return {card.id: " ".join(chain(*card.architecture.values())) for card in library.openai.models.list()}


def test_each_kind_of_model_is_listed_as_what_it_is_and_those_that_chat_come_first(mixed, capsys):
    chatting = [("drafted", "text text"), ("plain", "text text"), ("seeing", "text image text")]
    kinds = [*chatting, ("cross", "text rerank"), ("embedder", "text embeddings")]
    assert list(modalities(mixed).items()) == kinds
    assert mixed.http.get("/api/tags").json()["models"][-1]["details"]["family"] == "nomic-bert"
    assert mixed.http.get("/props").json()["model_alias"] == "drafted"
    for name in "plain", "embedder":
        mixed.http.post("/tokenize", json={"model": name, "prompt": "Hi"}).raise_for_status()
    assert mixed.http.get("/status").json()["model"] == "plain"

    assert main(["models", "--url", mixed.url]) == 0
    drafted, plain, *others = capsys.readouterr().out.splitlines()
    assert "6,144 tokens" in drafted and drafted.endswith("drafts with dflash") and "4,096 tokens" in plain
    assert [line.rpartition(", ")[2] for line in others] == ["reads images", "reranks", "embeds"]
    assert list(modalities(mixed).items()) == kinds


def test_a_drafter_and_an_mmproj_file_go_and_come_without_a_restart(mixed, tmp_path):
    def companions():
        listed = "image" in modalities(mixed)["seeing"]
        assert [ask(mixed, name)[1] for name in ("seeing", "drafted")] == ["seeing", "drafted"]
        assert mixed.http.get("/props?model=seeing").json()["modalities"]["vision"] == listed
        return listed, mixed.http.get("/status?model=drafted").json()["speculation"]["algorithm"]

    ask(mixed, "plain")
    bystander, names = mixed.ranks["plain"], ["mmproj-seeing.gguf", "dflash-drafted.gguf"]
    assert companions() == (True, "dflash")
    for name in names:
        (tmp_path / "models" / name).rename(tmp_path / name)
    assert companions() == (False, "none")
    for name in names:
        (tmp_path / name).rename(tmp_path / "models" / name)
    assert companions() == (True, "dflash")
    ask(mixed, "plain")
    assert mixed.ranks["plain"] is bystander


def test_a_context_in_a_models_own_table_is_not_cut_to_fit(model, tmp_path):
    (tmp_path / "htserve.toml").write_text(f'device = "cpu"\n[models.long]\nmodel = "{model}"\ncontext-length = "6k"')
    with scripted_library(tmp_path / "htserve.toml") as library, pytest.raises(openai.APIError, match="at most 4,096"):
        ask(library, "long")
