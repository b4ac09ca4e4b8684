"""Chats with images, from their files' bytes to the reply's logprobs, against transformers and its processors."""

import functools

import httpx
import pytest
import torch

from htserve.checkpoint import open_checkpoint
from htserve.layers.vision import Tower
from htserve.messages import Encode
from htserve.text.album import AlbumMaker
from htserve.text.attachments import attach
from htserve.text.chat import Chat
from htserve.text.conversation import Conversation, Message
from htserve.text.tokenizer import load_tokenizer
from tests.builders import vision
from tests.builders.pictures import encoded, picture
from tests.comparing import max_error
from tests.driving import ON_CPU, Driver, plan_for
from tests.models.logprobs import KERNELS, SERVED, TWINS, serving_split
from tests.offload.spilling import spilling
from tests.runtime.test_dp_attention import Ranks
from tests.threads import generate_together, split_drivers
from tests.tiers import slow_except

BUILDERS = {
    "smolvlm": vision.smolvlm,
    "qwen35": functools.partial(vision.qwen, kind="Qwen3_5"),
    "qwen3vl": functools.partial(vision.qwen, kind="Qwen3VL"),
    "gemma3": vision.gemma3,
    "gemma4": functools.partial(vision.gemma4, is_small=False),
    "gemma4-small": functools.partial(vision.gemma4, is_small=True),
    "gemma4-unified": vision.gemma4_unified,
}
EMULATED = ("qwen3vl", "gemma3")  # between them, M-RoPE and attention both ways in pages and in rings
WIDE, TALL = picture(150, 45), picture(37, 61, seed=1)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)))


def prompt_with(seeing, driver, first, second):
    checkpoint, (one, other) = open_checkpoint(seeing.path), (attach("image", encoded(it)) for it in (first, second))
    texts = {"system": "Look closely.", "user": f"Here: {one}", "assistant": "I see.", "tool": f"{other} and that"}
    conversation = Conversation(tuple(Message(role, text) for role, text in texts.items()))
    conversation, album = AlbumMaker(driver.plan.models.vision.framing).take(conversation, 1000)
    return Chat(checkpoint, load_tokenizer(checkpoint)).prepare(conversation, album=album)


def ask(seeing, driver, *images):
    """The reply's error, its cached tokens, and how many pieces were encoded for it."""
    prompt, launch, steps = prompt_with(seeing, driver, *images), driver.runner.launch, []
    driver.runner.launch = lambda step: (steps.append(step), launch(step))
    fields = {"images": prompt.images, "branch_points": prompt.branch_points, "logit_bias": {seeing.pad: -100}}
    reply = driver.generate(prompt.tokens, 5, top_logprobs=5, **fields)
    driver.runner.launch = launch
    rows = seeing.logprobs(prompt.tokens + reply.tokens[:-1], list(images))[-5:]
    pairs = [
        (logprob, row[token]) for row, step in zip(rows, reply.logprobs, strict=True) for token, logprob in step.top
    ]
    n_encoded = sum(isinstance(change, Encode) for step in steps for change in step.setup)
    return max_error(*zip(*pairs, strict=True)), reply.n_cached / len(prompt.tokens), n_encoded / len(prompt.images)


@pytest.mark.parametrize("name", slow_except(list(BUILDERS), "smolvlm"))
def test_two_images_across_chunks_and_then_from_the_cache(built, name):
    seeing = built(name)
    driver = Driver(seeing.path, changes={"chunk_tokens": 50}, speculative_algorithm="ngram", context_length=1024)
    error, cached, fresh = ask(seeing, driver, WIDE, TALL)
    assert error < TWINS and (cached, fresh) == (0, 1)
    if name.startswith("gemma4"):  # its images are large, and it is cached as Gemma 3 is
        return
    error, cached, fresh = ask(seeing, driver, WIDE, TALL)
    assert error < TWINS and cached > 0.8 and fresh == 0
    error, cached, fresh = ask(seeing, driver, WIDE, picture(37, 61, seed=2))
    assert error < TWINS and cached < 0.8 and fresh > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(it, marks=[] if it in EMULATED else pytest.mark.gpu) for it in BUILDERS])
def test_a_cards_kernels(built, gpu, name):
    driver = Driver(built(name).path, gpu, {"chunk_tokens": 100, "pass_chunks": 2}, context_length=1024)
    assert ask(built(name), driver, WIDE, TALL)[0] < KERNELS


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3vl", "gemma3", "gemma4-unified"])
def test_a_cpus_kernels(built, name):
    driver = Driver(built(name).path, context_length=1024, **ON_CPU)
    assert ask(built(name), driver, WIDE, TALL)[0] < KERNELS


