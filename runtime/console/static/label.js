import { ask, attempt, byId, make, percent, tell } from "./page.js";

let questions = null, at = 0, chosen = 0, searching = false;
let steps = Promise.resolve();

// Keys may come faster than answers are saved. Each step waits for the one before.
const step = (action) => (steps = steps.then(() => attempt("label", action)).then(draw));

export function openLabelling() {
  if (!questions?.length) step(search);
}

async function search() {
  searching = true;
  draw();
  try {
    questions = await ask("questions");
  } finally {
    searching = false;
  }
  at = chosen = 0;
  for (const question of questions) {
    question.answer = {};
    for (const [attribute, probs] of Object.entries(question.probs)) {
      const known = Object.hasOwn(question.labels, attribute) && question.labels[attribute];
      question.answer[attribute] = known || Object.keys(probs).reduce((a, b) => (probs[b] > probs[a] ? b : a));
    }
  }
}

async function accept(skipping = false) {
  const question = questions?.[at];
  if (!question) return;
  await tell("answer", { id: question.id, labels: skipping ? {} : question.answer });
  at += 1;
  chosen = 0;
}

async function undo() {
  if (at === 0) return;
  await tell("undo", { id: questions[at - 1].id });
  at -= 1;
  chosen = 0;
}

function move(by) {
  const count = Object.keys(questions?.[at]?.probs ?? {}).length || 1;
  chosen = (chosen + by + count) % count;
}

// Gives the chosen attribute its class of that index, or none, and goes on to the next attribute.
function choose(index) {
  const [attribute, probs] = Object.entries(questions?.[at]?.probs ?? {})[chosen] ?? [];
  const label = index === null ? null : Object.keys(probs ?? {})[index];
  if (!attribute || label === undefined) return;
  questions[at].answer[attribute] = label;
  move(1);
}

function draw() {
  const question = searching ? undefined : questions?.[at];
  byId("question").hidden = !question;
  byId("more").hidden = Boolean(question) || searching;
  byId("accept").disabled = byId("skip").disabled = !question;
  byId("undo").disabled = at === 0;
  byId("attributes").replaceChildren(...Object.entries(question?.probs ?? {}).map((entry, row) => choices(question, row, ...entry)));
  if (question) {
    const source = `api/picture?id=${question.id}`;
    if (byId("question").getAttribute("src") !== source) byId("question").src = source;
    byId("progress").textContent = `${at + 1} of ${questions.length}`;
  } else if (searching) byId("progress").textContent = "Choosing the frames most worth labelling…";
  else byId("progress").textContent = at ? `All ${at} are done.` : "There is nothing to label.";
}

function choices(question, row, attribute, probs) {
  const button = (index, label, key, ...text) => {
    const onclick = () => step(() => ((chosen = row), choose(index)));
    const shortcut = key ? [make("kbd", {}, key), " "] : [];
    return make("button", { ariaPressed: question.answer[attribute] === label, onclick }, ...shortcut, ...text);
  };
  const classes = Object.entries(probs).map(([label, p], index) =>
    button(index, label, index < 9 && `${index + 1}`, label, p >= 0.05 ? make("small", {}, ` ${percent(p)}`) : ""),
  );
  return make(
    "div",
    { className: row === chosen ? "attribute chosen" : "attribute" },
    make("h2", {}, attribute),
    make("div", { className: "choices" }, ...classes, button(null, null, "X", "cannot tell")),
  );
}

const KEYS = {
  enter: () => accept(),
  s: () => accept(true),
  z: undo,
  x: () => choose(null),
  arrowup: () => move(-1),
  arrowdown: () => move(1),
};

addEventListener("keydown", (event) => {
  const action = /^[1-9]$/.test(event.key) ? () => choose(event.key - 1) : KEYS[event.key.toLowerCase()];
  if (!action || byId("label").hidden || searching || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat) step(action); // a held key must not accept guesses that nobody saw
});
byId("accept").onclick = () => step(KEYS.enter);
byId("skip").onclick = () => step(KEYS.s);
byId("undo").onclick = () => step(undo);
byId("more").onclick = () => step(search);
