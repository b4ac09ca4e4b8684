"""Asking, and what becomes of a reply."""

import pytest
from playwright.sync_api import expect

from tests.page.driving import turns
from tests.server.scripted import CONTEXT, wait_until

MARKUP = '<img src="x" onerror="document.title = 1"> <b>bold</b>'
CODE = 'def greet():\n    print("<hi>")'


def text_of(front, n_tokens):
    """About so many tokens."""
    return "word " * (100 * n_tokens // len(front.tokenizer.encode("word " * 100)))


def test_enter_sends_and_the_model_reads_the_chat_so_far(tab, front):
    tab.box.fill("One")
    tab.box.press("Shift+Enter")
    tab.box.press_sequentially("two\n")
    tab.wait_for_reply()
    tab.ask("Three")
    assert turns(front) == [("user", "One\ntwo"), ("assistant", "Hello there."), ("user", "Three")]
    usage = f"{len(front.tokenizer.encode('Hello there.')) + 1} tokens"
    expect(tab.page.locator(".reply footer").last).to_contain_text(usage)
    expect(tab.box).to_be_focused()


def test_markup_stays_text(tab, front):
    front.ranks.script = f"<think>\n{MARKUP}\n</think>\n\n{MARKUP} ![a]({front.url}/a.png)"
    tab.set({"System prompt": MARKUP})
    tab.ask(MARKUP)
    expect(tab.answers.get_by_role("link")).to_have_text("a")
    for place in (".bubble", ".thought p", ".markdown", "#system-shown p", "#chat-list a"):
        expect(tab.page.locator(place)).to_contain_text(MARKUP)
    expect(tab.page.locator(":is(#log, #system-shown, #chats) :is(img, b)")).to_have_count(0)


def test_a_models_name_and_an_error_stay_text(new_tab, front, monkeypatch):
    monkeypatch.setattr(front.service, "model", MARKUP)
    tab = new_tab().open(front.url)

    def refuse(path):
        tab.page.route(f"**/{path}", lambda route: route.fulfill(status=500, json={"error": {"message": MARKUP}}))

    refuse("sleep")
    tab.button("Sleep").click()
    refuse("status")
    refuse("v1/chat/completions")
    tab.ask("Hi")
    for place in ("#model", "#models", ".reply .error", "#power-note", "#fault"):
        expect(tab.page.locator(place)).to_contain_text(MARKUP)
    expect(tab.page.locator("img[onerror]")).to_have_count(0)


@pytest.mark.parametrize("has_clipboard_api", [True, False], ids=["localhost", "plain HTTP from afar"])
def test_code_and_lists_are_formatted_and_can_be_copied(new_tab, front, has_clipboard_api):
    tab = new_tab(permissions=["clipboard-read", "clipboard-write"])
    if not has_clipboard_api:
        tab.page.add_init_script("delete Navigator.prototype.clipboard")
    front.ranks.script = f"* **one**\n* two\n\n|a|\n|-:|\n|1|\n\n```python\n{CODE}\n```"
    tab.open(front.url).ask("Code, please")
    code = tab.answers.locator("pre code")
    expect(code).to_have_text(CODE)
    expect(tab.answers.get_by_role("listitem")).to_have_text(["one", "two"])
    expect(tab.answers.get_by_role("cell")).to_have_css("text-align", "right")
    assert code.evaluate("code => getComputedStyle(code).fontFamily").endswith("monospace")
    expect(code.get_by_text("def")).not_to_have_css("color", code.evaluate("code => getComputedStyle(code).color"))
    for button, copied in (("Copy the code", CODE), ("Copy", front.ranks.script)):
        for _ in range(5):  # the clipboard is written in the background, and a late render may replace the button
            tab.button(button).click()
            tab.box.fill("")
            tab.box.press("Control+V")
            if tab.box.input_value() == copied:
                break
        expect(tab.box).to_have_value(copied)


def test_a_reply_is_plain_text_until_the_server_can_format_it(tab, front):
    tab.page.route("**/markdown", lambda route: route.abort())
    front.ranks.script = "**Bold**"
    tab.ask("Hi")
    expect(tab.answers).to_have_text("**Bold**")
    tab.page.unroute("**/markdown")
    expect(tab.answers.locator("strong")).to_have_text("Bold")


def test_a_thought_has_a_label_and_folds_when_it_is_over(tab, front):
    label, thought = tab.page.locator(".thought summary").last, tab.page.locator(".thought p").last
    front.ranks.script = "<think>\nLet me see.\n</think>\n\nYes."
    tab.ask("Well?")
    expect(label).to_contain_text("Thought for")
    expect(thought).to_be_hidden()
    label.click()
    expect(thought).to_have_text("Let me see.", use_inner_text=True)

    front.ranks.script, front.ranks.ending = "<think>\nStill at it", "hang"
    tab.send("And?")
    expect(label).to_have_text("Thinking")
    expect(thought).to_be_visible()


def test_a_question_whose_reply_was_stopped_in_its_thought_is_still_read(tab, front):
    front.ranks.script, front.ranks.ending = "<think>\nHmm", "hang"
    tab.send("First")
    expect(tab.page.locator(".thought p")).to_have_text("Hmm")
    tab.button("Stop").click()
    expect(tab.page.get_by_text("Stopped.")).to_be_visible()
    expect(tab.button("Retry")).to_be_enabled()
    wait_until(lambda: front.ranks.cancels)
    front.ranks.reset()
    tab.ask("Second")
    assert turns(front) == [("user", "First"), ("user", "Second")]


def test_a_double_click_on_send_gives_one_reply_and_does_not_stop_it(tab, front):
    front.ranks.ending = "hang"
    tab.box.fill("Hi")
    tab.button("Send").dblclick()
    expect(tab.answers).to_have_text(["Hello there."])
    expect(tab.button("Stop")).to_be_visible()
    tab.box.fill("Too soon")
    tab.box.press("Enter")
    expect(tab.box).to_have_value("Too soon")
    assert len(tab.requests) == 1 and not front.ranks.cancels


def test_the_wait_for_a_first_token_is_shown(tab, front):
    front.ranks.script, front.ranks.ending = "", "hang"
    tab.send("Hi")
    expect(tab.page.locator(".reply")).to_contain_text("Reading the prompt")


def test_an_edit_and_a_retry_keep_the_earlier_versions(tab, front):
    tab.ask("One")
    tab.ask("Two")
    front.ranks.script = "Again."
    tab.button("Retry").click()
    expect(tab.answers).to_have_text(["Hello there.", "Again."])
    assert turns(front) == [("user", "One"), ("assistant", "Hello there."), ("user", "Two")]

    tab.page.get_by_role("button", name="Edit").first.click()
    tab.page.get_by_label("Your question").fill("Uno")
    tab.button("Ask again").click()
    expect(tab.answers).to_have_text(["Again."])
    assert turns(front) == [("user", "Uno")]

    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["One", "Two"])
    expect(tab.page.get_by_role("button", name="Next version").first).to_be_focused()
    tab.button("Previous version").click()
    tab.ask("Three")
    assert [text for _, text in turns(front)] == ["One", "Hello there.", "Two", "Hello there.", "Three"]


