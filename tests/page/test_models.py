"""Picking a model, and images for those that read them. The usual server has one model that reads none, so the
tests answer for it where they need more."""

import base64
import shutil

import pytest
from playwright.sync_api import expect

from tests.builders import vision
from tests.page.driving import turns
from tests.server.scripted import scripted_front, scripted_library

pytestmark = pytest.mark.slow

SEEING = {"id": "seeing", "status": {"value": "unloaded"}, "architecture": {"input_modalities": ["text", "image"]}}
SEEN = 'data: {"choices": [{"delta": {"content": "A square."}, "finish_reason": "stop"}]}\n\n'
DRAW = """([width, height]) => Object.assign(document.createElement("canvas"), { width, height }).toDataURL()"""
PASTE = """async (box, [bytes, texts]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
    for (const [type, text] of Object.entries(texts)) clipboardData.setData(type, text);
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def png(tab, width, height):
    return base64.b64decode(tab.page.evaluate(DRAW, [width, height]).partition(",")[2])


def choose(tab, name, data):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach images").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def pick(tab, name):
    tab.page.locator("#model").click()
    tab.page.get_by_role("group", name="Models").get_by_role("button", name=name).click()


def with_two_models(new_tab, front):
    tab = new_tab()
    tab.offer(SEEING, *front.http.get("/v1/models").json()["data"])
    return tab.open(front.url)


def test_models_are_listed_with_their_state_and_the_picked_one_is_asked(new_tab, front):
    tab = with_two_models(new_tab, front)
    details = ["unloaded · reads images", "ready · 4,096 tokens of context · text only"]
    expect(tab.page.locator("#models small")).to_have_text(details)
    tab.ask("Hi")
    pick(tab, "seeing")
    tab.page.reload()
    expect(tab.state).to_have_text("unloaded")
    tab.ask("And you?")
    assert [request["model"] for request in tab.requests] == ["scripted", "seeing"]
    expect(tab.page.locator(".reply footer").first).to_contain_text("scripted")


def test_in_a_library_the_state_and_the_buttons_follow_the_pick(new_tab, model, tmp_path):
    for name in "alpha", "beta":
        shutil.copy(model, tmp_path / f"{name}.gguf")
    (tmp_path / "htserve.toml").write_text('models-dir = "."\nmodels-max = 1')
    with scripted_library(tmp_path / "htserve.toml") as library:
        tab = new_tab().open(library.url, "parked")
        tab.ask("Hi")
        pick(tab, "beta")
        expect(tab.state).to_have_text("parked")
        tab.ask("And you?")
        expect(tab.answers).to_have_text(["alpha", "beta"])
        pick(tab, "alpha")
        expect(tab.state).to_have_text("asleep")
        tab.button("Wake").click()
        expect(tab.state).to_have_text("ready")
        assert library.ranks["beta"].controls == ["sleep"]
        tab.page.goto("about:blank")


def test_a_model_that_reads_no_images_says_so_and_is_sent_none(tab):
    for attach in (tab.button("Attach images").click, lambda: tab.box.evaluate(PASTE, [list(png(tab, 2, 2)), {}])):
        attach()
        expect(tab.toast).to_contain_text("This model reads no images")
        tab.button("Dismiss").click()
    tab.ask("Look")
    assert tab.requests[-1]["messages"] == [{"role": "user", "content": "Look"}]


def test_images_are_pasted_chosen_kept_and_sent_to_the_model_that_reads_them(new_tab, front):
    tab = with_two_models(new_tab, front)
    pick(tab, "seeing")
    attached, small = tab.page.locator("#attached img"), png(tab, 3, 2)
    tab.box.evaluate(PASTE, [list(small), {"text/html": "<table>", "text/plain": "a spreadsheet's cells"}])
    choose(tab, "notes.png", b"no image")
    expect(tab.toast).to_contain_text("notes.png is not an image")
    choose(tab, "unwanted.png", png(tab, 1, 1))
    tab.button("Remove the image").click()
    tab.box.evaluate(PASTE, [list(small), {}])
    expect(attached).to_have_count(1)
    choose(tab, "photo.png", png(tab, 4096, 64))
    expect(attached).to_have_count(2)
    tab.page.reload()
    expect(attached.last).to_have_js_property("naturalWidth", 2048)

    tab.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=SEEN), times=1)
    expect(tab.state).to_have_text("unloaded")
    tab.ask("What are these?")
    pasted, photo, text = tab.requests[-1]["messages"][0]["content"]
    assert pasted == {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(small).decode()}"},
    }
    assert photo["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert text == {"type": "text", "text": "What are these?"}

    pick(tab, "scripted")
    expect(tab.page.locator(".question").get_by_text("reads no images")).to_be_visible()
    tab.ask("And you?")
    assert turns(front) == [("user", "What are these?"), ("assistant", "A square."), ("user", "And you?")]


def test_an_attached_image_reaches_the_ranks_of_a_model_that_reads_it(new_tab, tmp_path):
    with scripted_front(vision.smolvlm(tmp_path).path) as seeing:
        tab = new_tab().open(seeing.url)
        expect(tab.state).to_have_text("ready")
        choose(tab, "clear.png", png(tab, 90, 30))
        expect(tab.page.locator("#attached img")).to_have_count(1)
        tab.ask("What is this?")
        assert [set(image.pixels) for image in seeing.ranks.submits[-1].images] == [{255}] * 3


def test_models_that_cannot_chat_are_not_offered(new_tab, front):
    tab = new_tab()
    embedder = {"id": "embedder", "architecture": {"output_modalities": ["embeddings"]}}
    tab.offer(embedder, SEEING, *front.http.get("/v1/models").json()["data"])
    expect(tab.open(front.url).page.locator("#models b")).to_have_text(["seeing", "scripted"])
