// A labelled picture as a tile, and the dialog in which its labels are corrected or withdrawn.

import { holding, refresh, send, whoGave } from "./answers.js";
import { Editor } from "./editor.js";
import { byId, className, enable, make, onKeys, onPress, showPicture } from "./page.js";
import { ask, tell } from "./server.js";

const dialog = byId("correction");
const editor = new Editor(dialog, byId("save"), () => enable(byId("save"), editor.hasBeenSeen && editor.touched.size > 0));
let onChanged = () => {};

export const isCorrecting = () => dialog.open;

// `afterChange` is called when the dialog has changed the picture's labels.
export function labelledTile(picture, afterChange, namesOrigins = true) {
  const frame = make("span", { className: "frame" }), holds = holding(picture);
  showPicture(frame, picture.key, 320);
  const lines = namesOrigins
    ? picture.labels.flatMap((label) => [make("span", {}, ...said(picture, label)), make("span", { className: "quiet" }, `by ${whoGave(label)}`)])
    : [make("span", {}, [...holds].map(([attribute, label]) => className(label.classes[attribute])).join(", "))];
  const onclick = () => {
    onChanged = afterChange;
    dialog.showModal();
    work(() => open(picture));
  };
  return make("button", { className: "tile", onclick }, frame, ...lines);
}

// What has been overruled is struck out.
function said(picture, label) {
  const holds = holding(picture);
  return Object.entries(label.classes).map(([attribute, name]) =>
    make("div", {}, make(holds.get(attribute) === label ? "span" : "del", {}, `${attribute}: ${className(name)}`)),
  );
}

async function open(picture) {
  editor.show(null);
  byId("said").replaceChildren();
  editor.setAttributes(await ask("attributes"));
  await refresh(picture);
  editor.show(picture);
  byId("said").replaceChildren(...picture.labels.map((label) => withdrawable(picture, label)));
}

function withdrawable(picture, label) {
  const onclick = () =>
    work(async () => {
      await tell("withdraw", { key: picture.key, label: label.id });
      byId("close").focus();
      await Promise.all([open(picture), onChanged()]);
    });
  const details = [`by ${whoGave(label)}`, label.batch && `batch ${label.batch}`, label.time && new Date(1000 * label.time).toLocaleString()];
  const text = make("div", {}, ...said(picture, label), make("div", { className: "quiet" }, details.filter(Boolean).join(" · ")));
  return make("article", {}, make("div", { className: "choices" }, text, make("button", { onclick }, "Withdraw")));
}

async function save() {
  const picture = editor.picture, changed = [...editor.choices].filter(([attribute]) => editor.touched.has(attribute));
  enable(byId("save"), false);
  try {
    await send([[picture, Object.fromEntries(changed)]]);
  } catch (error) {
    await open(picture).catch(() => editor.show(picture, Object.fromEntries(changed)));
    throw error;
  }
  dialog.close();
  await onChanged();
}

// The page's own notices lie behind the dialog.
async function work(action) {
  const problem = await action().then(() => "", (error) => error.message);
  Object.assign(byId("correction-problem"), { textContent: problem, hidden: !problem });
}

onKeys(isCorrecting, (key) => (key === "enter" ? () => byId("save").click() : editor.actionFor(key)));
onPress("save", () => work(save));
onPress("close", () => dialog.close());
