// What the browser remembers of how a project is worked on: the class in use, the order, the size of the brush.

import { $ } from "./dom.js";
import { connection } from "./server.js";

const keyOf = (name) => `foveal-preference/1/${connection.project}/${name}`;

export const recall = (name) => JSON.parse(localStorage.getItem(keyOf(name)));

export const remember = (name, value) => localStorage.setItem(keyOf(name), JSON.stringify(value));

// The control with this id keeps its value. `use` is given that value now, and whenever it changes.
export function bindControl(id, use) {
  $(id).value = recall(id) ?? $(id).value;
  $(id).addEventListener("input", () => {
    use($(id).value);
    remember(id, $(id).value);
  });
  use($(id).value);
}

// Moves a slider as a drag would.
export function nudge(id, by) {
  $(id).valueAsNumber += by;
  $(id).dispatchEvent(new Event("input"));
}
