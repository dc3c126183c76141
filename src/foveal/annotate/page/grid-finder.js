// The field in which a class is chosen by typing a part of its name, or made by typing a new one.

import { element } from "./dom.js";

const MOST_SHOWN = 9;

export class ClassFinder {
  #options = [];
  #at = 0;

  // `choose` is given a class, which has no `id` if it is new, and the event that chose it.
  constructor(classes, choose) {
    Object.assign(this, { classes, choose });
    this.field = element("input", { id: "class-finder", placeholder: "Type a class (T)", ariaLabel: "Type a class", maxLength: 100, autocomplete: "off" });
    this.list = element("div", { id: "found-classes", role: "listbox", hidden: true });
    this.element = element("div", { className: "finder" }, this.list, this.field);
    this.field.onfocus = this.field.oninput = () => this.#find();
    this.field.onkeydown = (event) => this.#key(event);
    this.field.onblur = () => {
      this.field.value = "";
      this.list.hidden = true;
    };
    this.list.onmousedown = (event) => event.preventDefault(); // the field would lose the focus, and close the list
  }

  #find() {
    const typed = this.field.value.trim();
    const words = typed.toLowerCase();
    const rank = ({ name }) => (name.toLowerCase() === words ? -1 : name.toLowerCase().indexOf(words));
    const found = this.classes.list.filter(({ name }) => name.toLowerCase().includes(words)).sort((a, b) => rank(a) - rank(b));
    const isNew = typed && found[0]?.name.toLowerCase() !== words;
    this.#options = [...found.slice(0, MOST_SHOWN), ...(isNew ? [{ name: typed }] : [])];
    this.#at = 0;
    this.#render();
  }

  #key(event) {
    const count = this.#options.length;
    if (event.isComposing || !["Enter", "Escape", "ArrowUp", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape" || !count) return this.field.blur();
    if (event.key === "Enter") return this.#take(this.#options[this.#at], event);
    this.#at = (this.#at + (event.key === "ArrowDown" ? 1 : count - 1)) % count;
    this.#render();
  }

  #take(option, event) {
    this.field.blur();
    this.choose(option, event);
  }

  #render() {
    this.list.hidden = !this.#options.length;
    this.list.replaceChildren(...this.#options.map((option, at) => {
      const swatch = element("i");
      swatch.style.background = option.colour ?? "none";
      const properties = { role: "option", ariaSelected: at === this.#at, onclick: (event) => this.#take(option, event) };
      return element("div", properties, swatch, element("span", {}, option.name), element("small", {}, "id" in option ? "" : "new class"));
    }));
  }
}
