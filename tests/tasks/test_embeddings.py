"""Embeddings and reranking through the official clients, from a library of safetensors folders, with real ranks."""

import concurrent.futures
import os

import httpx
import ollama
import openai
import pytest
import torch

from htserve.checkpoint.conversion import QWEN_RERANK_PROMPT
from tests.builders import pooled
from tests.comparing import max_error
from tests.serving import placed, serving
from tests.tiers import slow_except

TEXTS = [*pooled.CORPUS, "", "dog " * 100]
LONG = "fox " * 400
CLOSE = 0.01  # a decoder's weights become Q8_0, and a CPU rounds their inputs to 8 bits too


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    builders = {"bert": pooled.bert, "cross": pooled.cross_encoder, "multilingual": pooled.xlm_roberta_reranker}
    builders |= {"Qwen3-Embedding": pooled.qwen_embedding, "Qwen3-Reranker": pooled.qwen_reranker}
    return {name: build(folder / name) for name, build in builders.items()}


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="module")
def library(saved, env):
    with serving(f"--models-dir={saved['bert'].folder.parent}", *placed(), "--api-key", "key", env=env) as server:
        yield server


@pytest.fixture(scope="module")
def http(library):
    with httpx.Client(base_url=library.url, headers={"x-api-key": "key"}, trust_env=False, timeout=300) as client:
        yield client


def embed(server, model, input, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", http_client=httpx.Client(trust_env=False))
    return [item.embedding for item in client.embeddings.create(model=model, input=input, **fields).data]


def expected(model, texts):
    return torch.stack([model.embedding(text) for text in texts])


@pytest.mark.parametrize("name", slow_except(["bert", "Qwen3-Embedding"], "bert"))
def test_texts_ids_base64_and_dimensions(library, saved, name):
    model, vectors = saved[name], expected(saved[name], TEXTS)
    assert max_error(embed(library, name, TEXTS), vectors) < CLOSE
    ids = model.tokenizer.encode(TEXTS[0]).ids
    assert max_error(embed(library, name, ids, encoding_format="float"), vectors[:1]) < CLOSE
    shortened = torch.nn.functional.normalize(vectors[:1, :16])
    assert max_error(embed(library, name, TEXTS[0], dimensions=16), shortened) < 3 * CLOSE


def test_large_batches_at_once_keep_their_order_and_are_counted(library, saved, http):
    before = http.get("/status?model=bert").json()["tokens"]["prompt"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda text: embed(library, "bert", ["no", text] * 150), TEXTS[:3]))
    for text, vectors in zip(TEXTS, replies, strict=False):
        assert max_error(vectors, expected(saved["bert"], ["no", text]).repeat(150, 1)) < CLOSE
    n_tokens = 150 * sum(len(saved["bert"].tokenizer.encode(text)) for text in [*TEXTS[:3], "no", "no", "no"])
    assert http.get("/status?model=bert").json()["tokens"]["prompt"] - before == n_tokens


def test_ollamas_client_which_truncates_unless_told_not_to(library, saved):
    client, model = ollama.Client(library.url, headers={"x-api-key": "key"}, trust_env=False), saved["bert"]
    assert max_error(client.embed("bert", TEXTS).embeddings, expected(model, TEXTS)) < CLOSE
    assert max_error(client.embeddings("bert", TEXTS[0]).embedding, model.embedding(TEXTS[0])) < CLOSE
    cut = client.embed("bert", LONG)
    assert cut.prompt_eval_count == 320 and max_error(cut.embeddings, expected(model, ["fox " * 318])) < CLOSE
    with pytest.raises(ollama.ResponseError, match="402 tokens"):
        client.embed("bert", LONG, truncate=False)
    assert client.show("bert").capabilities == ["embedding"]


def cross_encoder_score(model, query, document):
    pair = model.tokenizer.encode(query, document)
    return model.model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.type_ids])).logits[0, 0].sigmoid()


def qwen_score(model, query, document):
    ids = model.tokenizer.encode(QWEN_RERANK_PROMPT.format(query=query, document=document)).ids
    answers = [model.tokenizer.token_to_id(word) for word in ("yes", "no")]
    return model.model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[0]


SCORES = {"cross": cross_encoder_score, "multilingual": cross_encoder_score, "Qwen3-Reranker": qwen_score}


@pytest.mark.parametrize("name", slow_except(SCORES, "cross"))
def test_documents_are_ranked_by_their_probability(http, saved, name):
    documents, query, score = TEXTS[:5], "Is it a \uff46ox?", SCORES[name]
    body = {"model": name, "query": query, "documents": [{"text": documents[0]}, *documents[1:]]}
    results = http.post("/v1/rerank", json=body | {"return_documents": True}).raise_for_status().json()["results"]
    scores = [result["relevance_score"] for result in results]
    assert sorted(result["index"] for result in results) == list(range(5)) and scores == sorted(scores, reverse=True)
    assert [result["document"]["text"] for result in results] == [documents[result["index"]] for result in results]
    assert max_error(scores, [score(saved[name], query, result["document"]["text"]) for result in results]) < CLOSE
    best = http.post("/rerank", json=body | {"top_n": 2}).json()["results"]
    assert [result["index"] for result in best] == [result["index"] for result in results[:2]]
    cut = http.post("/v1/rerank", json=body | {"documents": [LONG], "truncate": True}).json()
    assert cut["usage"]["prompt_tokens"] == 320


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "Input 1 comes to 402 tokens"),
        ("/v1/embeddings", {"input": [[1], []]}, "Input 1 is empty"),
        ("/v1/embeddings", {"input": [400]}, "unknown token"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 129}, "have 128"),
        ("/v1/rerank", {"model": "cross", "query": LONG, "documents": ["a"], "truncate": True}, "comes to"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "for embedding, at /v1/embeddings"),
        ("/v1/embeddings", {"model": "cross", "input": "a"}, "for reranking, at /v1/rerank"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "not for generating text"),
        ("/v1/completions", {"model": "Qwen3-Embedding", "prompt": "Hi"}, "not for generating text"),
    ],
)
def test_refusals_name_their_cause(http, path, body, words):
    reply = http.post(path, json={"model": "bert"} | body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embeddings", "/v1/rerank", "/rerank", "/api/embed", "/infill"])
def test_the_key_and_the_origin_are_checked(http, path):
    assert http.post(path, json={}, headers={"x-api-key": "wrong"}).status_code == 401
    assert http.post(path, json={}, headers={"origin": "http://example.com"}).status_code == 403


@pytest.mark.slow
@pytest.mark.parametrize("split", ["--rank-layer-ratio", "--rank-tp-ratio"])
def test_a_split_embeds_and_comes_back_from_hibernation(saved, env, tmp_path, split):
    flags = *placed(split, "2,1"), "--hibernate-dir", tmp_path
    with serving(saved["bert"].folder, *flags, env=env) as server:
        before = embed(server, "any", TEXTS)
        httpx.post(f"{server.url}/hibernate", trust_env=False, timeout=300).raise_for_status()
        assert max_error(embed(server, "any", TEXTS), before) < 1e-3  # which of them share a pass is up to timing
    assert max_error(before, expected(saved["bert"], TEXTS)) < CLOSE
