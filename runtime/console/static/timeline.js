// One camera's labels over the last minutes, as coloured bars.

import { byId, make, percent } from "./page.js";

const GAP_S = 2;
const hues = new Map();

export function drawTimeline(samples, seconds) {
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
