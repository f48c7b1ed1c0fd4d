import { ask, attempt, byId, make, percent, redraw, repeat, tell } from "./page.js";

const EXAMS = { new: "new frames", earlier: "earlier frames", retention: "retention set" };
let updating = false;

export function watchModels() {
  byId("update").onclick = async () => {
    updating = byId("update").disabled = true;
    await attempt("update", () => tell("update"));
    updating = false;
  };
  repeat("models", 700, async () => byId("models").hidden || draw(...(await Promise.all([ask("status"), ask("history")]))));
}

function draw({ update, buffer }, { current, versions, history }) {
  byId("update").disabled = updating || update.state !== "idle";
  byId("learning").textContent = byId("update").disabled
    ? `An update is ${update.state === "paused" ? "paused until the vehicle parks" : "running"}…`
    : `${buffer.labelled} of ${buffer.frames} frames are labelled, ${update.new_labels} since the last update.`;
  redraw(byId("versions"), [current, versions], () => [...versions].reverse().map((name) => version(name, current, history)));
  redraw(byId("history"), history, () => (history.length ? [...history].reverse().map(outcome) : ["No update has run yet."]));
}

function version(name, current, history) {
  const made = history.find((entry) => entry.outcome === "promoted" && entry.version === name);
  const onclick = () => attempt("rollback", () => tell("rollback", { version: name }));
  const action = name === current ? make("strong", { className: "good" }, "in use") : make("button", { onclick }, "Roll back to this");
  const title = make("strong", {}, name.endsWith("-v0") ? `${name} (factory)` : name);
  const trial = made?.trials.find((trial) => trial.strength === made.strength);
  return make("article", {}, make("div", { className: "choices" }, title, action), trial ? scores(trial) : "");
}

function outcome(entry) {
  const className = { promoted: "good", rejected: "bad" }[entry.outcome] ?? "";
  const when = make("span", { className: "quiet" }, ` ${new Date(1000 * entry.time).toLocaleString()} · in use afterwards: ${entry.version}`);
  const trials = entry.trials.map((trial) =>
    make(
      "details",
      {},
      make("summary", {}, `Strength ${trial.strength}: ${trial.objections.length ? "failed" : "passed"}`),
      ...trial.objections.map((objection) => make("p", { className: "bad" }, objection)),
      scores(trial),
    ),
  );
  return make("article", {}, make("strong", { className }, entry.outcome), when, make("p", {}, entry.reason), ...trials);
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
  const shifts = Object.entries(trial.probe_shift).map(([attribute, shift]) => row("td", attribute, "probes", "", "", `shift ${shift.toFixed(3)}`));
  return make("table", {}, row("th", "attribute", "judged on", "before", "after", "change"), ...rows, ...shifts);
}
