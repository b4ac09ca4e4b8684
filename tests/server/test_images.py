"""Images in every chat protocol, through the official clients, over scripted ranks."""

import ollama
import openai
import pytest
from PIL import Image

from htserve.server.intake import MAX_BODY_BYTES
from htserve.text.album import MAX_IMAGES
from tests.builders import vision
from tests.builders.pictures import encoded, picture
from tests.server.scripted import scripted_front

WIDE, TALL = encoded(picture(90, 30)), encoded(picture(30, 90))
FENCE = "<fake_token_around_image>"
PADS = "<image>" * 9
MARKUPS = {
    WIDE: f"{FENCE}<row_1_col_1>{PADS}{FENCE}<row_1_col_2>{PADS}\n\n{FENCE}<global-img>{PADS}{FENCE}",
    TALL: f"{FENCE}<row_1_col_1>{PADS}\n{FENCE}<row_2_col_1>{PADS}\n\n{FENCE}<global-img>{PADS}{FENCE}",
}


@pytest.fixture(scope="module")
def seeing_front(tmp_path_factory):
    with scripted_front(vision.smolvlm(tmp_path_factory.mktemp("seeing")).path) as front:
        yield front


@pytest.fixture
def seeing(seeing_front):
    seeing_front.ranks.reset()
    return seeing_front


def url(data):
    return f"data:image/png;base64,{data}"


def part(source):
    return {"type": "image_url", "image_url": {"url": source}}


def chat(front, *turns):
    messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return front.openai.chat.completions.create(model="any", messages=messages)


def by_chat(front):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [part(url(WIDE)), {"type": "text", "text": "Same?"}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [part(url(TALL))]},
    ]
    front.openai.chat.completions.create(model="any", messages=messages)


def by_responses(front):
    wide, tall = ({"type": "input_image", "image_url": url(data)} for data in (WIDE, TALL))
    question = {"role": "user", "content": [wide, {"type": "input_text", "text": "Same?"}]}
    earlier = front.openai.responses.create(model="any", input=[question])
    result = {"type": "function_call_output", "call_id": "1", "output": [tall]}
    front.openai.responses.create(model="any", input=[result], previous_response_id=earlier.id)


def by_messages(front):
    sources = ({"type": "base64", "media_type": "image/png", "data": data} for data in (WIDE, TALL))
    wide, tall = ({"type": "image", "source": source} for source in sources)
    messages = [
        {"role": "user", "content": [wide, {"type": "text", "text": "Same?"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [tall]}]},
    ]
    usage = front.anthropic.messages.create(model="any", messages=messages, max_tokens=9).usage
    n_counted = front.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens
    assert n_counted == usage.input_tokens + usage.cache_read_input_tokens


def by_ollama(front):
    client = ollama.Client(front.url, trust_env=False)
    client.generate("any", "Same?", images=[TALL])
    assert f"{MARKUPS[TALL]}Same?" in front.prompt and "vision" in client.show("any").capabilities
    client.chat("any", [{"role": "user", "content": "Same?", "images": [WIDE]}, {"role": "tool", "images": [TALL]}])


@pytest.mark.parametrize("send", [by_chat, by_responses, by_messages, by_ollama])
def test_a_users_image_and_a_tools_keep_their_places(seeing, send):
    send(seeing)
    submit, pad = seeing.ranks.submits[-1], seeing.tokenizer.encode("<image>")[0]
    assert f"user\n{MARKUPS[WIDE]}Same?<|im_end|>" in seeing.prompt and f"{MARKUPS[TALL]}<|im_end|>" in seeing.prompt
    spanned = [index for image in submit.images for index in range(image.span.start, image.span.stop)]
    assert spanned == [index for index, token in enumerate(submit.prompt) if token == pad]
    assert len({image.key for image in submit.images}) == 6


def test_a_typed_pad_is_text_and_the_routes_say_that_it_sees(seeing):
    chat(seeing, [{"type": "text", "text": "<image>"}, part(url(WIDE))])
    submit = seeing.ranks.submits[-1]
    assert submit.prompt.count(submit.prompt[submit.images[0].span.start]) == 27
    assert seeing.http.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"] == ["text", "image"]
    assert seeing.http.get("/props").json()["modalities"]["vision"]


@pytest.mark.parametrize(("source", "words"), [("https://example.com/a.png", "never fetches"), (url("AAAA"), "whole")])
def test_an_unreadable_image_is_refused_when_new_and_a_note_ever_after(seeing, source, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(seeing, [part(source)])
    chat(seeing, [part(source)], "Pardon?", "Never mind.")
    assert "[image_url left out" in seeing.prompt and words in seeing.prompt and not seeing.ranks.submits[-1].images


@pytest.mark.parametrize(("n_images", "words"), [(40, "maximum context length"), (MAX_IMAGES + 1, "limit is 256")])
def test_too_many_are_refused(seeing, n_images, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(seeing, [part(url(WIDE))] * n_images)


def test_images_may_make_a_request_larger_than_text_may(seeing):
    large = encoded(Image.new("RGB", (2200, 2000)), compress_level=0)
    assert len(large) > MAX_BODY_BYTES
    chat(seeing, [part(url(large))])
    assert seeing.ranks.submits[-1].images


def test_an_image_outside_a_messages_content_is_only_a_note(seeing):
    thought = {"role": "assistant", "content": "Hm.", "reasoning_content": [part(url(WIDE))]}
    messages = [{"role": "user", "content": "Hi"}, thought]
    assert WIDE not in seeing.http.post("/apply-template", json={"messages": messages}).json()["prompt"]
