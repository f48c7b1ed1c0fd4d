// The Grid tab: a page of pictures that the model puts in one class.

import { SEEN_MS, canUndo, holding, refresh, send, undoLast } from "./answers.js";
import { byId, className, counted, enable, isShown, make, onKeys, onPress, oneAtATime, redraw, showPicture, sleep } from "./page.js";
import { lacks, nextPage } from "./pages.js";
import { ask } from "./server.js";

const exceptions = new Map(); // by picture and attribute, the classes that it is not
const work = oneAtATime(draw);
const acceptedPages = [];
let attributes = [], pictures = [], chosen = null, page = null, tiles = [];
let isSearching = false, hasLoaded = false;

// A tile counts as seen once most of it has been on the screen, above the buttons.
const watcher = new IntersectionObserver(
  (entries) => {
    const arrived = entries.filter(({ intersectionRatio }) => intersectionRatio >= 0.5);
    sleep(hasLoaded ? SEEN_MS : 0).then(() => (arrived.forEach(({ target }) => (target.wasSeen = true)), draw()));
  },
  { threshold: 0.5, rootMargin: "0px 0px -50px" },
);

function ruledOut(picture, attribute) {
  const key = `${picture.key} ${attribute}`;
  return exceptions.get(key) ?? exceptions.set(key, new Set()).get(key);
}

const isMarked = (tile) => tile.ariaPressed === "true";
const accepted = () => tiles.filter((tile) => tile.isWhole && !isMarked(tile));
const firstUnseen = () => accepted().find((tile) => !tile.wasSeen);
const focusAccept = () => byId("grid-accept").focus({ preventScroll: true });

export async function openGrid() {
  focusAccept();
  await work(async () => {
    exceptions.clear();
    [pictures, isSearching] = [[], true];
    turnPage();
    try {
      [attributes, pictures] = await Promise.all([ask("attributes"), ask("questions")]);
    } finally {
      isSearching = false;
    }
    turnPage();
  });
}

// It goes on with the chosen attribute, and then with the others.
async function turnPage() {
  const inTurn = [...attributes.filter(({ name }) => name === chosen), ...attributes];
  const pageOf = (attribute) => nextPage(pictures, attribute, (picture) => ruledOut(picture, attribute.name));
  const shown = (page = inTurn.map(pageOf).find(Boolean) ?? null);
  chosen = page?.attribute ?? chosen;
  hasLoaded = false;
  if (byId("grid-tiles").contains(document.activeElement)) focusAccept();
  watcher.disconnect();
  tiles = page?.pictures.map(tile) ?? [];
  byId("grid-tiles").replaceChildren(...tiles);
  scrollTo(0, 0);
  draw();
  await Promise.all(tiles.map((one) => one.loading));
  await sleep(SEEN_MS);
  if (page === shown) hasLoaded = true;
  draw();
}

function tile(picture) {
  const frame = make("span", { className: "frame" }), teachers = holding(picture).get(page.attribute);
  const onclick = (event) => {
    node.ariaPressed = String(!isMarked(node));
    if (event.detail) focusAccept(); // so that Enter accepts after a click
    draw();
  };
  const node = make("button", { className: "tile", ariaPressed: "false", ariaLabel: `Not ${page.name}`, picture, onclick }, frame);
  node.append(teachers ? make("span", {}, `the teacher says ${className(teachers.classes[page.attribute])}`) : "");
  node.append(make("span", { className: "exception" }, `not ${page.name}`));
  node.loading = showPicture(frame, picture.key, 320).then((isWhole) => (node.isWhole = isWhole) && watcher.observe(node));
  return node;
}

async function accept() {
  if (firstUnseen()) return firstUnseen().scrollIntoView({ block: "start" });
  const { attribute, name } = page, classes = { [attribute]: name }, given = accepted().map(({ picture }) => picture);
  const marked = tiles.filter(isMarked).map(({ picture }) => picture), lost = tiles.filter((one) => !one.isWhole);
  for (const picture of marked) ruledOut(picture, attribute).add(name);
  try {
    if (given.length) await send(given.map((picture) => [picture, classes]));
  } catch (error) {
    await Promise.all(given.map(refresh));
    if (!given.every((picture) => lacks(picture, attribute))) turnPage();
    else for (const picture of marked) ruledOut(picture, attribute).delete(name);
    throw error;
  }
  for (const picture of given) picture.labels.push({ classes, origin: "console", by: "person" });
  pictures = pictures.filter((picture) => !lost.some((one) => one.picture === picture));
  if (given.length) acceptedPages.push({ ...page, marked });
  turnPage();
}

function skip() {
  const { classes } = attributes.find(({ name }) => name === page.attribute);
  for (const picture of page.pictures) for (const name of classes) ruledOut(picture, page.attribute).add(name);
  turnPage();
}

async function undo() {
  const undone = await undoLast(), [[attribute, name]] = Object.entries(undone[0].classes);
  const again = undone.map(({ key }) => pictures.find((picture) => picture.key === key) ?? { key, labels: [], guess: { [attribute]: { [name]: 1 } } });
  await Promise.all(again.map(refresh));
  pictures = [...new Set([...again, ...pictures])];
  const last = acceptedPages.pop();
  for (const picture of last?.marked ?? []) ruledOut(picture, last.attribute).delete(last.name);
  chosen = attribute;
  turnPage();
}

function invert() {
  for (const one of tiles) one.ariaPressed = String(!isMarked(one));
  draw();
}

function moveFocus(key) {
  const columns = tiles.filter((one) => one.offsetTop === tiles[0].offsetTop).length, at = tiles.indexOf(document.activeElement);
  const step = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns }[key];
  tiles[at < 0 ? 0 : at + step]?.focus();
}

function draw() {
  const left = attributes.map(({ name }) => [name, pictures.filter((picture) => lacks(picture, name)).length]);
  redraw(byId("grid-attribute"), left, () => left.map(([name, count]) => make("option", { value: name }, `${name}: ${count} to go`)));
  byId("grid-attribute").value = chosen;
  byId("grid-attribute").hidden = !pictures.length;
  const idle = isSearching ? "Choosing the pictures most worth labelling…" : "There are no more pages.";
  byId("grid-title").textContent = page ? `The model's guess: ${page.attribute} is ${page.name}` : idle;
  byId("grid-help").hidden = !page;
  byId("grid-more").hidden = Boolean(page) || isSearching;
  const count = hasLoaded ? accepted().length : tiles.filter((one) => !isMarked(one)).length;
  const offer = !page ? "Accept " : hasLoaded && firstUnseen() ? "Show the rest " : `Accept ${counted(count, "picture")} as ${page.name} `;
  redraw(byId("grid-accept"), offer, () => [offer, make("kbd", {}, "A")]);
  enable(byId("grid-accept"), page && hasLoaded && !work.isBusy);
  for (const id of ["grid-invert", "grid-skip"]) enable(byId(id), page && !work.isBusy);
  enable(byId("grid-undo"), !work.isBusy && canUndo());
}

const BUTTONS = { enter: "grid-accept", a: "grid-accept", i: "grid-invert", s: "grid-skip", z: "grid-undo" };

onKeys(() => isShown("grid"), (key) => (key.startsWith("arrow") ? () => moveFocus(key) : BUTTONS[key] && (() => byId(BUTTONS[key]).click())));
byId("grid-attribute").onchange = ({ target }) => ((chosen = target.value), turnPage());
onPress("grid-accept", () => work(accept));
onPress("grid-invert", invert);
onPress("grid-skip", skip);
onPress("grid-undo", () => work(undo));
onPress("grid-more", openGrid);
