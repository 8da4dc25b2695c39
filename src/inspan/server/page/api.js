// Calls to the server, with the API key if there is one.

const KEY_NAME = `inspan-key ${document.baseURI}`;
const STATUS_MS = 10_000;
const SILENCE_MS = 120_000; // a stream that is waiting still gets a comment every few seconds

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let key = unlessStorageIsBlocked(() => sessionStorage.getItem(KEY_NAME));

export const hasKey = () => Boolean(key);

export function useKey(text) {
  key = text;
  unlessStorageIsBlocked(() => sessionStorage.setItem(KEY_NAME, text));
}

export async function getStatus() {
  return (await call("status", { signal: AbortSignal.timeout(STATUS_MS) })).json();
}

/** Yields each event of a stream, and throws if the stream ends before its last. */
export async function* stream(path, body, controller) {
  const giveUp = () => controller.abort(new Error("The server has gone silent."));
  let timer = setTimeout(giveUp, SILENCE_MS);
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: controller.signal };
    const reader = (await call(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
    let unread = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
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
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

function unlessStorageIsBlocked(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