@pytest.mark.slow
def test_a_tower_in_host_memory_changes_no_bit(built, gpu):
    seeing = built("smolvlm")
    plan = plan_for(seeing.path, gpu, {"pass_chunks": 4})
    drivers = [Driver(seeing.path, gpu, plan=each) for each in (plan, spilling(plan, 0.01))]
    prompt = prompt_with(seeing, drivers[0], WIDE, TALL)
    assert drivers[1].plan.offloads
    resident, offloaded = (it.generate(prompt.tokens, 1, top_logprobs=5, images=prompt.images) for it in drivers)
    assert resident == offloaded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("qwen3vl", {"rank_layer_ratio": (1, 1, 2)}),  # its deepstack reaches the second stage
        ("qwen3vl", {"rank_layer_ratio": (1, 3), "rank_tp_ratio": (1, 1)}),
        ("qwen35", {"rank_tp_ratio": (2, 1)}),
        ("gemma3", {"rank_tp_ratio": (1, 1), "rank_kv_ratio": (1, 2)}),
    ],
)
def test_a_split_with_a_draft_model_says_what_one_rank_says(built, name, split):
    """The drafter is the model itself, without its tower."""
    seeing = built(name)
    prompt = prompt_with(seeing, alone := Driver(seeing.path), WIDE, TALL)
    drafting = {"speculative_algorithm": "standalone", "speculative_draft_model_path": str(seeing.path)}
    drivers = split_drivers(seeing.path, changes={"chunk_tokens": 64}, **split, **drafting)
    fields = {"images": prompt.images, "top_logprobs": 0}
    expected, got = alone.generate(prompt.tokens, 12, **fields), generate_together(drivers, prompt.tokens, 12, **fields)
    assert got.tokens == expected.tokens and drivers[0].scheduler.load.drafted
    assert max_error(got.chosen, expected.chosen) < TWINS


@pytest.mark.slow
def test_under_data_parallel_attention_each_rank_encodes_its_own(tmp_path):
    seeing = vision.qwen(tmp_path, "Qwen3_5Moe")
    alone, ranks = Driver(seeing.path), Ranks(seeing.path, (1, 1))
    prompts = [prompt_with(seeing, alone, *images) for images in ((WIDE, TALL), (TALL, WIDE))]
    ids = [ranks.submit(prompt.tokens, 4, images=prompt.images) for prompt in prompts]
    assert all(not scheduler.is_idle for scheduler in ranks.scheduler.schedulers)
    replies = ranks.finish()
    assert [replies[id].tokens for id in ids] == [
        alone.generate(it.tokens, 4, images=it.images).tokens for it in prompts
    ]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3vl", "gemma4"])
def test_the_largest_image_keeps_to_the_planned_memory(built, gpu, name):
    ctx = Driver(built(name).path, gpu).ctx
    spec = ctx.plan.models.vision
    tower, side = Tower(ctx, spec), spec.framing.token_side
    pixels = torch.zeros(8 * side, spec.framing.max_tokens // 8 * side, 3, dtype=torch.uint8, device=gpu.device)
    tower(pixels)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tower(pixels)
    padding = 2  # these towers' rows are far narrower than a tile, to which a product's input is padded
    assert torch.cuda.max_memory_allocated() - before <= padding * spec.peak_bytes(ctx.target.n_embd)


@pytest.mark.slow
def test_requests_with_images_share_passes_and_resume_after_preemption(built):
    seeing = built("qwen3vl")
    alone = Driver(seeing.path)
    prompts = [prompt_with(seeing, alone, *images) for images in ((WIDE, TALL), (TALL, WIDE))]
    n_pages = sum(-(-len(prompt.tokens) // alone.plan.page_tokens) for prompt in prompts) + 1
    crowded = Driver(seeing.path, changes={"n_pages": n_pages, "chunk_tokens": 1024})
    ids = [crowded.submit(prompt.tokens, 100, images=prompt.images) for prompt in prompts]
    replies = crowded.finish()
    assert crowded.scheduler.load.preempted
    assert [replies[id].tokens for id in ids] == [
        alone.generate(it.tokens, 100, images=it.images).tokens for it in prompts
    ]


@pytest.mark.slow
def test_a_servers_snapshot_keeps_the_image(built, tmp_path):
    seeing = built("qwen35")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(WIDE)}"}}
    chat = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]}
    body = chat | {"max_tokens": 1, "logprobs": True, "top_logprobs": 5}
    for is_restored in False, True:
        with serving_split(seeing.path, "--hibernate-dir", tmp_path) as server:
            post = functools.partial(httpx.post, trust_env=False, timeout=300)
            text = post(f"{server.url}/apply-template", json=chat).json()["prompt"]
            tokens = post(f"{server.url}/tokenize", json={"prompt": text}).json()["tokens"]
            reply = post(f"{server.url}/v1/chat/completions", json=body).raise_for_status().json()
        got = [top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
        assert max_error(got, seeing.logprobs(tokens, [WIDE])[-1].topk(5).values) < SERVED
        assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 100) == is_restored
