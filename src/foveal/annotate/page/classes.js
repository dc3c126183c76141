// The panels of classes and of the open image's objects.

import { $, element } from "./dom.js";
import { request } from "./server.js";

const UNLABELLED = { name: "unlabelled", colour: "#888888" };

export class Classes {
  constructor(list, editor) {
    Object.assign(this, { list, editor });
    editor.classId = list[0].id;
    $("class-form").onsubmit = async (event) => {
      event.preventDefault();
      const id = await this.#put({ name: $("class-name").value });
      $("class-name").value = "";
      $("class-name").blur();
      editor.classId = id; // for the next object; the selected one keeps its class
      editor.changed();
    };
  }

  of(id) { return this.list.find((each) => each.id === id) ?? UNLABELLED; }

  choose(position) {
    if (this.list[position]) this.editor.relabel(this.list[position].id);
  }

  // A class is new to this tab if another one added it, or if an undo brought back its object after it was removed.
  follow({ isSaved, content }) {
    if (isSaved && content.objects.some((each) => each.class >= 0 && this.of(each.class) === UNLABELLED)) this.refresh();
  }

  async #put(fields) {
    const { classes, id } = await request("POST", "classes", fields);
    this.list = classes;
    this.editor.changed();
    return id;
  }

  // Reads the classes again, since another tab may have added one.
  async refresh() {
    this.list = (await request("GET", "project")).classes;
    this.editor.changed();
  }

  render() {
    const { editor, list } = this;
    if (this.of(editor.classId) === UNLABELLED) editor.classId = list[0].id;
    const current = editor.selected?.class ?? editor.classId;
    if (this.shownClasses !== list) $("classes").replaceChildren(...list.map((each, at) => this.#classRow(each, at)));
    list.forEach((each, at) => $("classes").children[at].classList.toggle("current", each.id === current));

    if (this.shownObjects !== editor.objects || this.shownClasses !== list) {
      $("objects").replaceChildren(...editor.objects.map((each) => this.#objectRow(each)));
    }
    editor.objects.forEach((each, at) => $("objects").children[at].classList.toggle("current", each === editor.selected));
    $("objects").querySelector(".current")?.scrollIntoView({ block: "nearest" });
    $("object-count").textContent = editor.objects.length || "";
    Object.assign(this, { shownClasses: list, shownObjects: editor.objects });
  }

  #classRow({ id, name, colour }, position) {
    const swatch = element("input", { type: "color", value: colour, title: "Change the colour" });
    swatch.onclick = (event) => event.stopPropagation();
    swatch.onchange = () => this.#put({ id, colour: swatch.value });
    const rename = element("button", { className: "link", textContent: "✎", title: "Rename or remove" });
    rename.onclick = (event) => {
      event.stopPropagation();
      const wanted = prompt("Rename the class, or clear the name to remove it", name);
      if (wanted !== null) this.#put(wanted ? { id, name: wanted } : { id, remove: true });
    };
    return element(
      "li",
      { onclick: () => this.editor.relabel(id) },
      swatch,
      element("span", { className: "name", textContent: name }),
      rename,
      element("kbd", { textContent: position < 10 ? (position + 1) % 10 : "" }),
    );
  }

  #objectRow(object) {
    const { name, colour } = this.of(object.class);
    const swatch = element("i");
    swatch.style.background = colour;
    const remove = element("button", { className: "link", textContent: "×", title: "Delete" });
    remove.onclick = () => this.editor.remove(object);
    const waiting = `${object.score?.toFixed(2) ?? ""} to accept`;
    return element(
      "li",
      { className: object.accepted ? "" : "pending", onclick: (event) => event.target !== remove && this.editor.select(object) },
      swatch,
      element("span", { className: "name", textContent: name }),
      element("small", { textContent: !object.accepted ? waiting : object.crowd ? "crowd" : `${object.parts.flat().length} points` }),
      remove,
    );
  }
}
