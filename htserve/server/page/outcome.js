// The line under a reply: what it is waiting for while it runs, and afterwards why it ended and the ways on.

import { branch } from "./chat.js";
import { openNewChat } from "./current.js";
import { button, element, focusPrompt } from "./dom.js";
import { facts } from "./format.js";
import { pickedModel, stateOf } from "./models.js";
import { answer, runningReply, withLessHistory } from "./replies.js";
import { server } from "./status.js";

const TOKEN_LIMIT = "The reply reached the token limit in Settings.";
const FULL_CONTEXT = "The context is full, so the reply stops here. If you go on, the oldest messages are left out.";

function whatIsAwaited() {
  if (!server.status) return "Waiting for the server";
  const state = stateOf(pickedModel());
  const { load, max_running_requests: nAtOnce } = server.status;
  if (state === "asleep") return "Waking the model";
  if (state !== "ready") return "Waiting for the model to load";
  return load.waiting && load.running >= nAtOnce ? "Waiting for other requests" : "Reading the prompt";
}

export function progress({ startedAt, firstMs }) {
  const waited = Math.floor((Date.now() - startedAt) / 1000);
  const isWaiting = firstMs === undefined || !server.status;
  return element("p.progress", element("i.pulse"), isWaiting && facts(whatIsAwaited(), waited && `${waited} s`));
}

/** A button that adds a version of this reply, with the options of `answer`. */
export function againButton(selector, label, chat, reply, options) {
  function click() {
    answer(chat, chat.messages[reply.parent], options);
    focusPrompt();
  }
  return button(selector, label, click, { disabled: Boolean(runningReply(chat)) });
}

export function ending(chat, reply) {
  const isLast = chat.leaf === reply.id;
  const note = (text, ...waysOn) => element("div.note", element("p", text), ...(isLast ? waysOn : []));
  const goOn = (label, nLeftOut) => againButton("", label, chat, reply, { nLeftOut, begun: reply });
  switch (reply.end) {
    case "error":
      return Object.assign(element("p.note.error", reply.error), { role: "alert" });
    case "stopped":
      return element("p.progress", "Stopped.");
    case "limit":
      return note(TOKEN_LIMIT, goOn("Continue", reply.nLeftOut));
    case "context": {
      const nLeftOut = withLessHistory(branch(chat, reply.parent), reply.nLeftOut);
      const makeRoom = nLeftOut > reply.nLeftOut && goOn("Make room and continue", nLeftOut);
      return note(FULL_CONTEXT, makeRoom, button("", "Start a new chat", openNewChat));
    }
    case null:
      return element("p.progress", "This reply is unfinished.");
    default:
      return !reply.content && element("p.progress", "The model gave no answer.");
  }
}
