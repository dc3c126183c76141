// The panel of the open image's objects.

import { $, element } from "./dom.js";
import { bindControl, nudge } from "./preferences.js";

const SCORE_STEP = 0.05;

export const SCORE_KEYS = [["[", "]"], "Show and hide weaker suggestions", (at) => $("weak").hidden || nudge("min-score", at ? SCORE_STEP : -SCORE_STEP)];

export class ObjectPanel {
  // The editor's `describe` gives a few words about an accepted object.
  constructor(editor, classes) {
    Object.assign(this, { editor, classes });
    bindControl("min-score", (value) => {
      $("min-score-value").textContent = Number(value).toFixed(2);
      editor.minScore = Number(value);
      editor.changed();
    });
  }

  render() {
    const { editor, classes } = this;
    const { objects, selected } = editor;
    const facts = [editor.all, editor.minScore, classes.list];
    if (facts.some((each, at) => each !== this.shown?.[at])) $("objects").replaceChildren(...objects.map((each) => this.#row(each)));
    this.shown = facts;
    objects.forEach((each, at) => $("objects").children[at].classList.toggle("current", each === selected));
    $("objects").querySelector(".current")?.scrollIntoView({ block: "nearest" });
    $("object-count").textContent = objects.length || "";
    $("accept-all").hidden = !editor.pending.length;
    $("weak").hidden = !editor.all.some((each) => editor.hasScore(each));
    const hidden = editor.all.length - objects.length;
    $("weak-count").textContent = hidden ? `${hidden} hidden` : "";
  }

  #row(object) {
    const { name, colour } = this.classes.of(object.class);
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
      element("small", { textContent: !object.accepted ? waiting : object.crowd ? "crowd" : this.editor.describe(object) }),
      remove,
    );
  }
}
