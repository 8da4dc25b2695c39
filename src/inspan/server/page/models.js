// The list of a server's models, if it has several. The rest of the page shows the chosen one.

import { button, byId, count, element, number, show, withAttributes } from "./dom.js";
import { fault } from "./incidents.js";
import { choose } from "./settings.js";

export const STATES = {
  starting: "Starting",
  ready: "Ready",
  recovering: "Recovering",
  draining: "Draining",
  sleeping: "Not loaded",
  waking: "Loading",
  stopping: "Shutting down",
  failed: "Failed",
  unreachable: "Not answering",
  locked: "Locked",
};

export function showModels({ models, model: shown }) {
  byId("several").hidden = models.length < 2;
  if (models.length < 2) return;
  show(byId("model-list"), [models, shown], () => models.map((one) => row(one, one.name === shown)));
}

function row(model, isShown) {
  const name = withAttributes(button(model.name, () => choose(model.name)), { "aria-pressed": isShown });
  const facts = [
    model.open_requests && count(model.open_requests, "request"),
    model.held_requests && `${number(model.held_requests)} held`,
    model.memory_share && `${number(100 * model.memory_share)}% of memory`,
    count(model.loads, "load"),
  ];
  return element(
    `li.${model.state}`,
    name,
    element("b", STATES[model.state]),
    element("span.quiet", facts.filter(Boolean).join(" · ")),
    model.fault && fault(model.fault),
  );
}
