// Elements, toasts and keys. Users' text enters the page only as a text node, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function toast(message, seconds = 6) {
  const note = element("div", { textContent: message });
  $("toasts").append(note);
  setTimeout(() => note.remove(), seconds * 1000);
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Browsers withhold randomUUID from plain HTTP on another machine.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((each) => each.toString(36)).join("");

const MOUSE = [
  ["drag a vertex", "Move it; it turns yellow, and Redraw keeps it"],
  ["click an edge", "Add a vertex"],
  ["right-click a vertex", "Delete it (or Alt+click)"],
  ["wheel", "Zoom"],
  ["Space+drag", "Pan (or drag with the right or middle button)"],
];

// `table` has rows of [keys, what they do, action, the id of a button that does the same], and also gives the list of keys.
// An action is given the position of the key that was pressed, and is run through `perform`.
export function bindKeys(table, perform) {
  const shown = (keys) => (keys.length > 3 ? `${keys[0]} … ${keys.at(-1)}` : keys.join("  "));
  const rows = [...table.map(([keys, meaning]) => [shown(keys), meaning]), ...MOUSE];
  $("key-list").replaceChildren(...rows.flatMap(([dt, dd]) => [element("dt", {}, dt), element("dd", {}, dd)]));
  for (const [, , action, button] of table) if (button) $(button).onclick = () => perform(action);

  addEventListener("keydown", (event) => {
    if (isForThePage(event)) return;
    const name = nameOf(event);
    const row = table.find(([keys]) => keys.includes(name));
    if (!row) return;
    event.preventDefault();
    perform(row[2], row[0].indexOf(name));
  });
}

export function isForThePage({ target, key }) {
  const isTyping = target.matches("select, input:not([type=range], [type=color])");
  const pressesButton = target.matches("button") && (key === "Enter" || key === " ");
  return isTyping || pressesButton || Boolean(document.querySelector("dialog[open]"));
}

function nameOf({ key, ctrlKey, metaKey, shiftKey, altKey }) {
  const isSymbol = key.length === 1 && key.toUpperCase() === key.toLowerCase(); // Shift is part of typing it
  const modifiers = [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shiftKey && !isSymbol && "Shift"];
  return [...modifiers.filter(Boolean), key.length === 1 ? key.toUpperCase() : key].join("+");
}
