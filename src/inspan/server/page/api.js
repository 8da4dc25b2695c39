// Calls to the server, with the API key if there is one.

import { forTab } from "./storage.js";

const STATUS_MS = 10_000;
const SILENCE_MS = 120_000; // a stream that is waiting still gets a comment every few seconds

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let key = forTab.load("key");

export const hasKey = () => Boolean(key);

export function useKey(text) {
  key = text;
  forTab.save("key", text);
}

export async function getStatus(model) {
  const query = model ? `?${new URLSearchParams({ model })}` : "";
  const get = async (path) => (await call(path + query, { signal: AbortSignal.timeout(STATUS_MS) })).json();
  const [status, offer] = await Promise.all(["status", "page/offer"].map(get));
  return { ...status, ...offer };
}

export async function post(path, body, signal = AbortSignal.timeout(STATUS_MS)) {
  return (await call(path, { method: "POST", body: JSON.stringify(body), signal })).json();
}

/** Yields each event of a stream, and throws if the stream ends before its last. */
export async function* stream(path, body, controller) {
  const giveUp = () => controller.abort(new Error("The server has gone silent."));
  let timer = setTimeout(giveUp, SILENCE_MS);
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: controller.signal };
    const reader = (await call(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
    let unread = "";
    const read = () => reader.read().catch(() => ({ done: true }));
    for (let part = await read(); !part.done; part = await read()) {
      clearTimeout(timer);
      timer = setTimeout(giveUp, SILENCE_MS);
      const lines = (unread + part.value).split("\n");
      unread = lines.pop();
      for (const line of lines.filter((line) => line.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new Refusal(event.error.message);
        yield event;
      }
    }
    throw new Error("The connection ended in the middle of the reply.");
  } finally {
    clearTimeout(timer);
  }
}

async function call(path, options) {
  // Not Authorization, which a proxy's own login may be using.
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server could not be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}
