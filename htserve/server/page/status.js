// Asks the server how it is, once a second.

import { ApiError, explain, get } from "./api.js";
import { emit } from "./events.js";
import { preferences } from "./storage.js";

const POLL_MS = 1000;
const PATIENCE_MS = 4000;

export const server = {
  status: null, // what /status says, or null while there is a fault, so that nothing stale can be drawn
  models: [], // the last list from /v1/models, without those that only embed or rerank unless all do
  fault: null, // { state, message }
};

const chats = (model) => model.architecture?.output_modalities?.includes("text") ?? true;

let timer;
let isPolling = false;

/** A library answers such a route for the model that is named, and otherwise for the chat model last asked for. */
export function forPickedModel(route) {
  const model = preferences.get("model");
  const isChoice = server.models.length > 1 && server.models.some((each) => each.id === model);
  return isChoice ? `${route}?${new URLSearchParams({ model })}` : route;
}

function faultOf(error) {
  if (error.status === 401) return { state: "locked", message: error.message };
  if (error instanceof ApiError) return { state: "unreachable", message: explain(error) };
  if (error.name === "TimeoutError") return { state: "not answering", message: "The server is not answering." };
  return { state: "unreachable", message: "The server cannot be reached. It may have been stopped." };
}

export async function poll() {
  if (isPolling) return;
  isPolling = true;
  clearTimeout(timer);
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const { data } = await get("v1/models", signal);
    server.models = data.some(chats) ? data.filter(chats) : data;
    Object.assign(server, { status: await get(forPickedModel("status"), signal), fault: null });
  } catch (error) {
    Object.assign(server, { status: null, fault: faultOf(error) });
  }
  isPolling = false;
  if (server.fault?.state !== "locked") timer = setTimeout(poll, POLL_MS); // each refusal is a line in the server's log
  emit("status");
}

document.addEventListener("visibilitychange", () => document.hidden || poll());
