// What every tab uses. Names reach the page only as text nodes.

export const byId = (id) => document.getElementById(id);
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export async function ask(name, query = {}, body = undefined) {
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const reply = await fetch(`api/${name}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Error("The console is not answering. Start `roadscene console` again.");
  });
  if (reply.ok) return reply.json();
  throw new Error(reply.status === 400 ? (await reply.json()).error : await reply.text());
}

export const tell = (name, body = {}) => ask(name, {}, body);

const notices = new Map();

export function notice(topic, text) {
  if ((notices.get(topic) ?? "") === text) return;
  notices.set(topic, text);
  byId("notices").replaceChildren(...[...new Set(notices.values())].filter(Boolean).map((line) => make("p", {}, line)));
}

// Runs an action, and shows its failure until it next succeeds.
export async function attempt(topic, action) {
  try {
    await action();
    notice(topic, "");
  } catch (error) {
    notice(topic, error.message);
  }
}

export async function repeat(topic, milliseconds, action) {
  for (;;) {
    if (!document.hidden) await attempt(topic, action);
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

// Leaves the nodes alone while the data is the same, so that a press or an open panel is not lost.
export function redraw(node, data, children) {
  const key = JSON.stringify(data);
  if (node.drawn !== key) node.replaceChildren(...children());
  node.drawn = key;
}
