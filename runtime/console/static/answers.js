// Sending answers, and undoing this tab's own. What has been answered lives in the store.

import { sleep } from "./page.js";
import { Unreachable, about, ask, tell } from "./server.js";

export const SEEN_MS = 250; // that a picture must have been on the screen, so that a double tap accepts one
const TRIES = 3, PATIENCE_MS = 10000, MOST_TO_UNDO = 200;

// This tab's answers, oldest first. They outlast a reload.
const sent = () => JSON.parse(sessionStorage.getItem(about.store) ?? "[]");
const keep = (answers) => sessionStorage.setItem(about.store, JSON.stringify(answers.slice(-MOST_TO_UNDO)));

export const canUndo = () => sent().length > 0;

// The instant names the answer, so two tabs must not share one.
export const thisInstant = () => (Date.now() + Math.random()) / 1000;

// By attribute, the label that holds.
export const holding = (picture) => new Map(picture.labels.flatMap((label) => Object.keys(label.classes).map((name) => [name, label])));

export const likeliest = (probs = {}) => Object.keys(probs).sort((a, b) => probs[b] - probs[a]);

export function whoGave({ origin, by }) {
  return by === "teacher" ? "the teacher, a model" : `${origin}, a ${by}`;
}

// `given` pairs each picture with its classes by attribute.
export async function send(given) {
  const pictures = given.map(([picture, classes]) => {
    const byPeople = [...holding(picture)].filter(([, label]) => label.by === "person");
    return { key: picture.key, classes, seen: Object.fromEntries(byPeople.map(([name, label]) => [name, label.classes[name]])) };
  });
  const before = sent(), last = before.at(-1);
  const isAgain = last?.inDoubt && JSON.stringify(last.pictures) === JSON.stringify(pictures);
  const answer = { given_at: isAgain ? before.pop().given_at : thisInstant(), pictures };
  keep([...before, { ...answer, inDoubt: true }]); // first, so that it can be undone even if no reply comes
  try {
    await insist("answer", answer);
  } catch (error) {
    if (error instanceof Unreachable) throw new Error("The console is not answering, so this may not be saved. Accept it again, or undo it.");
    if (!isAgain) keep(before);
    throw error;
  }
  keep([...before, answer]);
}

// Resolves to the pictures of the answer that it undid.
export async function undoLast() {
  const answers = sent(), { given_at, pictures } = answers.pop();
  await insist("undo", { given_at });
  keep(answers);
  return pictures;
}

// Brings a picture's labels up to date. One that has gone is left as it is.
export async function refresh(picture) {
  picture.labels = (await ask("picture", { key: picture.key }).catch(() => picture)).labels;
}

async function insist(name, body) {
  for (let tries = 1; ; tries += 1) {
    try {
      return await tell(name, body, { signal: AbortSignal.timeout(PATIENCE_MS) });
    } catch (error) {
      if (!(error instanceof Unreachable) || tries === TRIES) throw error;
    }
    await sleep(300);
  }
}
