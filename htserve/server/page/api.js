import { preferences } from "./storage.js";

/** The server's refusal, in its own words. */
export class ApiError extends Error {
  constructor({ message, code }, status) {
    super(message);
    Object.assign(this, { code, status });
  }
}

const passwordInAddress = () => decodeURIComponent(new URL(document.URL).password); // as in http://me:KEY@rig:8000

export const apiKey = () => preferences.get("key") ?? passwordInAddress();

/** The key goes in `x-api-key`, which leaves `Authorization` to the browser's and a proxy's Basic authentication. */
function keyHeader() {
  const utf8 = String.fromCharCode(...new TextEncoder().encode(apiKey())); // a header holds bytes
  return utf8 ? { "x-api-key": utf8 } : {};
}

async function call(route, options) {
  const url = new URL(route, location.origin + location.pathname); // fetch refuses a base that holds a password
  const response = await fetch(url, { ...options, headers: keyHeader() });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's refusal is no JSON
  const refusal = body?.error ?? { message: `The server answered with status ${response.status}.` };
  throw new ApiError(refusal, response.status);
}

const send = (route, body, signal) => call(route, { method: "POST", body: JSON.stringify(body), signal });

export const get = async (route, signal) => (await call(route, { signal })).json();
export const post = async (route, body) => (await send(route, body)).json();

/** Yields the JSON of each server-sent event. */
export async function* stream(route, body, signal) {
  const reader = (await send(route, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error);
      yield event;
    }
  }
}

/** A failed call as a sentence. What fetch itself says, such as "Load failed", helps nobody. */
export function explain(error) {
  if (error.status === 401) return "The API key is missing or wrong. Enter it at the top of the page, and try again.";
  return error instanceof ApiError ? error.message : "The connection to the server failed.";
}
