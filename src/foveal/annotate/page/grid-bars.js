// The bars above and below the grid's tiles: what is listed, what a key would do now, and the buttons that do the same.

import { counted, element } from "./dom.js";

const VIEWS = { open: "To label", done: "Done", skipped: "Skipped", broken: "Cannot be read" };
const NOTHING = { done: "No image is done yet.", skipped: "No image is skipped.", broken: "Every image could be read.", found: "No file's name has that in it." };

const number = (count) => count.toLocaleString("en");
const button = (id, label, key, title) => element("button", { id, title }, element("span", {}, label), " ", element("kbd", {}, key));

export class Bars {
  constructor(grid, finder) {
    this.grid = grid;
    this.views = Object.entries(VIEWS).map(([view, label]) =>
      element("button", { id: `view-${view}`, value: view, onclick: () => grid.list(view) }, label, " ", element("small")));
    this.classFilter = element("select", { id: "class-filter", ariaLabel: "Class", onchange: () => grid.list("done") });
    this.search = element("input", { id: "grid-search", type: "search", placeholder: "Find a file", ariaLabel: "Find a file" });
    this.search.oninput = () => grid.list(this.search.value ? "found" : "open");
    this.search.onkeydown = ({ key }) => ["Enter", "Escape"].includes(key) && this.search.blur();
    this.status = element("span", { id: "grid-status" });
    this.rank = element("button", { id: "rank", className: "link", onclick: () => grid.showRanked() }, "Show like images together");
    const sizes = [["Smaller tiles", "−", -1], ["Larger tiles", "+", 1]].map(([title, sign, step]) =>
      element("button", { title, ariaLabel: title, onclick: () => grid.resize(step) }, sign));
    this.top = element("div", { className: "grid-bar top" },
      element("div", { className: "group" }, ...this.views), this.classFilter, this.rank, this.status, this.search, element("div", { className: "group" }, ...sizes));

    this.hint = element("span", { id: "grid-hint" });
    this.skip = button("skip", "Skip", "S", "Put the selection aside");
    this.back = Object.assign(button("screen-back", "‹", "A", "The previous screen"), { onclick: () => grid.turn(-1) });
    this.forward = Object.assign(button("screen-forward", "›", "D", "The next screen"), { onclick: () => grid.turn(1) });
    this.accept = Object.assign(button("accept-screen", "", "Enter", "Accept the guesses, and go on"), { className: "primary" });
    const paging = element("div", { className: "paging" }, this.skip, element("div", { className: "group" }, this.back, this.forward), this.accept);
    this.bottom = element("div", { className: "grid-bar bottom" }, finder.element, this.hint, paging);
    this.placard = element("p", { id: "grid-placard" });
  }

  // The class whose images the view of what is done lists, or null for all.
  get classId() { return this.classFilter.value ? Number(this.classFilter.value) : null; }

  render() {
    const { shown, queue, tiles, guessed } = this.grid;
    const counts = this.#count();
    for (const each of this.views) {
      each.ariaPressed = each.value === shown.view;
      each.hidden = !counts[each.value] && ["skipped", "broken"].includes(each.value) && each.value !== shown.view;
      each.lastChild.textContent = number(counts[each.value]);
    }
    this.classFilter.hidden = shown.view !== "done";
    this.#renderClasses(counts.classes);
    this.rank.hidden = !this.grid.canRank;
    this.status.textContent = this.status.title = this.#status();
    this.hint.textContent = this.hint.title = this.#hint();
    this.skip.firstChild.textContent = tiles.targets.length && tiles.targets.every((name) => queue.isSkipped(name)) ? "Bring back" : "Skip";
    this.back.disabled = !shown.at;
    this.forward.disabled = shown.isAtEnd && (shown.view !== "open" || !(counts.open || tiles.names.length));
    this.forward.title = shown.isAtEnd && shown.view === "open" ? "Skip what has no label, and go on" : "The next screen";
    this.accept.disabled = this.forward.disabled && !guessed.length;
    const accepted = tiles.isEnlarged ? "the guess" : `${number(guessed.length)} ${guessed.length === 1 ? "guess" : "guesses"}`;
    this.accept.firstChild.textContent = guessed.length ? `Accept ${accepted} and go on` : tiles.isEnlarged ? "Next image" : "Next screen";
    this.placard.hidden = tiles.names.length > 0 || this.grid.isLoading;
    const aside = [counts.skipped && `${number(counts.skipped)} skipped`, counts.broken && `${number(counts.broken)} unreadable`];
    this.placard.textContent = NOTHING[shown.view] ?? `Nothing is left to label: ${[`${number(counts.done)} done`, ...aside].filter(Boolean).join(", ")}.`;
    this.skip.disabled = !tiles.targets.length;
  }

  #count() {
    const { names, store } = this.grid;
    const counts = { open: 0, done: 0, skipped: 0, broken: 0, classes: new Map() };
    for (const name of names) {
      const view = this.grid.viewOf(name);
      counts[view] += 1;
      if (view === "done") for (const id of store.marks.get(name).classes) counts.classes.set(id, (counts.classes.get(id) ?? 0) + 1);
    }
    return counts;
  }

  // The options are kept, so that an open menu stays open.
  #renderClasses(counts) {
    const rows = [["", "All classes"], ...this.grid.classes.list.map(({ id, name }) => [String(id), `${name} (${number(counts.get(id) ?? 0)})`])];
    this.classFilter.length = rows.length;
    rows.forEach(([value, text], at) => this.classFilter[at].text === text || Object.assign(this.classFilter[at], { value, text }));
  }

  #status() {
    const { shown, queue: { isReady } } = this.grid;
    if (shown.view === "open") return isReady ? "" : "In random order, until the images are compared";
    return shown.names.length ? `${number(shown.first + 1)} to ${number(shown.first + shown.names.length)} of ${number(shown.screens.flat().length)}` : "";
  }

  #hint() {
    const { store, classes, tiles, justLabelled, shown, queue } = this.grid;
    const keys = ["1", "1 or 2"][classes.list.length - 1] ?? `1 … ${Math.min(classes.list.length, 10) % 10}`;
    if (!tiles.names.length) return "";
    if (store.broken.has(tiles.cursor)) return store.broken.get(tiles.cursor);
    if (!classes.list.length) return "Add your classes on the right, or select images and type a class here.";
    if (shown.view === "single") return `Press ${keys} for another class. With Shift, it is added or removed.`;
    if (tiles.selected.size && !tiles.isEnlarged) return `${counted(tiles.selected.size, "image")} selected. Press ${keys} to label.`;
    if (shown.view === "open" && !tiles.names.some((name) => queue.isOpen(name))) return "This screen is done.";
    if (justLabelled.length) return `Labelled ${counted(justLabelled.length, "image")}. Shift and a number adds a second class.`;
    if (tiles.isEnlarged) return `Press ${keys} to label, or Space to go back.`;
    return this.grid.guessed.length ? "Correct the wrong guesses, then accept the rest." : `Click or drag to select, then press ${keys}. Space enlarges.`;
  }
}
