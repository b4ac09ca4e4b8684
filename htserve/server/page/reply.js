// A model's message on screen: its thought, its answer, and its figures.

import { copyButton } from "./clipboard.js";
import { element, fill } from "./dom.js";
import { count, facts, plural } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { pickedModel } from "./models.js";
import { againButton, ending, progress } from "./outcome.js";
import { runningReply } from "./replies.js";
import { versionSwitch } from "./versions.js";

const seconds = (ms) => `${(ms / 1000).toFixed(ms < 1000 ? 2 : 1)} s`;

function figures({ model, usage, firstMs, lastMs }) {
  if (!usage) return "";
  const { completion_tokens: nWritten, prompt_tokens: nRead, prompt_tokens_details: details } = usage;
  return facts(
    model !== pickedModel()?.id && model,
    plural(nWritten, "token"),
    lastMs > firstMs && `${count((1000 * (nWritten - 1)) / (lastMs - firstMs))} a second`,
    `first after ${seconds(firstMs)}`,
    details && `${count(details.cached_tokens)} of ${count(nRead)} cached`,
  );
}

export class ReplyView {
  #chat;
  #reply;
  #thoughtLabel = element("summary");
  #thoughtText = new Text();
  #thought = element("details.fold.thought", this.#thoughtLabel, element("p", this.#thoughtText));
  #wasThinking = false;
  #answer = new MarkdownView();
  #outcome = element("div");
  #footer = element("footer");
  #copyButton = copyButton(() => this.#reply.content);

  constructor(chat, reply) {
    [this.#chat, this.#reply] = [chat, reply];
    this.node = element("article.reply", this.#thought, this.#answer.node, this.#outcome, this.#footer);
  }

  draw() {
    const [chat, reply] = [this.#chat, this.#reply];
    const isRunning = runningReply(chat) === reply;
    this.node.ariaBusy = isRunning;
    this.#drawThought(isRunning && !reply.content);
    this.#answer.show(reply.content);
    fill(this.#outcome, isRunning ? progress(reply) : ending(chat, reply));
    if (isRunning) return fill(this.#footer);
    const copy = reply.content && this.#copyButton;
    const retry = againButton(".plain", "Retry", chat, reply);
    fill(this.#footer, retry, copy, versionSwitch(chat, reply), element("small", figures(reply)));
  }

  /** The fold opens with the thought and closes after it. Between those moments it is the user's. */
  #drawThought(isThinking) {
    const { reasoning, thoughtMs } = this.#reply;
    this.#thought.hidden = !reasoning;
    if (!reasoning) return;
    if (isThinking !== this.#wasThinking) this.#thought.open = this.#wasThinking = isThinking;
    fill(this.#thoughtLabel, isThinking ? "Thinking" : `Thought for ${seconds(thoughtMs)}`);
    this.#thoughtText.appendData(reasoning.slice(this.#thoughtText.length));
  }
}
