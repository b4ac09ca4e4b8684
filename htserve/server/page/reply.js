// A model's message on screen: its thought, its answer, and how it ended.

import { branch } from "./chat.js";
import { copyButton } from "./clipboard.js";
import { openNewChat } from "./current.js";
import { button, element, fill, focusPrompt } from "./dom.js";
import { count, facts, plural } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { pickedModel, stateOf } from "./models.js";
import { answer, ask, runningReply, withLessHistory } from "./replies.js";
import { server } from "./status.js";
import { versionSwitch } from "./versions.js";

const seconds = (ms) => `${(ms / 1000).toFixed(ms < 1000 ? 2 : 1)} s`;

function whatIsAwaited() {
  if (!server.status) return "Waiting for the server";
  const state = stateOf(pickedModel());
  const { load, max_running_requests: nAtOnce } = server.status;
  if (state === "asleep") return "Waking the model";
  if (state !== "ready") return "Waiting for the model to load";
  return load.waiting && load.running >= nAtOnce ? "Waiting for other requests" : "Reading the prompt";
}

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
  #ending = element("div");
  #footer = element("footer");
  #copyButton = copyButton(() => this.#reply.content);

  constructor(chat, reply) {
    [this.#chat, this.#reply] = [chat, reply];
    this.node = element("article.reply", this.#thought, this.#answer.node, this.#ending, this.#footer);
  }

  draw() {
    const [chat, reply] = [this.#chat, this.#reply];
    const isRunning = runningReply(chat) === reply;
    this.node.ariaBusy = isRunning;
    this.#drawThought(isRunning && !reply.content);
    this.#answer.show(reply.content);
    fill(this.#ending, isRunning ? this.#progress() : this.#note());
    if (isRunning) return fill(this.#footer);
    const copy = reply.content && this.#copyButton;
    const retry = this.#action(".plain", "Retry", () => answer(chat, chat.messages[reply.parent]));
    fill(this.#footer, retry, copy, versionSwitch(chat, reply), element("small", figures(reply)));
  }

  /** The fold opens with the thought and closes after it. Between those moments it is the user's. */
  #drawThought(isThinking) {
    const { reasoning, firstMs, thoughtMs } = this.#reply;
    this.#thought.hidden = !reasoning;
    if (!reasoning) return;
    if (isThinking !== this.#wasThinking) this.#thought.open = this.#wasThinking = isThinking;
    fill(this.#thoughtLabel, isThinking ? "Thinking" : `Thought for ${seconds(thoughtMs - firstMs)}`);
    this.#thoughtText.appendData(reasoning.slice(this.#thoughtText.length));
  }

  #progress() {
    const { content, reasoning, startedAt } = this.#reply;
    const waited = Math.floor((Date.now() - startedAt) / 1000);
    const isWaiting = !(content || reasoning) || !server.status;
    return element("p.progress", element("i.pulse"), isWaiting && facts(whatIsAwaited(), waited && `${waited} s`));
  }

  #note() {
    const [chat, reply] = [this.#chat, this.#reply];
    const isLast = chat.leaf === reply.id;
    const note = (text, ...waysOn) => element("div.note", element("p", text), ...(isLast ? waysOn : []));
    switch (reply.end) {
      case "error":
        return Object.assign(element("p.note.error", reply.error), { role: "alert" });
      case "stopped":
        return element("p.progress", "Stopped.");
      case "limit": {
        const goOn = this.#action("", "Continue", () => ask(chat, reply.id, "Continue.", []));
        return note("The reply reached the token limit in Settings.", reply.content && goOn);
      }
      case "context": {
        const text = "The context is full, so the reply stops here. If you go on, the oldest messages are left out.";
        return note(text, this.#makeRoom(), button("", "Start a new chat", openNewChat));
      }
      case null:
        return element("p.progress", "This reply is unfinished.");
      default:
        return !reply.content && element("p.progress", "The model gave no answer.");
    }
  }

  #makeRoom() {
    const [chat, reply] = [this.#chat, this.#reply];
    const history = branch(chat, reply.parent);
    const nLeftOut = withLessHistory(history, reply.nLeftOut);
    const retry = () => answer(chat, history.at(-1), nLeftOut);
    return nLeftOut > reply.nLeftOut && this.#action("", "Make room and retry", retry);
  }

  /** A button that starts a reply, which it cannot while another runs in this chat. */
  #action(selector, label, start) {
    const click = () => {
      start();
      focusPrompt();
    };
    return button(selector, label, click, { disabled: Boolean(runningReply(this.#chat)) });
  }
}
