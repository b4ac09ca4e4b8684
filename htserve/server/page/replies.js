// Asks the model. A reply records:
//
//   model, content, reasoning, usage
//   startedAt  and firstMs and lastMs, the time from then to its first token and to its last
//   thoughtMs  how long it thought
//   nLeftOut   how many of the oldest messages did not fit the context
//   end        "stop", "limit" (the user's), "context" (it is full), "stopped" or "error"; null until then

import { explain, stream } from "./api.js";
import { add, branch } from "./chat.js";
import { emit } from "./events.js";
import { pickedModel } from "./models.js";
import { request } from "./request.js";
import { chats } from "./storage.js";

const running = new Map(); // a chat's id to its { reply, controller }

export const runningReply = (chat) => running.get(chat?.id)?.reply;
export const stopReply = (chat) => running.get(chat?.id)?.controller.abort();

/** Adds a question below the reply with the id `parent`, and has it answered. */
export function ask(chat, parent, content, images) {
  if (!runningReply(chat)) answer(chat, add(chat, parent, { role: "user", content, images }));
}

/** Adds a version of the reply to this question: from its start, or on from the end of the version that is `begun`. */
export async function answer(chat, question, { begun, nLeftOut = chat.messages[question.parent]?.nLeftOut ?? 0 } = {}) {
  if (runningReply(chat)) return;
  const history = branch(chat, question.id);
  const { content = "", reasoning = "", thoughtMs = 0 } = begun ?? {};
  const start = { role: "assistant", content, reasoning, thoughtMs, end: null };
  const reply = add(chat, question.id, { ...start, model: pickedModel()?.id, nLeftOut, startedAt: Date.now() });
  const controller = new AbortController();
  running.set(chat.id, { reply, controller });
  chats.set(chat.id, chat);
  try {
    await writeWithinContext(reply, history, controller.signal);
  } catch (error) {
    Object.assign(reply, controller.signal.aborted ? { end: "stopped" } : { end: "error", error: explain(error) });
  }
  running.delete(chat.id);
  save(chat.id, reply);
}

/** Into the chat as it is now: while the reply ran, it may have been deleted, or added to in another tab. */
function save(chatId, reply) {
  const chat = chats.get(chatId);
  if (!chat) return;
  chat.messages[reply.id] = reply;
  chats.set(chatId, chat);
}

/**
 * How many messages to leave out, in whole turns, so that half of the text before the last question goes. Halving, and
 * not dropping a turn each time, leaves room to answer and keeps the prompt's start in the prefix cache for many turns.
 */
export function withLessHistory(history, nLeftOut) {
  const lengthFrom = (place) => history.slice(place, -1).reduce((sum, { content }) => sum + content.length + 1, 0);
  const half = lengthFrom(nLeftOut) / 2;
  while (lengthFrom(nLeftOut) > half) nLeftOut += 2;
  return nLeftOut;
}

async function writeWithinContext(reply, history, signal) {
  for (let nLeftOut = reply.nLeftOut; ; nLeftOut = withLessHistory(history, nLeftOut)) {
    try {
      return await write(reply, history, nLeftOut, signal);
    } catch (error) {
      if (error.code !== "context_length_exceeded" || nLeftOut === history.length - 1) throw error;
    }
  }
}

async function write(reply, history, nLeftOut, signal) {
  const body = request(history.slice(nLeftOut), reply);
  let finish;
  for await (const { choices, usage } of stream("v1/chat/completions", body, signal)) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    const elapsed = Date.now() - reply.startedAt;
    reply.firstMs ??= elapsed;
    if (reasoning) reply.thoughtMs += elapsed - (reply.lastMs ?? elapsed);
    reply.reasoning += reasoning ?? "";
    reply.content += content ?? "";
    Object.assign(reply, { lastMs: elapsed, usage, nLeftOut });
    finish ??= choices[0]?.finish_reason;
    emit("reply", reply);
  }
  if (!finish) throw new Error("The stream ended early.");
  const reachedLimit = reply.usage?.completion_tokens >= body.max_tokens;
  reply.end = finish !== "length" ? "stop" : reachedLimit ? "limit" : "context";
}

// What has come so far outlasts a reload. A phone may discard a hidden page without another word.
const saveRunning = () => running.forEach(({ reply }, chatId) => save(chatId, reply));
addEventListener("beforeunload", saveRunning);
document.addEventListener("visibilitychange", saveRunning);
