// Elements, toasts and keys. Users' text enters the page only as a text node, never as markup.

const MOST_TOASTS = 3;

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function toast(message, seconds = 6) {
  const note = element("div", { textContent: message });
  const others = [...$("toasts").children].filter((each) => each.textContent !== message);
  $("toasts").replaceChildren(...[...others, note].slice(-MOST_TOASTS));
  setTimeout(() => note.remove(), seconds * 1000);
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Browsers withhold randomUUID from plain HTTP on another machine.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((each) => each.toString(36)).join("");

export const announce = (target, kind = "change", detail = null) => target.dispatchEvent(new CustomEvent(kind, { detail }));

// Gives a function that runs `action` once, however often one piece of work calls it.
export function coalesced(action) {
  let due = null;
  return () => void (due ??= Promise.resolve().then(() => {
    due = null;
    action();
  }));
}

// `table` has rows of [keys, what they do, action, the id of a button that does the same], and `mouse` of [gesture, what it does].
// Both also give the list of keys. An action is given the position of the key and its event, and is run through `perform`.
export function bindKeys(table, mouse, perform) {
  const shown = (keys) => (keys.length > 4 ? `${keys[0]} … ${keys.at(-1)}` : keys.join("  "));
  const rows = [...table.filter(([, meaning]) => meaning).map(([keys, meaning]) => [shown(keys), meaning]), ...mouse];
  $("key-list").replaceChildren(...rows.map(([dt, dd]) => element("div", {}, element("dt", {}, dt), element("dd", {}, dd))));
  for (const [, , action, button] of table) if (button) $(button).onclick = (event) => perform(action, 0, event);

  addEventListener("keydown", (event) => {
    if (isForThePage(event)) return;
    for (const name of namesOf(event)) {
      const row = table.find(([keys]) => keys.includes(name));
      if (!row) continue;
      event.preventDefault();
      return perform(row[2], row[0].indexOf(name), event);
    }
  });
}

// Whether a key is meant for the control that has the focus, and is no shortcut.
export function isForThePage({ target, key }) {
  const isTyping = target.matches("textarea, input:not([type=range], [type=color], [type=checkbox])");
  const worksControl = target.matches("button, select, input, summary") && /^(Tab|Enter| |Arrow.*|Home|End)$/.test(key);
  const isLeftBehind = target.closest("dialog:not([open])"); // a closed dialog keeps the focus until the next frame
  return (!isLeftBehind && (isTyping || worksControl)) || Boolean(document.querySelector("dialog[open]"));
}

// A key is known by what it types, and a digit's key also by its digit, whatever the layout makes of Shift.
function namesOf({ key = "", code = "", ctrlKey, metaKey, shiftKey, altKey }) {
  const named = (name, shift) => [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shift && "Shift", name].filter(Boolean).join("+");
  const isSymbol = key.length === 1 && key !== " " && key.toUpperCase() === key.toLowerCase(); // Shift is part of typing it
  const typed = named(key === " " ? "Space" : key.length === 1 ? key.toUpperCase() : key, shiftKey && !isSymbol);
  const altGr = isSymbol && altKey ? [key] : []; // many layouts type [ and ] with it
  return [typed, ...altGr, ...(code.startsWith("Digit") ? [named(code.at(-1), shiftKey)] : [])];
}
