"""What a user does in a tab, and sees there."""

from urllib.parse import urlsplit

from playwright.sync_api import expect

PATIENCE_MS = 30_000
PHONE = {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True}


class Tab:
    def __init__(self, page):
        self.page, self.faults, self.origins, self.requests = page, [], set(), []
        self.box = page.get_by_label("Message", exact=True)
        self.questions, self.answers = page.locator(".bubble"), page.locator(".markdown")
        self.state, self.toast = page.locator("#state"), page.locator("#toast")
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", self._note)
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and self.faults.append(message.text))

    def _note(self, request):
        url = urlsplit(request.url)
        self.origins.add((url.hostname, url.port))
        if url.path == "/v1/chat/completions":
            self.requests.append(request.post_data_json)

    def open(self, url, state="ready"):
        self.page.goto(url)
        expect(self.state).to_have_text(state)
        return self

    def reload(self):
        self.page.reload()
        expect(self.state).to_have_text("ready")

    def button(self, name):
        """The last of that name."""
        return self.page.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def ask(self, text):
        """Sends, and waits for the reply's end."""
        self.send(text)
        self.wait_for_reply()

    def wait_for_reply(self):
        expect(self.page.locator(".reply").last).to_have_attribute("aria-busy", "false")

    def set(self, settings):
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_role("dialog").get_by_label(label).fill(value)
        self.button("Done").click()

    def figure(self, label):
        return self.page.locator("#rig dl > div", has=self.page.get_by_text(label, exact=True)).locator("dd")

    def offer(self, *models):
        """Has /v1/models list these, as a server with several would."""
        self.page.route("**/v1/models", lambda route: route.fulfill(json={"object": "list", "data": list(models)}))


def turns(front):
    """The messages in the last prompt that reached the ranks, as (role, text)."""
    *closed, _ = front.prompt.split("<|im_end|>\n")
    return [tuple(turn.removeprefix("<|im_start|>").split("\n", 1)) for turn in closed]
