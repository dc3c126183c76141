// The classes and their panel. It fires "change".

import { $, announce, element } from "./dom.js";
import { same } from "./merge.js";
import { recall, remember } from "./preferences.js";
import { request } from "./server.js";

const UNLABELLED = { name: "unlabelled", colour: "#888888" };

export class Classes extends EventTarget {
  onChoose = () => {};
  highlighted = () => null; // the id of the class that the panel marks
  #chosenId;
  #lastPut = Promise.resolve();
  #putAt = 0;

  // A browser that has not chosen a class yet starts with one that the images' `marks` show to be in use.
  constructor(list, marks) {
    super();
    this.list = list;
    const used = new Set([...marks.values()].flatMap((each) => each.classes));
    this.#chosenId = recall("class") ?? list.find((each) => used.has(each.id))?.id;
    const field = $("class-name");
    // The field keeps the focus, so that a second name is not typed as shortcuts.
    $("class-form").onsubmit = async (event) => {
      event.preventDefault();
      const name = field.value;
      if (!name.trim()) return field.blur();
      Object.assign(field, { value: "", placeholder: "Next class, or Esc" });
      try {
        this.use(await this.add(name)); // for the next object; the selected one keeps its class
      } catch (error) {
        field.value ||= name;
        throw error;
      }
    };
    field.onblur = () => (field.placeholder = "Add a class");
    field.addEventListener("keydown", ({ key }) => key === "Escape" && field.blur());
  }

  of(id) { return this.list.find((each) => each.id === id) ?? UNLABELLED; }

  // The class of the next object.
  get currentId() { return (this.list.find((each) => each.id === this.#chosenId) ?? this.list[0])?.id; }

  use(id) {
    this.#chosenId = id;
    this.#changed();
    remember("class", id);
  }

  add(name) { return this.put({ name }); }

  // Takes in a list that was asked for at the time `asked`, unless this tab has changed it since.
  follow(list, asked) {
    if (asked < this.#putAt || same(list, this.list)) return;
    this.list = list;
    this.#changed();
  }

  // Requests go one by one, so that classes get their keys in the order in which they were typed.
  async put(fields) {
    const answer = this.#lastPut.then(() => request("POST", "classes", fields));
    this.#lastPut = Promise.allSettled([answer]);
    const { classes, id } = await answer;
    this.#putAt = performance.now();
    this.follow(classes, this.#putAt);
    return id;
  }

  #changed() {
    this.render();
    announce(this);
  }

  render() {
    const { list } = this;
    if (this.shown !== list) $("classes").replaceChildren(...list.map((each, at) => this.#row(each, at)));
    this.shown = list;
    const current = this.highlighted();
    list.forEach((each, at) => $("classes").children[at].classList.toggle("current", each.id === current));
    const row = $("classes").querySelector(".current");
    if (row !== this.shownRow) row?.scrollIntoView({ block: "nearest" });
    this.shownRow = row;
  }

  #row({ id, name, colour }, position) {
    const swatch = element("input", { type: "color", value: colour, title: "Change the colour" });
    swatch.onclick = (event) => event.stopPropagation();
    swatch.onchange = () => this.put({ id, colour: swatch.value });
    const rename = element("button", { className: "link", textContent: "✎", title: "Rename or remove" });
    rename.onclick = (event) => {
      event.stopPropagation();
      const wanted = prompt("Rename the class, or clear the name to remove it", name);
      if (wanted !== null) this.put(wanted ? { id, name: wanted } : { id, remove: true });
    };
    return element(
      "li",
      { onclick: (event) => this.onChoose(id, event) },
      swatch,
      element("span", { className: "name", textContent: name, title: name }),
      rename,
      element("kbd", { textContent: position < 10 ? (position + 1) % 10 : "" }),
    );
  }
}
