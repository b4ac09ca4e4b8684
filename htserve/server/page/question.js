// A user's message on screen. It is shown as it was typed.

import { copyButton } from "./clipboard.js";
import { button, element, fill, focusPrompt, submitOnEnter } from "./dom.js";
import { pickedModel, readsImages } from "./models.js";
import { ask, runningReply } from "./replies.js";
import { versionSwitch } from "./versions.js";

export const thumbnail = (src) => Object.assign(element("img"), { src, alt: "An attached image" });

export class QuestionView {
  #chat;
  #question;
  #bubble;
  #footer = element("footer");
  #unsent = element("small", "This model reads no images, so it is sent the text alone.");
  #editButton = button(".plain", "Edit", () => this.#edit());
  #copyButton = copyButton(() => this.#question.content);

  constructor(chat, question) {
    [this.#chat, this.#question] = [chat, question];
    this.#bubble = Object.assign(element("p.bubble", question.content), { dir: "auto" });
    const images = element("div.images", ...question.images.map(thumbnail));
    this.node = element("article.question", images, this.#unsent, this.#bubble, this.#footer);
  }

  draw() {
    const [chat, question] = [this.#chat, this.#question];
    this.#unsent.hidden = !question.images.length || !pickedModel() || readsImages(pickedModel());
    this.#editButton.disabled = Boolean(runningReply(chat));
    fill(this.#footer, this.#editButton, this.#copyButton, versionSwitch(chat, question));
  }

  #edit() {
    const { parent, content, images } = this.#question;
    const box = Object.assign(element("textarea"), { value: content, ariaLabel: "Your question" });
    const close = () => {
      form.replaceWith(this.#bubble, this.#footer);
      this.#editButton.focus();
    };
    const buttons = element("div.row", button("", "Cancel", close), element("button.primary", "Ask again"));
    const form = element("form.editor", box, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (runningReply(this.#chat) || !(box.value.trim() || images.length)) return;
      close();
      ask(this.#chat, parent, box.value.trimEnd(), images);
      focusPrompt();
    };
    box.addEventListener("keydown", (event) => event.key === "Escape" && close());
    submitOnEnter(box);
    this.#footer.remove();
    this.#bubble.replaceWith(form);
    box.focus();
  }
}
