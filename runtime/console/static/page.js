// What every tab uses. Names reach the page only as text nodes.

import { addressOf } from "./server.js";

export const byId = (id) => document.getElementById(id);
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const isShown = (tab) => !byId(`${tab}-tab`).hidden;
export const className = (name) => name ?? "cannot tell";
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The server's words, with a capital, and with its `commands` set as code.
export function sentence(text) {
  const parts = (text.charAt(0).toUpperCase() + text.slice(1)).split("`");
  return parts.map((part, index) => (index % 2 ? make("code", {}, part) : part));
}

// A button that is switched off this way keeps the focus.
export const enable = (button, isEnabled) => (button.ariaDisabled = String(!isEnabled));

export function onPress(id, action) {
  byId(id).onclick = () => byId(id).ariaDisabled === "true" || action();
}

// Fills a frame with one picture, and resolves to whether it can be seen. The last picture goes at once.
export async function showPicture(frame, key, width) {
  const image = make("img", { alt: "", src: addressOf("jpeg", { key, width }) });
  const waiting = make("span", {}, "Loading…");
  frame.replaceChildren(waiting);
  const isWhole = await image.decode().then(() => true, () => false);
  waiting.replaceWith(isWhole ? image : make("span", {}, "This picture cannot be shown."));
  return isWhole;
}

const notices = new Map();

// A state that lasts, such as a dead camera, stays until it is over. A failure can be dismissed.
export function notice(topic, text, isFailure = false) {
  if ((notices.get(topic)?.text ?? "") === text) return;
  if (text) notices.set(topic, { text, isFailure });
  else notices.delete(topic);
  const byText = new Map([...notices.values()].map((one) => [one.text, one]));
  const line = ({ text, isFailure }) =>
    make("p", { className: "warning" }, ...sentence(text), isFailure ? make("button", { onclick: clearFailures }, "Dismiss") : "");
  byId("notices").replaceChildren(...[...byText.values()].map(line));
}

export function clearFailures() {
  for (const [topic, { isFailure }] of notices) if (isFailure) notice(topic, "");
}

// Runs what the user asked for, and resolves to whether that went well.
export async function attempt(action) {
  try {
    await action();
    clearFailures();
    return true;
  } catch (error) {
    notice("action", error.message, true);
    return false;
  }
}

// Gives a function that attempts one action at a time. A key that comes meanwhile is dropped, since it was meant for a
// picture that has gone. `draw` is called as `isBusy` changes.
export function oneAtATime(draw) {
  return async function work(action) {
    if (work.isBusy) return;
    work.isBusy = true;
    draw();
    await attempt(action);
    work.isBusy = false;
    draw();
  };
}

export async function repeat(topic, milliseconds, action) {
  for (;;) {
    if (!document.hidden) await action().then(() => notice(topic, ""), (error) => notice(topic, error.message));
    await sleep(milliseconds);
  }
}

// Leaves the nodes alone while the data is the same, so that a press or an open panel is not lost.
export function redraw(node, data, children) {
  const key = JSON.stringify(data), focused = () => [...node.querySelectorAll("button, a, summary")];
  if (node.drawn === key) return;
  const place = focused().indexOf(document.activeElement);
  node.drawn = key;
  node.replaceChildren(...children());
  if (place >= 0) (focused()[place] ?? focused().at(-1))?.focus();
}

// Shortcuts for one screen. Enter on a link or a button is that control's own, and a held key counts once.
export function onKeys(isActive, actionFor) {
  addEventListener("keydown", (event) => {
    if (!isActive() || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
    if (event.repeat && ["Enter", " "].includes(event.key)) return event.preventDefault();
    if (event.key === "Enter" && event.target.matches("a, button, summary")) return;
    const action = actionFor(event.key.toLowerCase());
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || event.key.startsWith("Arrow")) action();
  });
}
