// The Live tab, and the daemon's and the cameras' troubles on every tab.

import { byId, clearFailures, isShown, make, notice, percent, redraw, repeat, sentence } from "./page.js";
import { about, ask } from "./server.js";
import { drawTimeline } from "./timeline.js";

const STATES = {
  ok: "is working",
  no_signal: "has no signal",
  covered: "is covered",
  frozen: "is frozen",
  late: "is running late",
  unrecognised: "sees no road",
  ended: "has ended",
  backend_failed: "is not being labelled",
};
const WITHOUT_PICTURE = ["no_signal", "ended", "late"];
const cards = new Map();
let view = null, wasAway = false, timelineCamera = null, topics = [];

const inWords = (name, { state }) => `${name} ${STATES[state] ?? `is not valid (${state})`}`;

export function watchLive() {
  repeat("view", 250, async () => {
    try {
      view = await ask("view");
      notice("daemon", view ? "" : "The daemon is away, so there are no live labels. Labelling and versions still work.");
    } catch (error) {
      view = null;
      throw error;
    } finally {
      if (view && wasAway) clearFailures();
      wasAway = !view;
      tellTroubles();
      drawCameras();
    }
  });
  repeat("pictures", 100, async () => {
    for (const name of isShown("live") ? [...cards.keys()] : []) await drawPicture(name);
  });
  repeat("timeline", 1000, async () => {
    if (isShown("live") && timelineCamera) drawTimeline(await ask("timeline", { camera: timelineCamera }), about.timeline_s);
  });
}

function tellTroubles() {
  const { cameras = {}, troubles = {}, paused } = view?.status ?? {};
  const faulty = Object.entries(cameras).filter(([, camera]) => camera.state !== "ok");
  const now = new Map([
    ...faulty.map(([name, camera]) => [`camera ${name}`, `Camera ${inWords(name, camera)}: ${camera.detail}.`]),
    ...Object.entries(troubles).map(([part, reason]) => [`trouble ${part}`, `Trouble with ${part}: ${reason}.`]),
    ["paused", paused ? "The buffer is paused, and keeps no new frame until `roadscene buffer resume`." : ""],
  ]);
  for (const topic of new Set([...topics, ...now.keys()])) notice(topic, now.get(topic) ?? "");
  topics = [...now.keys()];
  byId("version").textContent = view ? [view.status.release, view.status.model, view.status.backend].filter(Boolean).join(" · ") : "";
}

function drawCameras() {
  const names = Object.keys(view?.status.cameras ?? {});
  redraw(byId("cameras"), names, () => (cards.clear(), names.map(newCard)));
  if (view && !names.includes(timelineCamera)) timelineCamera = names[0];
  const choice = (name) => make("button", { ariaPressed: String(name === timelineCamera), onclick: () => (timelineCamera = name) }, name);
  redraw(byId("timeline-cameras"), [names, timelineCamera], () => (names.length < 2 ? [] : names.map(choice)));
  for (const name of names) drawCard(name, view.status.cameras[name], view.frames[name]);
}

function newCard(name) {
  const card = { title: make("h2"), frame: make("div", { className: "frame" }), familiarity: make("p"), figures: make("p", { className: "quiet" }) };
  card.readings = make("div", { className: "readings" });
  const beside = make("div", {}, card.familiarity, card.readings, card.figures);
  card.node = make("article", { className: "camera" }, make("div", {}, card.title, card.frame), beside);
  cards.set(name, card);
  return card.node;
}

function drawCard(name, camera, frame) {
  const card = cards.get(name), isWorking = camera.state === "ok", { p50, p99 } = camera.latency_ms;
  card.node.classList.toggle("faulty", !isWorking);
  Object.assign(card.title, { textContent: inWords(name, camera), className: isWorking ? "" : "bad" });
  if (WITHOUT_PICTURE.includes(camera.state)) card.frame.replaceChildren(make("span", {}, "No picture"));
  card.familiarity.replaceChildren(...(isWorking ? familiarity(frame, camera.shares) : sentence(`${camera.detail}.`)));
  card.readings.replaceChildren(...Object.entries(frame?.valid ? frame.attributes : {}).flatMap(reading));
  const figures = [`${camera.rate} frames a second`, `${Math.round(p50)} ms, p99 ${Math.round(p99)} ms`, `${camera.drops} dropped`];
  card.figures.textContent = isWorking && p50 !== undefined ? figures.join(" · ") : "";
}

function familiarity(frame, { unfamiliar }) {
  if ((frame?.familiar ?? null) === null) return [make("span", { className: "quiet" }, "This model cannot say what is familiar.")];
  const now = make("strong", { className: frame.familiar ? "good" : "bad" }, frame.familiar ? "Familiar" : "Unfamiliar");
  return [now, make("span", { className: "quiet" }, ` · lately ${percent(unfamiliar ?? 0)} unfamiliar`)];
}

function reading([attribute, { label, confidence }]) {
  const shown = label ? make("strong", {}, label) : make("em", {}, "unsure");
  return [make("span", { className: "quiet" }, attribute), shown, make("span", {}, percent(confidence))];
}

async function drawPicture(name) {
  const hasPicture = () => view?.status.cameras[name] && !WITHOUT_PICTURE.includes(view.status.cameras[name].state);
  const jpeg = hasPicture() && (await ask("camera", { camera: name }));
  if (!jpeg) return;
  const image = make("img", { alt: `What camera ${name} sees`, src: URL.createObjectURL(jpeg) });
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  if (hasPicture()) cards.get(name)?.frame.replaceChildren(image);
}
