// The card that says why the server is not ready, and how far it has come.

import { byId, element, show, withAttributes } from "./dom.js";

const WORDS = {
  starting: ["Starting", "Requests are refused until the model has made its first token."],
  recovering: ["Restarting the workers", "No request is lost: each goes on at its next token."],
  draining: ["About to be unloaded", "Open requests end first, and new ones are held."],
  sleeping: ["Not loaded", "A request loads it, unless it was put to sleep through /sleep."],
  waking: ["Loading", "Requests are held until the model has made its first token."],
  stopping: ["Shutting down", "Open requests may end, and new ones are refused."],
  failed: ["It has failed", "The server's log names the cause and the fix."],
  unreachable: ["The server is not answering", "If it has stopped, its log says why."],
};
const FIRST_STEP = "Finding model and devices";

export function showProgress({ state, replicas }) {
  byId("progress").hidden = state === "ready";
  if (state === "ready") return;
  const isUnderWay = ["starting", "recovering", "waking"].includes(state);
  const phases = replicas.find((replica) => !["ready", "failed"].includes(replica.state))?.progress ?? [];
  show(byId("progress"), [state, phases], () => [
    element("h2", WORDS[state][0]),
    element("p.quiet", WORDS[state][1]),
    element("ol", isUnderWay ? steps(phases) : []),
  ]);
}

function steps(phases) {
  const known = phases.map(({ phase, done, total }) => step(phase, done / Math.max(total, 1)));
  return [step(FIRST_STEP, phases.length ? 1 : null), ...known];
}

/** With no share, the bar only shows that something is going on. */
function step(name, share) {
  const bar = withAttributes(element("progress"), { "aria-label": name });
  if (share !== null) bar.value = share;
  const percent = share === null ? "" : `${Math.floor(share * 100)}%`;
  return element("li", element("span", name), bar, element("span.quiet", percent));
}
