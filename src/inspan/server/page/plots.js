// Four plots of the last two minutes, from the differences between one /status and the next.

import { byId, duration, element, number, show, withAttributes } from "./dom.js";

const WINDOW_SECONDS = 120;
const FIRST_WINDOW_SECONDS = 20; // the window grows until it is full
const LONGEST_STEP_SECONDS = 15; // after more, as when the tab was hidden, the line starts anew
const SIZE = 100;
const HEADROOM = 1.15;

// `value` is null where there was nothing to measure. `figure` gives it as a number and a unit.
const PLOTS = [
  {
    title: "Throughput",
    value: (sample) => sample.outputRate,
    figure: (value) => [number(value), "tokens/s"],
    detail({ promptRate }) {
      const each = latest((sample) => sample.tokensAStep);
      const prompts = `${number(promptRate ?? 0)} prompt tokens/s`;
      return each ? `${each.toFixed(1)} a step, ${prompts}` : prompts;
    },
    leastTop: 10,
  },
  {
    title: "Time between tokens",
    value: (sample) => sample.gap,
    figure: duration,
    detail() {
      const seconds = latest((sample) => sample.firstToken);
      return seconds === null ? "No request lately" : `First token in ${duration(seconds).join(" ")}`;
    },
    leastTop: 0.001,
  },
  {
    title: "Requests",
    value: (sample) => sample.open,
    figure: (value) => [number(value), "open"],
    detail: ({ open, running }) => `${running} running, ${Math.max(0, open - running)} queued`,
    leastTop: 2,
  },
  {
    title: "Cache in use",
    value: (sample) => sample.cache,
    figure: (share) => [number(100 * share), "%"],
    detail: ({ totals }) =>
      `${number((100 * totals.cached_tokens) / (totals.prompt_tokens || 1))}% of prompts reused`,
    leastTop: 0.01,
  },
];

let samples = [];
const cards = PLOTS.map(() => element("article.card.plot"));
byId("plots").append(...cards);

export function showPlots(status) {
  if (samples.at(-1)?.model !== status.model) samples = [];
  const sample = measure(status, samples.at(-1));
  samples = [...samples, sample].filter(({ time }) => sample.time - time <= WINDOW_SECONDS);
  PLOTS.forEach((plot, index) => show(cards[index], sample.time, () => card(plot, sample)));
}

function measure({ model, state, totals, replicas, open_requests }, before) {
  const time = performance.now() / 1000;
  const follows =
    before &&
    time - before.time < LONGEST_STEP_SECONDS &&
    totals.output_tokens >= before.totals.output_tokens; // or it is another server
  const gain = (name) => totals[name] - before.totals[name];
  const rate = (name) => (follows ? gain(name) / (time - before.time) : null);
  const mean = (sum, count) => (follows && gain(count) ? gain(sum) / gain(count) : null);
  return {
    model,
    time,
    totals,
    follows,
    isDown: state === "recovering",
    outputRate: rate("output_tokens"),
    promptRate: rate("prompt_tokens"),
    gap: mean("gap_seconds", "later_tokens"),
    tokensAStep: mean("later_tokens", "gaps"),
    firstToken: mean("first_token_seconds", "first_tokens"),
    open: open_requests,
    running: replicas.reduce((sum, replica) => sum + replica.occupancy.running, 0),
    cache: Math.max(0, ...replicas.map((replica) => replica.cache_share)),
  };
}

function latest(value) {
  return samples.map(value).findLast((found) => found !== null) ?? null;
}

function card(plot, now) {
  const value = latest(plot.value);
  const [figure, unit] = value === null ? ["–", ""] : plot.figure(value);
  const peak = Math.max(0, ...samples.map(plot.value));
  const seconds = Math.max(FIRST_WINDOW_SECONDS, now.time - samples[0].time);
  return [
    element("h2", plot.title),
    element("p.figure", element("b", figure), unit),
    element("p.detail", plot.detail(now)),
    drawing(plot, now, seconds, Math.max(peak * HEADROOM, plot.leastTop)),
    element(
      "p.axis",
      element("span", `last ${Math.ceil(seconds / 10) * 10} s`),
      peak && element("span", `peak ${plot.figure(peak).join(" ")}`),
    ),
  ];
}

function drawing(plot, now, seconds, top) {
  const x = (sample) => SIZE * (1 - (now.time - sample.time) / seconds);
  const y = (sample) => SIZE * (1 - plot.value(sample) / top);
  const through = (run) => run.map((sample) => `${x(sample)},${y(sample)}`).join(" L");
  const down = (run) => `V${SIZE} H${x(run[0])} Z`;
  const measured = runs((sample) => plot.value(sample) !== null);
  const paths = {
    grid: [0, SIZE / 2, SIZE].map((level) => `M0,${level} H${SIZE}`),
    outage: runs((s) => s.isDown).map((run) => `M${x(run[0])},0 H${x(run.at(-1))} ${down(run)}`),
    area: measured.map((run) => `M${through(run)} ${down(run)}`),
    line: measured.map((run) => `M${through(run)} h0`), // which makes a lone sample a dot
  };
  const viewBox = `0 0 ${SIZE} ${SIZE}`;
  const svg = shape("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
  for (const [name, parts] of Object.entries(paths)) {
    svg.append(shape("path", { class: name, d: parts.join(" ") }));
  }
  return svg;
}

/** The unbroken stretches of samples that pass the test. */
function runs(passes) {
  const found = [[]];
  for (const sample of samples) {
    if (!sample.follows || !passes(sample)) found.push([]);
    if (passes(sample)) found.at(-1).push(sample);
  }
  return found.filter((run) => run.length);
}

function shape(tag, attributes) {
  return withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}
