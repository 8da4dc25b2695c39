// The chat box. The conversation lives in this tab alone.

import { stream } from "./api.js";
import { byId, count, duration, element, number, withAttributes } from "./dom.js";

const CONTINUATION_TOKENS = 256; // a model with no chat template seldom stops by itself
const FENCE = /^```.*$\n?/m;
const [message, send, transcript] = ["message", "send", "transcript"].map(byId);

let history = [];
let hasTemplate = true;
let controller = null; // of the reply that is being written

export function updateChat({ state, has_chat_template }) {
  const takesRequests = state === "ready" || state === "recovering";
  hasTemplate = has_chat_template ?? true;
  byId("no-template").hidden = hasTemplate;
  send.disabled = !takesRequests && !controller;
  for (const button of byId("suggestions").children) button.disabled = !takesRequests;
}

async function ask(text) {
  const reply = new Reply();
  showTranscript(true);
  transcript.append(withAttributes(element("p.question", text), { dir: "auto" }), reply.node);
  transcript.scrollTop = transcript.scrollHeight;
  const asked = history; // Clear replaces it, and this reply must stay out of the new one
  const question = { role: "user", content: text };
  const [path, body] = hasTemplate
    ? ["v1/chat/completions", { messages: [...asked, question] }]
    : ["v1/completions", { prompt: text, max_tokens: CONTINUATION_TOKENS }];
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  controller = new AbortController();
  send.textContent = "Stop";
  try {
    for await (const event of stream(path, streamed, controller)) reply.add(event);
    reply.end();
  } catch (error) {
    reply.end(controller.signal.reason ?? error);
  }
  if (reply.text) asked.push(question, { role: "assistant", content: reply.text });
  controller = null;
  send.textContent = "Send";
}

class Reply {
  text = "";
  #asked = performance.now();
  #began = null;
  #usage = null;
  #isCut = false;
  #frame = null;
  #thoughts = "";
  #reasoning = element("details", element("summary", "Reasoning"), element("p"));
  #answer = withAttributes(element("div.answer"), { dir: "auto" });
  #footer = element("footer");
  node = withAttributes(element("div.reply", this.#answer, this.#footer), { "aria-busy": true });

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    this.#isCut ||= choice?.finish_reason === "length";
    const [reasoning, text] = [choice?.delta?.reasoning, choice?.delta?.content ?? choice?.text];
    if (reasoning || text) this.#began ??= performance.now();
    this.#thoughts += reasoning ?? "";
    this.text += text ?? "";
    // Tokens can come far faster than a page can be laid out.
    this.#frame ??= requestAnimationFrame(() => following(() => this.#draw()));
  }

  end(error) {
    following(() => {
      this.#draw();
      this.node.setAttribute("aria-busy", false);
      if (!error) this.#footer.append(this.#figures());
      else if (error.name === "AbortError") this.#footer.append("Stopped");
      else this.#footer.append(element("p.problem", error.message));
    });
  }

  /** Prose and fenced code take turns. */
  #draw() {
    this.#frame = null;
    if (this.#thoughts && !this.#reasoning.parentNode) this.node.prepend(this.#reasoning);
    write(this.#reasoning.lastChild, this.#thoughts);
    this.text.split(FENCE).forEach((part, index) => {
      if (!this.#answer.children[index]) this.#answer.append(element(index % 2 ? "pre" : "p"));
      write(this.#answer.children[index], part);
    });
  }

  #figures() {
    const tokens = this.#usage.completion_tokens;
    const rate = (tokens - 1) / ((performance.now() - this.#began) / 1000);
    return [
      count(tokens, "token") + (this.#isCut ? ", cut at the limit" : ""),
      this.#began && tokens > 1 && `${number(rate)} tokens/s`,
      this.#began && `first in ${duration((this.#began - this.#asked) / 1000).join(" ")}`,
    ]
      .filter(Boolean)
      .join(" · ");
  }
}

/** Appends where it can, which keeps the reader's selection. */
function write(node, whole) {
  const text = whole.replace(/^\n+/, "").trimEnd();
  const old = node.firstChild;
  if (old && text.startsWith(old.data)) old.appendData(text.slice(old.length));
  else node.textContent = text;
  node.hidden = !text;
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

function showTranscript(isShown) {
  transcript.hidden = byId("clear").hidden = !isShown;
  byId("welcome").hidden = isShown;
  message.focus({ preventScroll: true });
}

byId("base-url").textContent = new URL("v1", document.baseURI);

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (controller) controller.abort();
  else if (message.value.trim()) {
    ask(message.value);
    message.value = "";
  }
});

message.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") controller?.abort();
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    if (!controller) send.click();
  }
});

byId("clear").addEventListener("click", () => {
  controller?.abort();
  history = [];
  transcript.replaceChildren();
  showTranscript(false);
});

for (const button of byId("suggestions").children) {
  button.addEventListener("click", () => controller || ask(button.textContent));
}
