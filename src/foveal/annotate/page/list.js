// The list of images, in the order in which A and D go through them. Only the rows in sight exist, so its length costs nothing.

import { $, coalesced, counted, element } from "./dom.js";
import { Order } from "./order.js";
import { address, isTransient, request } from "./server.js";

const ROW = 56;

export class ImageList {
  current = null;
  #rows = new Map();
  #opened = new Set(); // an image stays in the filter that it was opened in, so that A finds it again

  constructor(names, store, noun, open) {
    Object.assign(this, { names, noun, open, marks: store.marks, broken: store.broken });
    this.order = new Order(names, store, () => this.#filter());
    $("images").onscroll = () => this.render();
    $("search").oninput = $("filter").onchange = () => {
      this.#opened.clear();
      this.#filter();
    };
    $("search").onkeydown = ({ key, target }) => {
      if (key === "Enter") open(this.shown.find((name) => name.toLowerCase() === target.value.toLowerCase()) ?? this.shown[0]);
      if (key === "Enter" || key === "Escape") target.blur();
    };
    store.addEventListener("change", coalesced(() => this.render()));
    store.addEventListener("marks", () => this.#filter());
    new ResizeObserver(() => this.render()).observe($("images"));
    this.#filter();
  }

  isDone(name) { return Boolean(this.marks.get(name)?.done); }

  #filter() {
    const [words, wanted] = [$("search").value.toLowerCase(), $("filter").value];
    const fits = (name) => wanted === "all" || (wanted === "done") === this.isDone(name) || this.#opened.has(name);
    const before = this.shown?.indexOf(this.current) ?? -1;
    this.shown = this.order.arranged().filter((name) => fits(name) && name.toLowerCase().includes(words));
    $("image-rows").style.height = `${this.shown.length * ROW}px`;
    const now = this.shown.indexOf(this.current);
    if (before >= 0 && now >= 0) $("images").scrollTop += (now - before) * ROW; // the open image stays where it is on the screen
    this.render();
  }

  neighbour(step) { return this.shown[this.shown.indexOf(this.current) + step]; }

  // The next image that needs work, or else simply the next.
  nextToDo() {
    const later = this.shown.slice(this.shown.indexOf(this.current) + 1);
    return later.find((name) => !this.isDone(name) && !this.broken.has(name)) ?? later[0];
  }

  goTo(name) {
    this.current = name;
    if (this.shown.includes(name)) this.#opened.add(name);
    this.order.see(name);
    this.#filter();
    const [top, list] = [this.shown.indexOf(name) * ROW, $("images")];
    if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + 4 * ROW - list.clientHeight)); // with what comes next in sight
    this.render();
  }

  markBroken(name, cause) {
    if (cause) this.broken.set(name, cause);
    else this.broken.delete(name);
    this.render();
  }

  render() {
    const first = Math.floor($("images").scrollTop / ROW);
    const inSight = this.shown.slice(first, first + Math.ceil($("images").clientHeight / ROW) + 1);
    for (const [name, row] of this.#rows) {
      if (inSight.includes(name)) continue;
      row.remove();
      this.#rows.delete(name);
    }
    inSight.forEach((name, at) => this.#update(this.#rows.get(name) ?? this.#make(name), name, first + at));
  }

  #make(name) {
    const thumbnail = element("img", { alt: "", onerror: () => this.#diagnose(name) });
    const text = element("div", {}, element("span", { className: "name" }, element("bdi", {}, name.split("/").at(-1))), element("small"));
    const row = element("div", { onclick: () => this.open(name) }, thumbnail, text);
    // Rows that are scrolled past at once ask for nothing.
    setTimeout(() => row.isConnected && (thumbnail.src = address("image", { name, side: 128 })), 120);
    $("image-rows").append(row);
    this.#rows.set(name, row);
    return row;
  }

  async #diagnose(name) {
    try {
      await request("GET", "image", { name, side: 128 });
    } catch (error) {
      if (!isTransient(error)) this.markBroken(name, error.message); // the page shows a lost server itself
    }
  }

  #update(row, name, position) {
    const [{ done, accepted, pending } = {}, cause] = [this.marks.get(name), this.broken.get(name)];
    const facts = [accepted && counted(accepted, this.noun), pending && `${pending} to accept`].filter(Boolean);
    row.className = ["image", name === this.current && "current", cause ? "broken" : done ? "done" : pending && "pending"].filter(Boolean).join(" ");
    row.title = cause ?? name;
    row.style.top = `${position * ROW}px`;
    row.querySelector("small").textContent = cause ? "cannot be read" : facts.join(", ") || name.split("/").slice(0, -1).join("/");
  }
}
