// The open chat's messages.

import { branch } from "./chat.js";
import { currentChat } from "./current.js";
import { button, byId, element } from "./dom.js";
import { on } from "./events.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";
import { chats } from "./storage.js";

const log = byId("log");
const views = new WeakMap(); // a message to its { chat, view }

const divider = element(
  "div.divider",
  element("p", "The model no longer reads the messages above, which did not fit its context."),
  button(".plain", "Put them back", putBack),
);

function putBack() {
  const chat = currentChat();
  chat.messages[chat.leaf].nLeftOut = 0; // the next reply starts from this
  chats.set(chat.id, chat);
}

/** Another tab's change replaces the chat. A view that still held the old one would save it over the new. */
function viewOf(chat, message) {
  if (views.get(message)?.chat !== chat) {
    const view = new (message.role === "user" ? QuestionView : ReplyView)(chat, message);
    view.node.id = `message-${message.id}`;
    views.set(message, { chat, view });
  }
  return views.get(message).view;
}

function draw() {
  const chat = currentChat();
  const messages = chat ? branch(chat) : [];
  const nLeftOut = messages.at(-1)?.nLeftOut;
  const nodes = messages.map((message, place) => {
    const view = viewOf(chat, message);
    view.draw();
    view.node.classList.toggle("left-out", place < nLeftOut);
    return view.node;
  });
  if (nLeftOut) nodes.splice(nLeftOut, 0, divider);
  // Nodes that are in place are not touched, so that a question being edited keeps the focus.
  for (const node of [...log.children]) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, place) => {
    if (log.children[place] !== node) log.insertBefore(node, log.children[place] ?? null);
  });
  byId("welcome").hidden = Boolean(chat);
}

on(["open", "chats", "status", "preferences"], draw);
on(["reply"], (reply) => views.get(reply)?.view.draw());
