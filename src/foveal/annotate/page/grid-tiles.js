// The tiles of one screen, and which of them are selected. It fires "change".

import { announce, element } from "./dom.js";
import { address, connection, isTransient, request } from "./server.js";

const DRAG = 5; // a press that moves fewer CSS pixels than this is a click
const DOUBTFUL = 0.6; // a guess with less confidence is flagged, so that the eye goes to it first
const ENLARGED_SIDE = 2048;

// One image, with its labels or guesses below it.
class Tile {
  constructor(name, side, { store, classes }, changed) {
    Object.assign(this, { name, side, store, classes, changed });
    this.picture = element("img", { alt: "", draggable: false, onerror: () => this.#diagnose() });
    this.caption = element("div", { className: "caption" });
    this.element = element("div", { className: "tile", role: "option" }, this.picture, this.caption);
    this.element.dataset.name = name;
    this.load();
  }

  load() { this.picture.src = address("image", { name: this.name, side: this.side }); }

  get isSeen() { return this.picture.complete && this.picture.naturalWidth > 0; }

  async #diagnose() {
    try {
      await request("GET", "image", { name: this.name, side: this.side });
    } catch (error) {
      if (isTransient(error)) return; // the page shows a lost server itself
      this.store.broken.set(this.name, error.message);
      this.changed();
    }
  }

  render(isSkipped) {
    const cause = this.store.broken.get(this.name);
    const { objects = [], done } = this.store.peek(this.name)?.content ?? {};
    const state = cause ? "broken" : done ? "done" : isSkipped ? "skipped" : objects.length ? "guessed" : "open";
    const classes = objects.map((each) => this.classes.of(each.class));
    const words = classes.map(({ name }) => name).join(" + ");
    const scores = objects.filter((each) => "score" in each).map(({ score }) => score);
    const score = state === "guessed" && scores.length ? Math.min(...scores) : null;
    const text = { broken: "cannot be read", done: words || "no class", skipped: "skipped", guessed: `${words}?`, open: this.name.split("/").at(-1) }[state];
    const remark = state === "done" ? "✓" : score === null ? "" : `${Math.floor(score * 100)}%`;
    this.element.dataset.state = state;
    this.element.style.setProperty("--class", classes[0]?.colour ?? "var(--faint)");
    this.element.classList.toggle("doubtful", score !== null && score < DOUBTFUL);
    this.element.title = cause ?? [this.name, words].filter(Boolean).join("\n");
    if (this.caption.textContent !== text + remark) this.caption.replaceChildren(element("span", {}, text), element("b", {}, remark));
  }
}

export class Tiles extends EventTarget {
  names = [];
  selected = new Set();
  cursor = null; // the image that keys act on while none is selected
  isEnlarged = false;
  #anchor = null; // where a range starts
  #tiles = new Map();
  #enlarged = null;
  #drag = null;

