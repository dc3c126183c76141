// Users' text enters the page only through `textContent`, here.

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

// Not randomUUID, which browsers withhold from plain HTTP on another machine.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((each) => each.toString(36)).join("");
