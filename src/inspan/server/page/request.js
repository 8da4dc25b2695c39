// From the turns of a conversation to a request that fits the model's context.

import { post, Refusal } from "./api.js";
import { chosenFields, systemPrompt } from "./settings.js";

const CONTINUATION_TOKENS = 256; // a model with no chat template seldom stops by itself
const REPLY_SHARE = 0.25; // of the context, which is kept free up to the next figure
const REPLY_TOKENS = 4096;
const STREAMED = { stream: true, stream_options: { include_usage: true } };

export function continuation(turn) {
  const body = { prompt: turn.question, max_tokens: CONTINUATION_TOKENS, ...chosenFields(), ...STREAMED };
  return { path: "v1/completions", body, dropped: 0 };
}

/** `dropped` is how many of the oldest turns had to be left out. */
export async function chatCompletion(earlier, turn, signal) {
  const fields = chosenFields();
  const system = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  const history = earlier.filter(({ answer }) => answer);
  const without = (dropped) => [
    ...system,
    ...history.slice(dropped).flatMap((old) => [question(old), { role: "assistant", content: old.answer }]),
    question(turn),
  ];
  let [least, most] = [0, history.length];
  for (let dropped = 0; least < most; dropped = Math.floor((least + most) / 2)) {
    if (await fits(without(dropped), fields, signal)) most = dropped;
    else least = dropped + 1;
  }
  const body = { messages: without(least), ...fields, ...STREAMED };
  return { path: "v1/chat/completions", body, dropped: least };
}

function question({ question: text, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

async function fits(messages, { model, max_tokens }, signal) {
  try {
    const { count, max_model_len } = await post("tokenize", { model, messages }, signal);
    return count + Math.min(max_tokens ?? REPLY_TOKENS, max_model_len * REPLY_SHARE) <= max_model_len;
  } catch (error) {
    // Too many pictures, or far too much text, is refused without being counted.
    if (error instanceof Refusal && [400, 413].includes(error.status)) return false;
    throw error;
  }
}
