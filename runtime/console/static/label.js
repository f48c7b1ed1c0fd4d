// The Label tab: one picture at a time.

import { canUndo, refresh, send, undoLast } from "./answers.js";
import { isCorrecting, labelledTile } from "./correction.js";
import { Editor } from "./editor.js";
import { byId, className, counted, enable, isShown, onKeys, onPress, oneAtATime, redraw } from "./page.js";
import { ask } from "./server.js";

const SHOWN_ANSWERED = 14;
const editor = new Editor(byId("question"), byId("accept"), draw);
const work = oneAtATime(draw);
const everAsked = new Map();
let waiting = [], skipped = [], saved = 0, isSearching = false;

export async function openLabel() {
  byId("accept").focus({ preventScroll: true });
  await workAndList(search);
}

async function workAndList(action) {
  await work(action);
  await drawAnswered().catch(() => {});
}

async function search() {
  const wereSkipped = new Set(skipped.map(({ key }) => key));
  isSearching = true;
  [waiting, skipped, saved] = [[], [], 0];
  editor.show(null);
  try {
    editor.setAttributes(await ask("attributes"));
    waiting = (await ask("questions")).sort((a, b) => wereSkipped.has(a.key) - wereSkipped.has(b.key));
  } finally {
    isSearching = false;
  }
  for (const picture of waiting) everAsked.set(picture.key, picture);
  editor.show(waiting[0]);
}

async function accept() {
  const picture = waiting[0], labels = JSON.stringify(picture.labels);
  try {
    await send([[picture, Object.fromEntries(editor.choices)]]);
  } catch (error) {
    await refresh(picture);
    if (JSON.stringify(picture.labels) !== labels) editor.show(picture);
    throw error;
  }
  saved += 1;
  waiting.shift();
  editor.show(waiting[0]);
}

function skip() {
  skipped.push(waiting.shift());
  editor.show(waiting[0]);
}

async function undo() {
  const [{ key, classes }] = await undoLast();
  const picture = everAsked.get(key) ?? { key, labels: [], guess: {} };
  await refresh(picture);
  saved = Math.max(saved - 1, 0);
  skipped = skipped.filter((other) => other.key !== key);
  waiting = [picture, ...waiting.filter((other) => other.key !== key)];
  editor.show(picture, classes);
}

function draw() {
  const isOver = !waiting.length && !isSearching;
  enable(byId("accept"), !work.isBusy && editor.hasBeenSeen && editor.choices.size > 0);
  enable(byId("skip"), !work.isBusy && waiting.length > 0);
  enable(byId("undo"), !work.isBusy && canUndo());
  const made = [...editor.choices.values()].map(className).join(", "); // since some rows may be off the screen
  byId("question").querySelector(".choices-made").textContent = made && `Accept saves: ${made}`;
  byId("more").hidden = !isOver;
  byId("more").textContent = skipped.length ? "Ask the skipped ones again" : "Look for more";
  byId("question").querySelector(".attributes").hidden = byId("question").querySelector(".frame").hidden = isOver;
  const counts = `${saved} saved, ${skipped.length} skipped`;
  if (isSearching) byId("progress").textContent = "Choosing the pictures most worth labelling…";
  else if (!isOver) byId("progress").textContent = `${counted(waiting.length, "picture")} to go. ${counts}.`;
  else byId("progress").textContent = saved || skipped.length ? `That was the last. ${counts}.` : "There is nothing to label.";
}

async function drawAnswered() {
  const pictures = (await ask("browse", { origin: "console" })).pictures.slice(0, SHOWN_ANSWERED);
  byId("answered-title").hidden = !pictures.length;
  redraw(byId("answered"), pictures, () => pictures.map((picture) => labelledTile(picture, drawAnswered, false)));
}

const press = (id) => () => (byId("accept").focus({ preventScroll: true }), byId(id).click());
const SHORTCUTS = { enter: press("accept"), s: press("skip"), z: press("undo") };

onKeys(() => isShown("label") && !isCorrecting(), (key) => SHORTCUTS[key] ?? editor.actionFor(key));
onPress("accept", () => workAndList(accept));
onPress("skip", skip);
onPress("undo", () => workAndList(undo));
onPress("more", openLabel);
