// Shows Markdown as the server renders it (markdown.py), or as plain text where the server cannot.

import { post } from "./api.js";
import { copyButton } from "./clipboard.js";
import { element, fill } from "./dom.js";
import { server } from "./status.js";

const [MIN_PAUSE_MS, MAX_PAUSE_MS] = [40, 1000];
const PAUSE_FACTOR = 3; // a growing reply is rendered whole each time, so this bounds its share of the server's time

/** The one place where a string becomes markup. */
function blocks(html) {
  const { content } = Object.assign(element("template"), { innerHTML: html });
  for (const code of content.querySelectorAll("pre > code")) {
    const caption = element("figcaption", element("span", code.className.replace("language-", "")));
    caption.append(copyButton(() => code.textContent.replace(/\n$/, ""), "Copy the code"));
    wrap(code.parentNode, element("figure.code", caption));
  }
  for (const table of content.querySelectorAll("table")) wrap(table, element("div.table"));
  return [...content.children];
}

function wrap(node, wrapper) {
  node.replaceWith(wrapper);
  wrapper.append(node);
}

export class MarkdownView {
  node = Object.assign(element("div.markdown"), { dir: "auto" });
  #wanted = "";
  #shown = "";
  #isRendering = false;
  #awaitsServer = false;

  show(text) {
    this.#wanted = text;
    if (this.#awaitsServer && server.status) [this.#shown, this.#awaitsServer] = ["", false];
    if (!this.#isRendering) this.#catchUp();
  }

  async #catchUp() {
    this.#isRendering = true;
    while (this.#shown !== this.#wanted) {
      const start = performance.now();
      await this.#render((this.#shown = this.#wanted));
      const pause = Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * (performance.now() - start));
      await new Promise((resolve) => setTimeout(resolve, Math.min(pause, MAX_PAUSE_MS)));
    }
    this.#isRendering = false;
  }

  async #render(text) {
    const plain = () => fill(this.node, element("p.verbatim", text));
    if (!this.node.hasChildNodes()) plain();
    try {
      fill(this.node, ...blocks((await post("markdown", { text })).html));
    } catch (error) {
      plain();
      this.#awaitsServer = error.status !== 400; // which means that the text is too long
    }
  }
}
