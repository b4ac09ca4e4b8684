import { byId, call, element } from "./common.js";

const log = byId("log");
let messages = [];
let running = null; // the AbortController of the reply being written

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function describe(usage, firstSeconds, allSeconds) {
  const facts = [`${usage.completion_tokens} tokens`, `first after ${firstSeconds.toFixed(2)} s`];
  if (usage.completion_tokens > 1) {
    facts.push(`${Math.round((usage.completion_tokens - 1) / (allSeconds - firstSeconds))} a second`);
  }
  facts.push(`${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
  return facts.join(" · ");
}

async function ask(content) {
  const [thought, answer, note] = ["thought", "answer", "usage"].map((name) => element("p", name));
  log.append(element("p", "user", content), element("div", "reply", thought, answer, note));
  log.scrollTop = log.scrollHeight;

  const history = messages;
  const question = { role: "user", content };
  const body = { messages: [...history, question], stream: true, stream_options: { include_usage: true } };
  if (!byId("think").checked) body.reasoning_effort = "none";
  const start = performance.now();
  let first;
  try {
    const request = { method: "POST", body: JSON.stringify(body), signal: running.signal };
    for await (const chunk of chunks(await call("v1/chat/completions", request))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const seconds = (performance.now() - start) / 1000;
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      const delta = chunk.choices[0]?.delta ?? {};
      first ??= seconds;
      if (delta.reasoning_content) thought.append(delta.reasoning_content);
      if (delta.content) answer.append(delta.content);
      if (chunk.usage) note.append(describe(chunk.usage, first, seconds));
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") note.replaceWith(element("p", "error", error.message));
  }
  if (answer.textContent) history.push(question, { role: "assistant", content: answer.textContent });
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = byId("prompt").value.trim();
  if (!content) return;
  byId("prompt").value = "";
  byId("send").textContent = "Stop";
  running = new AbortController();
  await ask(content);
  running = null;
  byId("send").textContent = "Send";
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
});
