// Which pictures make the grid's next page. These are pure rules.

import { holding, likeliest } from "./answers.js";

export const PAGE = 30;

// The teacher's label does not count, since a person can do better.
export const lacks = (picture, attribute) => (holding(picture).get(attribute)?.by ?? "teacher") === "teacher";

// `ruledOut` gives the classes that a picture has been marked an exception to. Each picture stands under its likeliest
// class that is left, and the class with the most pictures comes first, the surest first.
export function nextPage(pictures, { name: attribute, classes }, ruledOut) {
  const byClass = new Map();
  for (const picture of pictures.filter((one) => lacks(one, attribute))) {
    const probs = new Map(Object.entries(picture.guess)).get(attribute) ?? {};
    const name = [...likeliest(probs), ...classes].find((one) => classes.includes(one) && !ruledOut(picture).has(one));
    if (name) byClass.set(name, [...(byClass.get(name) ?? []), { picture, sureness: probs[name] ?? 0 }]);
  }
  const [name, found] = [...byClass].sort(([, a], [, b]) => b.length - a.length)[0] ?? [];
  const surest = found?.sort((a, b) => b.sureness - a.sureness).slice(0, PAGE);
  return name ? { attribute, name, pictures: surest.map(({ picture }) => picture) } : null;
}
