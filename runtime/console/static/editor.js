// One picture with a row of classes for each attribute. The rows are built once, so no button ever moves.

import { SEEN_MS, holding, likeliest, whoGave } from "./answers.js";
import { className, make, percent, showPicture, sleep } from "./page.js";

export class Editor {
  picture = null;
  choices = new Map(); // class by attribute; null is "cannot tell"
  touched = new Set();
  isVisible = false;
  hasBeenSeen = false;
  #attributes = [];
  #rows = [];
  #row = 0;
  #showing = 0;

  // `mainButton` takes the focus after each choice, so that Enter then accepts.
  constructor(root, mainButton, onChange) {
    Object.assign(this, { root, mainButton, onChange });
  }

  setAttributes(attributes) {
    if (JSON.stringify(attributes) === JSON.stringify(this.#attributes)) return;
    this.#attributes = structuredClone(attributes);
    this.#build();
  }

  async show(picture, chosenBefore = {}) {
    const showing = ++this.#showing, frame = this.root.querySelector(".frame");
    Object.assign(this, { picture, isVisible: false, hasBeenSeen: false });
    this.#row = 0;
    this.touched = new Set(Object.keys(chosenBefore));
    this.choices = new Map([...this.#startingChoices(), ...Object.entries(chosenBefore)]);
    this.#draw();
    if (!picture) return frame.replaceChildren();
    if (!(await showPicture(frame, picture.key, 896)) || showing !== this.#showing) return;
    this.isVisible = true;
    await sleep(SEEN_MS);
    if (showing !== this.#showing) return;
    this.hasBeenSeen = true;
    this.#draw();
  }

  actionFor(key) {
    const attribute = this.#attributes[this.#row];
    const choose = (name) => name === undefined || this.#choose(this.#row, name, true);
    if (/^[1-9]$/.test(key)) return () => choose(attribute.classes[key - 1]);
    return { x: () => choose(null), arrowup: () => this.#move(-1), arrowdown: () => this.#move(1) }[key];
  }

  *#startingChoices() {
    const labels = this.picture ? holding(this.picture) : new Map();
    for (const { name, classes } of this.picture ? this.#attributes : []) {
      const given = labels.get(name)?.classes[name], [guess] = likeliest(this.#guess(name));
      if (given === null || classes.includes(given)) yield [name, given];
      else if (guess && given === undefined) yield [name, guess];
    }
  }

  #guess(attribute) {
    return new Map(Object.entries(this.picture?.guess ?? {})).get(attribute) ?? {};
  }

  #choose(row, name, movesFocus) {
    if (!this.isVisible) return;
    this.choices.set(this.#attributes[row].name, name);
    this.touched.add(this.#attributes[row].name);
    this.#row = row;
    if (movesFocus) this.mainButton.focus({ preventScroll: true });
    this.#move(1, false);
  }

  #move(by, scrolls = true) {
    this.#row = (this.#row + by + this.#rows.length) % this.#rows.length;
    if (scrolls) this.#rows[this.#row].node.scrollIntoView({ block: "nearest" });
    this.#draw();
  }

  #build() {
    this.#rows = this.#attributes.map((attribute, row) => {
      const button = (name, key) => {
        const onclick = (event) => this.#choose(row, name, event.detail > 0);
        return [name, make("button", { onclick }, key ? make("kbd", {}, key) : "", ` ${className(name)}`)];
      };
      const buttons = new Map([...attribute.classes.map((name, index) => button(name, index < 9 && `${index + 1}`)), button(null, "X")]);
      const whose = make("span"), more = attribute.takes_new_classes ? this.#newClassField(attribute, row) : "";
      const choices = make("div", { className: "choices", role: "group", ariaLabel: attribute.name }, ...buttons.values(), more);
      return { node: make("div", { className: "attribute" }, make("h3", {}, attribute.name, whose), choices), buttons, whose };
    });
    this.root.querySelector(".attributes").replaceChildren(...this.#rows.map(({ node }) => node));
  }

  #newClassField(attribute, row) {
    const onchange = ({ target }) => {
      const name = target.value.trim();
      if (!name) return;
      if (!attribute.classes.includes(name)) attribute.classes.push(name);
      setTimeout(() => (this.#build(), this.#choose(row, name, true))); // once the key that ended the name is over
    };
    return make("input", { placeholder: "a new class", ariaLabel: `A new class of ${attribute.name}`, size: 12, onchange });
  }

  #draw() {
    const labels = this.picture ? holding(this.picture) : new Map();
    this.#attributes.forEach(({ name: attribute }, row) => {
      const { node, buttons, whose } = this.#rows[row], label = labels.get(attribute), isOwn = this.touched.has(attribute);
      const isGuess = !isOwn && !label && this.choices.has(attribute), probs = new Map(Object.entries(this.#guess(attribute)));
      node.classList.toggle("chosen", row === this.#row);
      node.classList.toggle("guessed", isGuess);
      whose.className = label ? "" : "quiet";
      whose.textContent = label
        ? `labelled ${className(label.classes[attribute])} by ${whoGave(label)}`
        : isOwn ? "your choice" : isGuess ? `the model's guess, ${percent(probs.get(this.choices.get(attribute)))}` : "";
      for (const [name, button] of buttons) button.ariaPressed = String(this.choices.get(attribute) === name);
    });
    this.onChange();
  }
}
