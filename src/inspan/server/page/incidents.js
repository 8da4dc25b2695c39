// The latest breakdowns, newest first, each with its fix.

import { byId, count, element, show } from "./dom.js";

const NONE = "None. If a worker dies or hangs, it is restarted and open requests go on.";

export function showIncidents({ incidents, restarts, replicas }) {
  show(byId("restarts"), restarts ? count(restarts, "restart") : "");
  show(byId("incidents"), incidents, () => {
    const entries = incidents.map((one) => incident(one, replicas.length > 1)).reverse();
    return entries.length ? entries : element("p.quiet", NONE);
  });
}

export function fault({ seen, fix }) {
  const cure = element("p.fix", element("strong", "Fix: "), withCode(fix));
  return element("div.fault", element("p", seen), cure);
}

/** A fix puts its commands in backticks. */
function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", part) : part));
}

function incident(entry, namesReplica) {
  const when = new Date(entry.time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  const where = namesReplica ? `Replica ${entry.replica} · ` : "";
  return element(
    "article",
    element("div.title", element("code.cause", entry.cause), element("span", where + when)),
    fault(entry),
    entry.remedy && element("p", entry.remedy),
    entry.stack && element("details", element("summary", "Stack"), element("pre", entry.stack)),
  );
}
