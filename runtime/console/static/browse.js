// The Browse tab: labels by batch, origin and class. The search is in the address, so that it can be linked to.

import { thisInstant } from "./answers.js";
import { labelledTile } from "./correction.js";
import { attempt, byId, className, counted, enable, make, onPress, redraw, sentence } from "./page.js";
import { about, ask, tell } from "./server.js";

const PAGE = 48;
let found = null, lastCorrection = null, loads = 0;

const search = () => Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));

function goTo(changes) {
  const terms = Object.entries({ ...search(), offset: "", ...changes }).filter(([, value]) => value);
  location.hash = `browse?${new URLSearchParams(terms)}`;
}

export const openBrowse = () => attempt(load);

async function load() {
  const wanted = search(), number = ++loads;
  found = null;
  const [result, attributes, status] = await Promise.all([ask("browse", wanted), ask("attributes"), about.vehicle && ask("status")]);
  if (number !== loads) return;
  found = result;
  drawSearch(wanted, attributes);
  drawActions(wanted, status?.update?.set_aside.find(({ batch }) => `${batch}` === wanted.batch));
  redraw(byId("found-tiles"), found.pictures, () => found.pictures.map((picture) => labelledTile(picture, load)));
}

function offer(id, options, value = "") {
  const all = options.some(([one]) => one === value) || !value ? options : [...options, [value, `${value} (0)`]];
  redraw(byId(id), all, () => all.map(([one, text]) => make("option", { value: one }, text)));
  if (all.some(([one]) => one === value)) byId(id).value = value;
}

function drawSearch({ batch, origin, attribute, name }, attributes) {
  const every = ["", "all"], classes = Object.entries(found.classes).flatMap(([its, counts]) =>
    Object.entries(counts).sort().map(([one, count]) => [`${its}=${one}`, `${its}: ${one} (${count})`]),
  );
  offer("by-batch", [every, ...found.batches.map(({ id, source, pictures }) => [`${id}`, `${id}: ${source} (${pictures})`])], batch);
  offer("by-origin", [every, ...Object.entries(found.origins).map(([one, count]) => [one, `${one} (${count})`])], origin);
  offer("by-class", [every, ...classes], attribute && `${attribute}=${name}`);
  byId("by-batch").parentNode.hidden = !about.vehicle;
  const others = attributes.find((one) => one.name === attribute)?.classes.filter((one) => one !== name) ?? [];
  offer("to-class", [["", className(null)], ...others.map((one) => [one, one])]);
}

function drawActions({ batch, origin, attribute, offset = 0 }, setAside) {
  const first = Number(offset), part = found.total > PAGE ? `${first + 1} to ${first + found.pictures.length} of ` : "";
  byId("found").textContent = found.total ? `${part}${counted(found.total, "picture")}. Choose one to correct it.` : "No such label.";
  byId("withdraw-all").hidden = !found.total || Boolean(attribute) || !(batch || origin);
  byId("correcting").hidden = !found.total || !attribute;
  byId("browse-undo").hidden = !lastCorrection;
  byId("set-aside").hidden = !setAside;
  byId("set-aside").firstChild.replaceChildren(...sentence(`updates pass over this batch: ${setAside?.reason}.`));
  byId("newer").parentNode.hidden = found.total <= PAGE && !first;
  enable(byId("newer"), first > 0);
  enable(byId("older"), first + PAGE < found.total);
}

// The server refuses it unless the search still finds what was shown.
function sweep(more) {
  const { batch, offset, ...terms } = search();
  return { search: { ...terms, batch: batch ? Number(batch) : null }, digest: found.digest, given_at: thisInstant(), ...more };
}

function change(action) {
  if (!found) return;
  byId("by-class").focus(); // since the button that was pressed may go
  attempt(() => action().finally(load));
}

byId("by-batch").onchange = ({ target }) => goTo({ batch: target.value });
byId("by-origin").onchange = ({ target }) => goTo({ origin: target.value });
byId("by-class").onchange = ({ target }) => goTo({ attribute: target.value.split("=")[0], name: target.value.split("=")[1] });
onPress("newer", () => goTo({ offset: Math.max(Number(search().offset) - PAGE, 0) }));
onPress("older", () => goTo({ offset: Number(search().offset ?? 0) + PAGE }));
onPress("put-back", () => change(() => tell("put_back", { batch: Number(search().batch) })));
onPress("withdraw-all", () => {
  if (confirm(`Withdraw these labels from ${counted(found?.total, "picture")}? That cannot be undone.`)) change(() => tell("withdraw_all", sweep()));
});
onPress("correct-all", () =>
  change(() => {
    const correction = sweep({ to: byId("to-class").value || null });
    lastCorrection = correction.given_at;
    return tell("correct_all", correction);
  }),
);
onPress("browse-undo", () => change(() => tell("undo", { given_at: lastCorrection }).then(() => (lastCorrection = null))));
