import { ask, byId, make, notice, percent, redraw, repeat } from "./page.js";

const GAP_S = 2;
const hues = new Map();
let camera = "";

export function watchLive(timelineSeconds) {
  repeat("view", 150, async () => {
    let view = null;
    try {
      view = await ask("view", byId("live").hidden ? {} : { camera });
      notice("daemon", view ? "" : "The daemon is away, so there are no live labels. Labelling and versions still work.");
    } finally {
      drawView(view);
    }
  });
  repeat("timeline", 1000, async () => {
    if (!byId("live").hidden) drawTimeline(await ask("timeline", { camera }), timelineSeconds);
  });
}

function drawView(view) {
  const cameras = Object.keys(view?.status.cameras ?? {});
  if (view && !cameras.includes(camera)) camera = cameras[0];
  const frame = view?.frames[camera], figures = view?.status.cameras[camera];
  const troubles = Object.entries(view?.status.troubles ?? {});
  notice("troubles", troubles.map(([part, reason]) => `Trouble with ${part}: ${reason}`).join(" "));
  byId("version").textContent = view ? `${view.status.model} on ${view.status.backend}` : "";
  redraw(byId("cameras"), [cameras, camera], () =>
    cameras.length < 2 ? [] : cameras.map((name) => make("button", { ariaPressed: name === camera, onclick: () => (camera = name) }, name)),
  );
  if (view?.jpeg && frame?.reason !== "no_signal") byId("camera").src = `data:image/jpeg;base64,${view.jpeg}`;
  else byId("camera").removeAttribute("src");
  const { p50 = "–", p99 = "–" } = figures?.latency_ms ?? {};
  byId("figures").textContent = figures
    ? `${camera} · ${figures.rate} frames a second · latency ${p50} ms, p99 ${p99} ms · ${figures.drops} dropped`
    : "";
  byId("readings").replaceChildren(...Object.entries(frame?.attributes ?? {}).map((entry) => reading(frame, ...entry)));
}

function reading(frame, attribute, { label, confidence }) {
  return make(
    "div",
    { className: "reading" },
    make("span", { className: "quiet" }, attribute),
    make("strong", { className: frame.valid ? "" : "bad" }, frame.valid ? (label ?? "unsure") : `not valid: ${frame.reason}`),
    make("span", {}, frame.valid ? percent(confidence) : ""),
    make("progress", { value: confidence ?? 0, ariaLabel: `${attribute} confidence` }),
  );
}

function drawTimeline(samples, seconds) {
  const attributes = new Set(samples.flatMap((sample) => Object.keys(sample.labels)));
  const rows = [...attributes].flatMap((attribute) => {
    const found = stretches(samples, attribute), labels = [...new Set(found.map(({ label }) => label))].sort();
    return [
      make("span", { className: "quiet" }, attribute),
      make("div", { className: "track" }, ...found.map((stretch) => bar(stretch, seconds))),
      make("div", { className: "key" }, ...labels.map((label) => coloured(label, label))),
    ];
  });
  const axis = make("div", { className: "axis quiet" }, make("span", {}, `${seconds / 60} min ago`), make("span", {}, "now"));
  byId("timeline").replaceChildren(...rows, axis);
}

function stretches(samples, attribute) {
  const found = [];
  for (const { age_s, labels } of samples) {
    const last = found.at(-1), follows = last && last.to - age_s < GAP_S;
    if (follows) last.to = age_s;
    if (!follows || last.label !== labels[attribute]) found.push({ label: labels[attribute], from: age_s, to: age_s });
  }
  return found.filter((stretch) => stretch.label);
}

function coloured(label, ...text) {
  if (!hues.has(label)) hues.set(label, 137.5 * hues.size);
  const node = make("span", { title: label }, ...text);
  node.style.background = `hsl(${hues.get(label)} 60% 74%)`;
  return node;
}

function bar({ label, from, to }, seconds) {
  const node = coloured(label);
  node.style.right = percent(to / seconds, 2);
  node.style.width = percent((from - to + 0.5) / seconds, 2);
  return node;
}
