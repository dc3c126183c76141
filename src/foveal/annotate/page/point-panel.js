// The panel of the skeleton's points: which of them the selected object has, and which is next.

import { $, element } from "./dom.js";

const GOLDEN_ANGLE = 137.5; // hues this far apart tell a left point from the right one after it, however many there are

export const colourOfPoint = (position) => `hsl(${position * GOLDEN_ANGLE} 95% 66%)`;

export class PointPanel {
  constructor(editor) {
    this.editor = editor;
    editor.addEventListener("change", () => this.#render());
  }

  #render() {
    const { editor } = this;
    const { selected, next } = editor;
    const { points } = editor.skeletonOf(editor.classId);
    const facts = [selected, next, points];
    if (facts.every((each, at) => each === this.shown?.[at])) return;
    this.shown = facts;
    const placed = new Map((selected ? editor.pointsOf(selected) : []).map((each) => [each.id, each]));
    $("points").replaceChildren(...points.map((each, position) => this.#row(each, position, placed.get(each.id))));
    $("points").querySelector(".current")?.scrollIntoView({ block: "nearest" });
    $("no-points").hidden = points.length > 0;
    $("follow").hidden = !selected?.box;
  }

  #row({ id, name }, position, placed) {
    const { editor } = this;
    const { selected, next } = editor;
    const swatch = element("i");
    swatch.style[placed?.isHidden ? "borderColor" : "background"] = colourOfPoint(position);
    const row = element("li", { className: position === next ? "current" : "" }, swatch, element("span", { className: "name", title: name }, name));
    const button = (text, title, onclick) => element("button", { className: "link", title, onclick }, text);
    if (placed) {
      row.append(
        button(placed.isHidden ? "hidden" : "visible", "Mark as hidden or visible", () => editor.toggleHidden(selected, id)),
        button("×", "Delete", () => editor.removePoint(selected, id)),
      );
    } else {
      row.append(element("small", {}, position === next ? "next" : selected ? "not placed" : ""));
      Object.assign(row, { title: "Place this point", onclick: () => editor.labels && editor.placeFrom(position, selected?.id) });
    }
    return row;
  }
}
