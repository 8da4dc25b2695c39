// The picture of each replica: its machines, their devices, and what joins them.

import { byId, duration, element, number, show, withAttributes } from "./dom.js";
import { fault } from "./incidents.js";

const TRANSPORTS = {
  nccl: "NCCL or RCCL",
  gloo: "Gloo",
  shm: "Shared memory",
  rdma: "RDMA",
  tcp: "TCP",
};
const MOST_IN_A_ROW = 4; // with more ranks, the wire joins whole machines
const lastWorkers = new Map(); // a replica that is restarting lists none

export function showDevices({ model, replicas, incidents }) {
  const facts = replicas.map(({ index, state, groups, routes, workers }) => {
    if (workers.length) lastWorkers.set(`${index} ${model}`, workers);
    const blamed = state === "ready" ? null : incidents.findLast((i) => i.replica === index)?.rank;
    return { index, state, groups, routes, blamed, workers: lastWorkers.get(`${index} ${model}`) ?? [] };
  });
  show(byId("devices"), facts, () =>
    facts.length ? facts.map((one) => replica(one, facts.length > 1)) : element("p.quiet", "It has none now."),
  );
  show(byId("capacity"), replicas.find((one) => one.capacity)?.capacity ?? "", describeCapacity);
}

function describeCapacity({ max_model_len, pages, page_size }) {
  if (!max_model_len) return "";
  return `Context of ${number(max_model_len)} tokens · cache of ${number(pages * page_size)}`;
}

function replica(facts, isOneOfSeveral) {
  const { index, state, groups, routes, workers } = facts;
  return element(
    "div.replica",
    isOneOfSeveral && element("h3", `Replica ${index} `, element("span.quiet", `· ${state}`)),
    workers.length ? picture(facts) : element("p.quiet", "They appear once the workers are up."),
    routes.length && element("ul.routes", routes.map((one) => route(one, groups.length))),
  );
}

function picture({ state, groups, workers, blamed }) {
  const isLinked = workers.length > 1;
  const isCrowded = workers.length > MOST_IN_A_ROW;
  const hasStages = workers.some((worker) => worker.stage);
  const machines = [...new Set(workers.map((worker) => worker.host))].map((host) => {
    const own = workers.filter((worker) => worker.host === host);
    const devices = own.map((worker) => device(worker, hasStages, worker.rank === blamed));
    const machine = element("div.machine", element("h3", host), element("ul", devices));
    for (const box of isCrowded ? [machine] : devices) box.classList.toggle("wired", isLinked);
    return machine;
  });
  const whole = element(
    `div.picture.${state === "ready" ? "" : "down"}`,
    element("div.machines", machines),
    isLinked && element("p.transport", [...new Set(groups.map((one) => TRANSPORTS[one.transport]))].join(" · ")),
  );
  return withAttributes(whole, { role: "group", "aria-label": "Machines and their devices" });
}

function device(worker, hasStages, isBlamed) {
  const stage = hasStages ? ` · stage ${worker.stage}` : "";
  return element(
    `li.device.${isBlamed ? "blamed" : ""}`,
    element("b", `Rank ${worker.rank}${stage}${isBlamed ? " · broke down" : ""}`),
    element("p", worker.device !== "cpu" && `GPU ${worker.device.split(":")[1]}: `, worker.device_name),
    element("p.quiet", `${worker.dtype} · pid ${worker.pid}`),
  );
}

function route({ name, is_chosen, decode_seconds, fault: failure, groups = [] }, groupCount) {
  const isOfSome = groups.length > 0 && groups.length < groupCount;
  const verdict = failure ? "Rejected" : is_chosen ? "Chosen" : "Passed";
  const time = failure ? "" : `${duration(decode_seconds).join(" ")} a message`;
  return element(
    `li.${verdict.toLowerCase()}`,
    element("b", verdict),
    element("code", name),
    isOfSome && element("span.quiet", `ranks ${groups.map((ranks) => `(${ranks.join(", ")})`).join(", ")}`),
    failure ? element("code.cause", failure.cause) : element("span.quiet", time),
    failure && fault(failure),
  );
}