def test_settings_reach_the_ranks_outlast_a_reload_and_can_be_reset(tab, front):
    tab.set({
        "System prompt": "Be brief.", "Temperature": "0.25", "Top-p": "0.75", "Top-k": "7", "Min-p": "0.125",
        "Repetition penalty": "1.5", "Presence penalty": "-1", "Token limit": "99", "Seed": "0",
    })  # fmt: skip
    tab.button("Think").click()
    tab.reload()
    tab.ask("Hi")
    submit = front.ranks.submits[-1]
    sampling = submit.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p) == (0.25, 0.75, 7, 0.125)
    assert (sampling.repetition_penalty, sampling.presence_penalty, sampling.seed, submit.max_tokens) == (
        1.5,
        -1,
        0,
        99,
    )
    assert turns(front)[0] == ("system", "Be brief.") and front.prompt.endswith("</think>\n\n")

    tab.button("Settings").click()
    tab.button("Reset").click()
    tab.page.get_by_label("Top-p").fill("7")
    tab.button("Done").click()
    expect(tab.page.get_by_label("Top-p")).to_be_focused()  # the browser is saying what is wrong with it
    tab.page.keyboard.press("Escape")
    tab.ask("Again")
    sampling = front.ranks.submits[-1].sampling
    assert (sampling.temperature, sampling.top_p, turns(front)[0]) == (0.5, 1, ("user", "Hi"))