  constructor(app, isSkipped) {
    super();
    Object.assign(this, { app, isSkipped });
    this.list = element("div", { id: "tiles", role: "listbox", ariaLabel: "Images", ariaMultiSelectable: true });
    this.band = element("div", { id: "band", hidden: true });
    this.large = element("div", { id: "enlarged", hidden: true });
    this.element = element("div", { id: "screen" }, this.list, this.band, this.large);
    this.list.onpointerdown = (event) => this.#press(event);
    this.list.onpointermove = (event) => this.#stretch(event);
    this.list.onlostpointercapture = () => this.#endDrag();
    this.list.ondblclick = ({ shiftKey, ctrlKey, metaKey }) => !(shiftKey || ctrlKey || metaKey) && this.selected.size && this.enlarge(true);
    this.large.ondblclick = () => this.names.length > 1 && this.enlarge(false);
    connection.addEventListener("change", () => {
      for (const tile of [...this.#tiles.values(), this.#enlarged]) if (!connection.problem && tile && !tile.isSeen) tile.load();
    });
  }

  show(names, { columns, rows, side }) {
    this.#endDrag();
    this.#tiles = new Map(names.map((name) => [name, this.#tile(name, side)]));
    this.list.replaceChildren(...[...this.#tiles.values()].map((tile) => tile.element));
    this.list.style.gridTemplate = `repeat(${Math.max(rows, Math.ceil(names.length / columns))}, minmax(0, 1fr)) / repeat(${columns}, minmax(0, 1fr))`;
    Object.assign(this, { names, columns });
    this.select([], names[0]);
  }

  #tile(name, side) { return new Tile(name, side, this.app, () => announce(this)); }

  // The images that a key acts on. While one is enlarged, the others are out of sight and are left alone.
  get targets() {
    const names = this.selected.size && !this.isEnlarged ? this.names.filter((name) => this.selected.has(name)) : [this.cursor];
    return names.filter((name) => name && !this.app.store.broken.has(name));
  }

  // Whether the image's picture has loaded.
  isSeen(name) { return (this.#enlarged?.name === name && this.#enlarged.isSeen) || this.#tiles.get(name).isSeen; }

  select(names, cursor = this.cursor, anchor = cursor) {
    Object.assign(this, { selected: new Set(names), cursor: cursor ?? null });
    this.isEnlarged &&= Boolean(cursor);
    this.#anchor = anchor;
    announce(this);
  }

  #extendTo(name, kept = []) {
    const anchor = this.#anchor ?? name;
    const [from, to] = [anchor, name].map((each) => this.names.indexOf(each)).sort((a, b) => a - b);
    this.select([...kept, ...this.names.slice(from, to + 1)], name, anchor);
  }

  move(across, down, extend) {
    const name = this.names[this.cursor ? this.names.indexOf(this.cursor) + across + down * this.columns : 0];
    if (name && extend) this.#extendTo(name);
    else if (name) this.select([name], name);
  }

  enlarge(isEnlarged) {
    this.isEnlarged = isEnlarged;
    this.select(this.selected, this.cursor ?? this.names[0], this.#anchor);
  }

  #press(event) {
    if (event.button !== 0) return;
    document.activeElement.blur();
    const name = event.target.closest(".tile")?.dataset.name;
    const adds = event.ctrlKey || event.metaKey;
    this.#drag = { x: event.clientX, y: event.clientY, kept: adds || event.shiftKey ? [...this.selected] : [] };
    this.list.setPointerCapture(event.pointerId);
    if (!name) this.select(this.#drag.kept);
    else if (event.shiftKey) this.#extendTo(name, adds ? this.selected : []);
    else if (adds && this.selected.has(name)) this.select([...this.selected].filter((each) => each !== name), name);
    else this.select([...this.#drag.kept, name], name);
  }

  // A drag selects every tile that its rectangle touches.
  #stretch({ clientX, clientY }) {
    const drag = this.#drag;
    if (!drag || (this.band.hidden && Math.hypot(clientX - drag.x, clientY - drag.y) < DRAG)) return;
    const [left, right, top, bottom] = [Math.min(drag.x, clientX), Math.max(drag.x, clientX), Math.min(drag.y, clientY), Math.max(drag.y, clientY)];
    const touched = this.names.filter((name) => {
      const frame = this.#tiles.get(name).element.getBoundingClientRect();
      return frame.left < right && frame.right > left && frame.top < bottom && frame.bottom > top;
    });
    this.band.hidden = false;
    Object.assign(this.band.style, { left: `${left}px`, top: `${top}px`, width: `${right - left}px`, height: `${bottom - top}px` });
    this.select([...drag.kept, ...touched], touched.at(-1), touched[0]);
  }

  #endDrag() {
    this.#drag = null;
    this.band.hidden = true;
  }

  render() {
    for (const [name, tile] of this.#tiles) {
      tile.render(this.isSkipped(name));
      tile.element.ariaSelected = this.selected.has(name);
      tile.element.classList.toggle("cursor", name === this.cursor && !this.selected.size);
    }
    this.large.hidden = !this.isEnlarged;
    if (!this.isEnlarged) return;
    if (this.#enlarged?.name !== this.cursor) {
      this.#enlarged = this.#tile(this.cursor, ENLARGED_SIDE);
      this.large.replaceChildren(this.#enlarged.element, element("p", {}, this.cursor));
    }
    this.#enlarged.render(this.isSkipped(this.cursor));
  }
}
