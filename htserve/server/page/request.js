// From the messages on screen to a request for a streamed chat completion.

import { pickedModel, readsImages } from "./models.js";
import { requestFields, systemPrompt } from "./settings.js";

/** The model goes on from whatever `reply` holds already. */
export function request(history, reply) {
  const model = pickedModel();
  const system = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  const said = history.filter((message) => message.role === "user" || message.content);
  const isBegun = Boolean(reply.content || reply.reasoning);
  if (isBegun) said.push(reply);
  return {
    ...requestFields(),
    model: model?.id,
    messages: [...system, ...said.map((message) => asOpenAi(message, readsImages(model)))],
    continue_final_message: isBegun,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function asOpenAi({ role, content, reasoning, images }, withImages) {
  if (reasoning) return { role, content, reasoning_content: reasoning };
  if (!withImages || !images?.length) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}
