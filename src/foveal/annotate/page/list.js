// The list of images. Only the rows in sight exist, so its length costs nothing.

import { $, counted, element } from "./dom.js";
import { address, isTransient, request } from "./server.js";

const ROW = 56;

export class ImageList {
  current = null;
  #rows = new Map();

  constructor({ names, marks, broken }, open) {
    Object.assign(this, { names, open, marks: new Map(Object.entries(marks)), broken: new Map(Object.entries(broken)) });
    $("images").onscroll = () => this.render();
    $("search").oninput = $("filter").onchange = () => this.#filter();
    new ResizeObserver(() => this.render()).observe($("images"));
    this.#filter();
  }

  #filter() {
    const [words, wanted] = [$("search").value.toLowerCase(), $("filter").value];
    const fits = (name) => wanted === "all" || (wanted === "done") === Boolean(this.marks.get(name)?.done);
    this.shown = this.names.filter((name) => fits(name) && name.toLowerCase().includes(words));
    $("image-rows").style.height = `${this.shown.length * ROW}px`;
    this.render();
  }

  neighbour(step) { return this.shown[this.shown.indexOf(this.current) + step]; }

  goTo(name) {
    this.current = name;
    const [top, list] = [this.shown.indexOf(name) * ROW, $("images")];
    if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + ROW - list.clientHeight));
    this.render();
  }

  follow({ name, content: { objects, done } }) {
    const accepted = objects.filter((each) => each.accepted).length;
    this.marks.set(name, { done, accepted, pending: objects.length - accepted });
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
    const done = [...this.marks.values()].filter((mark) => mark.done).length;
    $("progress").value = done / this.names.length;
    $("tally").textContent = `${done.toLocaleString("en")} of ${counted(this.names.length, "image")} done`;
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
    const facts = [accepted && counted(accepted, "object"), pending && `${pending} to accept`].filter(Boolean);
    row.className = ["image", name === this.current && "current", cause ? "broken" : done && "done"].filter(Boolean).join(" ");
    row.title = cause ?? name;
    row.style.top = `${position * ROW}px`;
    row.querySelector("small").textContent = cause ? "cannot be read" : facts.join(", ") || name.split("/").slice(0, -1).join("/");
  }
}
