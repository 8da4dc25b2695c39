// Asks for /status once a second while the tab is in view, and hands it to each part of the page.

import { getStatus, hasKey, useKey } from "./api.js";
import { updateChat } from "./chat.js";
import { showDevices } from "./devices.js";
import { byId, show } from "./dom.js";
import { showIncidents } from "./incidents.js";
import { showModels, STATES } from "./models.js";
import { showPlots } from "./plots.js";
import { showProgress } from "./progress.js";
import { chosenModel, forgetModels } from "./settings.js";

const POLL_MS = 1000;

const next = (target, type) => new Promise((go) => target.addEventListener(type, go, { once: true }));

function showState(state) {
  document.body.dataset.state = state;
  document.title = state === "ready" ? "Inspan" : `${STATES[state]} · Inspan`;
  show(byId("state"), STATES[state]);
  byId("unlock").hidden = state !== "locked";
  document.querySelector("main").hidden = state === "locked";
}

function showStatus(status) {
  const isOneOfSeveral = status.models.length > 1 && status.state === "ready";
  const own = { ...status, ...(isOneOfSeveral && status.models.find(({ name }) => name === status.model)) };
  showState(own.state);
  show(byId("model"), status.model);
  show(byId("version"), `v${status.version}`);
  showModels(status);
  for (const part of [showProgress, showPlots, showDevices, showIncidents, updateChat]) part(own);
}

async function askForKey() {
  showState("locked");
  byId("key-problem").textContent = hasKey() ? "That key is wrong." : "";
  byId("key").focus();
  await next(byId("unlock"), "submit");
  useKey(byId("key").value.trim());
  byId("key").value = "";
}

let pollNow = () => {};
byId("models").addEventListener("change", () => pollNow());
byId("unlock").addEventListener("submit", (event) => event.preventDefault());
fetch("docs").then((reply) => (byId("docs").hidden = !reply.ok), () => {});

for (;;) {
  const status = await getStatus(chosenModel()).catch((error) => error);
  if (status.status === 401) {
    await askForKey();
    continue;
  }
  if (status instanceof Error) {
    forgetModels(); // the next server at this address may have others
    showState("unreachable");
    showProgress({ state: "unreachable", replicas: [] });
    updateChat({ state: "unreachable" });
  } else {
    showStatus(status);
  }
  await new Promise((go) => {
    pollNow = go;
    setTimeout(go, POLL_MS);
  });
  if (document.hidden) await next(document, "visibilitychange");
}