@pytest.mark.parametrize(
    ("begun", "rest"), [("One, two", ", three."), ("<think>\nCount", ".\n</think>\n\nOne, two, three.")]
)
def test_a_reply_that_reaches_the_token_limit_can_be_continued(tab, front, begun, rest):
    front.ranks.script = begun
    tab.set({"Token limit": str(len(front.tokenizer.encode(begun)))})
    tab.ask("Hi")
    expect(tab.page.locator(".note")).to_contain_text("token limit")
    front.ranks.script = rest
    tab.set({"Token limit": ""})
    tab.button("Continue").click()
    expect(tab.answers).to_have_text(["One, two, three."])
    assert turns(front) == [("user", "Hi")] and front.prompt.endswith(begun)


def test_a_full_context_has_a_note_and_ways_on(tab, front):
    tab.ask(text_of(front, CONTEXT - 300))
    front.ranks.script = text_of(front, 400)
    tab.ask("Second")
    expect(tab.page.locator(".note")).to_contain_text("The context is full")
    expect(tab.page.locator("#context")).to_have_text(f"{CONTEXT:,} of {CONTEXT:,} tokens")

    front.ranks.script = " The end."
    tab.button("Make room and continue").click()
    expect(tab.answers.last).to_contain_text("word word")
    expect(tab.answers.last).to_contain_text("The end.")
    assert turns(front) == [("user", "Second")]
    expect(tab.page.locator(".note")).to_have_count(0)

    tab.button("Previous version").click()
    tab.ask("Third")  # with no room made by hand
    assert [text[:6] for _, text in turns(front)] == ["Second", "word w", "Third"]
    expect(tab.page.locator(".left-out")).to_have_count(2)
    expect(tab.page.locator(".divider + .question .bubble")).to_have_text("Second")
    tab.button("Put them back").click()
    expect(tab.page.locator(".left-out, .divider")).to_have_count(0)


def test_a_reply_continues_with_the_messages_that_were_put_back(tab, front):
    tab.ask(text_of(front, CONTEXT - 300))
    tab.set({"Token limit": "5"})
    front.ranks.script = text_of(front, 20)
    tab.ask(text_of(front, 400))
    tab.button("Put them back").click()
    expect(tab.page.locator(".divider")).to_have_count(0)
    with tab.page.expect_request("**/v1/chat/completions") as sent:
        tab.button("Continue").click()
    assert [message["role"] for message in sent.value.post_data_json["messages"]] == ["user", "assistant"] * 2


def test_enough_is_left_out_to_answer_though_the_oldest_turn_is_short(tab, front):
    tab.ask(text_of(front, 30))
    front.ranks.script = text_of(front, 2 * CONTEXT)
    tab.ask("At length")
    front.ranks.script = text_of(front, 100)
    tab.ask("Next")
    assert turns(front) == [("user", "Next")]


def test_a_question_that_cannot_fit_is_refused_and_the_chat_goes_on(tab, front):
    tab.ask("First")
    tab.ask(text_of(front, 2 * CONTEXT))
    expect(tab.page.get_by_role("alert")).to_contain_text(f"maximum context length is {CONTEXT}")
    expect(tab.page.locator(".left-out")).to_have_count(0)
    tab.ask("Shorter")
    assert turns(front) == [("user", "Shorter")]
