// Asks the model. A reply records:
//
//   model, content, reasoning, usage
//   startedAt, and firstMs, thoughtMs and lastMs from then: to the first token, the thought's end and the last token
//   nLeftOut   how many of the oldest messages did not fit the context
//   end        "stop", "limit" (the user's), "context" (it is full), "stopped" or "error"; null until then

import { explain, stream } from "./api.js";
import { add, branch } from "./chat.js";
import { emit } from "./events.js";
import { pickedModel, readsImages } from "./models.js";
import { requestFields, systemPrompt } from "./settings.js";
import { chats } from "./storage.js";

const running = new Map(); // a chat's id to its { reply, controller }

export const runningReply = (chat) => running.get(chat?.id)?.reply;
export const stopReply = (chat) => running.get(chat?.id)?.controller.abort();

/** Adds a question below the reply with the id `parent`, and has it answered. */
export function ask(chat, parent, content, images) {
  if (!runningReply(chat)) answer(chat, add(chat, parent, { role: "user", content, images }));
}

/** Adds a version of the reply to this question. */
export async function answer(chat, question, nLeftOut = chat.messages[question.parent]?.nLeftOut ?? 0) {
  if (runningReply(chat)) return;
  const history = branch(chat, question.id);
  const blank = { role: "assistant", content: "", reasoning: "", end: null };
  const reply = add(chat, question.id, { ...blank, model: pickedModel()?.id, nLeftOut, startedAt: Date.now() });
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
 * How many messages to leave out so that half of the earlier turns that are still read go too. Halving, and not
 * dropping a turn each time, keeps the prompt's start the same for many turns, and so in the prefix cache.
 */
export function withLessHistory(history, nLeftOut) {
  const nEarlierTurns = (history.length - 1 - nLeftOut) / 2;
  return nLeftOut + 2 * Math.ceil(nEarlierTurns / 2);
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
  const body = request(history.slice(nLeftOut));
  let finish;
  for await (const { choices, usage } of stream("v1/chat/completions", body, signal)) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    const elapsed = Date.now() - reply.startedAt;
    reply.firstMs ??= elapsed;
    if (reasoning) Object.assign(reply, { reasoning: reply.reasoning + reasoning, thoughtMs: elapsed });
    Object.assign(reply, { content: reply.content + (content ?? ""), lastMs: elapsed, usage, nLeftOut });
    finish ??= choices[0]?.finish_reason;
    emit("reply", reply);
  }
  if (!finish) throw new Error("The stream ended early.");
  const reachedLimit = reply.usage?.completion_tokens >= body.max_tokens;
  reply.end = finish !== "length" ? "stop" : reachedLimit ? "limit" : "context";
}

function request(history) {
  const model = pickedModel();
  const system = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  const said = history.filter((message) => message.role === "user" || message.content);
  const messages = [...system, ...said.map((message) => asOpenAi(message, readsImages(model)))];
  return { ...requestFields(), model: model?.id, messages, stream: true, stream_options: { include_usage: true } };
}

function asOpenAi({ role, content, reasoning, images }, withImages) {
  if (reasoning) return { role, content, reasoning_content: reasoning };
  if (!withImages || !images?.length) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

// What has come so far outlasts a reload. A phone may discard a hidden page without another word.
const saveRunning = () => running.forEach(({ reply }, chatId) => save(chatId, reply));
addEventListener("beforeunload", saveRunning);
document.addEventListener("visibilitychange", saveRunning);
