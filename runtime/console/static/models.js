// The Models tab: the update that is running, the versions, and what each update came to.

import { attempt, byId, enable, isShown, make, onPress, percent, redraw, repeat, sentence } from "./page.js";
import { ask, tell } from "./server.js";

const EXAMS = { new: "new frames", earlier: "earlier frames", retention: "retention set" };
const HEADINGS = { promoted: "Promoted", rejected: "Rejected", skipped: "Skipped", rollback: "Rolled back" };

export function watchModels() {
  onPress("update", () => (enable(byId("update"), false), attempt(() => tell("update"))));
  onPress("cancel", () => (byId("update").focus(), attempt(() => tell("cancel"))));
  repeat("models", 700, async () => isShown("models") && draw(...(await Promise.all([ask("status"), ask("history")]))));
}

function draw(status, { current, versions, history, earlier_models }) {
  const isIdle = status.update.state === "idle";
  enable(byId("update"), isIdle);
  byId("cancel").hidden = isIdle;
  byId("learning").textContent = learning(status);
  redraw(byId("versions"), [current, versions, earlier_models], () => [
    ...[...versions].reverse().map((name) => version(name, current, name.endsWith("-v0") ? "the factory's" : madeBy(name, history))),
    ...earlier_models.map((name) => version(name, current, "an earlier model")),
  ]);
  redraw(byId("history"), history, () => (history.length ? [...history].reverse().map(outcome) : ["No update has run yet."]));
}

function learning({ update, buffer, loading }) {
  if (loading) return `${loading} is being loaded.`;
  if (update.state === "paused") return "An update is paused until the vehicle parks.";
  if (update.state === "running") return `An update has run for ${update.seconds ?? 0} s: ${update.stage ?? "starting"}.`;
  return `${buffer.labelled} of ${buffer.frames} frames are labelled. ${update.waiting_labels} have not been learned yet.`;
}

const dateOf = (entry) => new Date(1000 * entry.time).toLocaleString();

function madeBy(name, history) {
  const entry = history.find((one) => one.outcome === "promoted" && one.version === name);
  return entry ? `promoted ${dateOf(entry)}` : "";
}

function version(name, current, remark) {
  const onclick = () => attempt(() => tell("rollback", { version: name }));
  const action = name === current ? make("strong", { className: "good" }, "in use") : make("button", { onclick }, "Go to this version");
  const title = make("span", {}, make("strong", {}, name), make("span", { className: "quiet" }, ` ${remark}`));
  return make("article", {}, make("div", { className: "choices" }, title, action));
}

function outcome(entry) {
  const heading = make("strong", { className: { promoted: "good", rejected: "bad" }[entry.outcome] ?? "" }, HEADINGS[entry.outcome]);
  const when = make("span", { className: "quiet" }, ` ${dateOf(entry)} · in use afterwards: ${entry.version}`);
  const deciding = entry.trials.find(({ strength }) => strength === entry.strength) ?? entry.trials.findLast(({ harmed }) => !harmed.length) ?? entry.trials.at(-1);
  const reason = make("p", {}, ...sentence(`${entry.reason}.`));
  return make("article", {}, heading, when, reason, ...labelsAtFault(entry), ...entry.trials.map((trial) => figures(trial, trial === deciding)));
}

function labelsAtFault({ set_aside, at_fault }) {
  const link = (batch, text) => make("p", {}, make("a", { href: `#browse?batch=${batch}` }, text));
  return [
    ...set_aside.slice(0, 5).map(({ batch, source }) => link(batch, `See the labels that were set aside: batch ${batch}, from ${source}`)),
    ...at_fault.map((batch) => link(batch, `See the labels that may be at fault: batch ${batch}`)),
  ];
}

function figures(trial, isOpen) {
  const summary = make("summary", {}, `The candidate of strength ${trial.strength} ${trial.objections.length ? "failed" : "passed"}`);
  return make("details", { open: isOpen }, summary, ...trial.objections.map((text) => make("p", { className: "bad" }, `It ${text}.`)), scores(trial));
}

function scores(trial) {
  const row = (tag, ...cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const rows = Object.entries(EXAMS).flatMap(([exam, title]) =>
    Object.entries(trial[exam]).map(([attribute, { before, after, count }]) => {
      const className = after > before ? "good" : after < before ? "bad" : "";
      const points = make("span", { className }, `${after >= before ? "+" : ""}${(100 * (after - before)).toFixed(1)}`);
      return row("td", attribute, `${title} (${count})`, percent(before, 1), percent(after, 1), points);
    }),
  );
  const shifts = Object.entries(trial.probe_shift).map(([attribute, shift]) => row("td", attribute, "shift on the probes", "", "", shift.toFixed(3)));
  return make("table", {}, row("th", "attribute", "judged on", "before", "after", "change"), ...rows, ...shifts);
}
