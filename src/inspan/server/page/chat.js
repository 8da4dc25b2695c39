// The chat box. The conversation is kept by this tab alone.

import { stream } from "./api.js";
import { byId } from "./dom.js";
import { follow, toEnd } from "./following.js";
import { setPictures, waitingPictures } from "./pictures.js";
import { chatCompletion, continuation } from "./request.js";
import { areValid, offerModels } from "./settings.js";
import { forGood, forTab } from "./storage.js";
import { Turn } from "./turn.js";

const FORMAT = 1; // of what is kept
const [message, transcript, notice] = ["message", "transcript", "notice"].map(byId);

let turns = null; // until the server has let us in, as it draws their Markdown
let hasTemplate = true;
let takesRequests = false;
let controller = null; // of the reply that is being written

export function updateChat({ state, has_chat_template, names, takes_images }) {
  takesRequests = Boolean(names); // which the server offers only then
  hasTemplate = has_chat_template ?? hasTemplate;
  byId("no-template").hidden = hasTemplate;
  byId("system").hidden = !hasTemplate;
  if (names) {
    offerModels(names);
    byId("attach").hidden = !(takes_images && hasTemplate);
  }
  if (!turns && state !== "unreachable") restore();
  updateControls();
}

const canAsk = () => takesRequests && !controller;

function updateControls() {
  const askers = document.querySelectorAll("#send, #suggestions button, .redo :first-child");
  for (const button of askers) button.disabled = !canAsk();
  byId("stop").hidden = !controller;
  transcript.hidden = byId("clear").hidden = !turns?.length;
  byId("welcome").hidden = !transcript.hidden;
}

async function ask(question, pictures) {
  const earlier = turns.map((turn) => turn.facts);
  const turn = addTurn({ question, pictures });
  const { signal } = (controller = new AbortController());
  notice.textContent = "";
  updateControls();
  toEnd();
  message.focus({ preventScroll: true });
  try {
    const request = hasTemplate ? await chatCompletion(earlier, turn.facts, signal) : continuation(turn.facts);
    turn.facts.dropped = request.dropped;
    await turn.receive(stream(request.path, request.body, controller));
  } catch (error) {
    turn.fail(signal.reason ?? error);
  }
  save();
  await turn.end();
  controller = null;
  updateControls();
}

function addTurn(facts) {
  const turn = new Turn(facts, { retry, edit });
  turns.push(turn);
  transcript.append(turn.node);
  follow(turn.node);
  return turn;
}

function takeLastTurn() {
  const { node, facts } = turns.pop();
  node.remove();
  return facts;
}

/** The second click of a double one would fall on the turn that has just moved up. */
function retry(click) {
  if (click.detail > 1 || !canAsk() || !areValid()) return;
  const { question, pictures } = takeLastTurn();
  ask(question, pictures);
}

function edit(click) {
  if (click.detail > 1) return;
  const { question, pictures } = takeLastTurn();
  message.value = [question, message.value].filter(Boolean).join("\n\n");
  setPictures([...pictures, ...waitingPictures()]);
  message.focus();
  updateControls();
}

function save() {
  if (!turns) return;
  const facts = turns.map((turn) => turn.facts);
  const chat = { format: FORMAT, turns: facts, draft: message.value, pictures: waitingPictures() };
  if (forTab.save("chat", chat)) return;
  const words = { ...chat, turns: facts.map((turn) => ({ ...turn, pictures: [] })), pictures: [] };
  const lost = forTab.save("chat", words) ? "its pictures" : "it";
  notice.textContent = `The browser has no room for this conversation: a reload would lose ${lost}.`;
}

function restore() {
  const kept = forTab.load("chat");
  turns = [];
  if (kept?.format !== FORMAT) return;
  message.value ||= kept.draft;
  setPictures(kept.pictures);
  Promise.all(kept.turns.map((facts) => addTurn(facts).end())).then(updateControls);
}

function setExpanded(isExpanded) {
  document.body.classList.toggle("chat-only", isExpanded);
  byId("expand").textContent = isExpanded ? "Shrink" : "Expand";
  forGood.save("expanded", isExpanded);
}

byId("base-url").textContent = new URL("v1", document.baseURI);
setExpanded(forGood.load("expanded") === true);

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const pictures = waitingPictures();
  if (!canAsk() || !(message.value.trim() || pictures.length) || !areValid()) return;
  const question = message.value;
  message.value = "";
  setPictures([]);
  ask(question, pictures);
});

message.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") controller?.abort();
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    byId("send").click();
  }
});

byId("stop").addEventListener("click", () => {
  controller?.abort();
  message.focus({ preventScroll: true });
});

byId("clear").addEventListener("click", () => {
  controller?.abort();
  turns = [];
  transcript.replaceChildren();
  notice.textContent = "";
  save();
  updateControls();
  message.focus({ preventScroll: true });
});

byId("expand").addEventListener("click", () => setExpanded(!document.body.classList.contains("chat-only")));

for (const button of byId("suggestions").children) {
  button.addEventListener("click", () => canAsk() && areValid() && ask(button.textContent, []));
}

// A phone may end a hidden tab with no other warning.
document.addEventListener("visibilitychange", save);
window.addEventListener("pagehide", save);
