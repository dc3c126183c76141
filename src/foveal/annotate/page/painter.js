// Draws the objects, and the gesture under way, over the photo.

import { equal } from "./geometry.js";
import { cleared } from "./view.js";

export class Painter {
  isHidden = false;

  constructor(canvas, view, editor, pointer, classOf) {
    Object.assign(this, { canvas, view, editor, pointer, classOf });
  }

  paintSoon() { this.frame ||= requestAnimationFrame(() => this.#paint()); }

  #paint() {
    this.frame = 0;
    const { editor, pointer } = this;
    const { gesture, handle } = pointer;
    this.pen = Object.assign(cleared(this.canvas), { lineJoin: "round" });
    if (!editor.sheet) return;
    const colour = this.classOf(editor.classId).colour;
    for (const object of this.isHidden ? [] : editor.objects) {
      if (object !== editor.selected) this.#object(object, object.parts, false);
    }
    if (editor.selected) this.#object(editor.selected, gesture?.parts ?? editor.selected.parts, true);
    for (const [x, y, width, height] of [...editor.waiting.map((each) => each.box), ...(gesture?.box ? [gesture.box] : [])]) {
      this.#path([[[x, y], [x + width, y], [x + width, y + height], [x, y + height]]], colour, { dashed: true });
    }
    if (pointer.sketch.length) {
      this.#path([[...pointer.sketch, ...(pointer.at ? [pointer.point] : [])]], colour, { fill: "22" });
      pointer.sketch.forEach((vertex, at) => this.#dot(vertex, at ? 3.5 : 6, "#fff", colour));
    }
    const pans = gesture?.kind === "pan" || pointer.isSpaceDown || (pointer.tool === "move" && !handle);
    if (handle && !gesture) this.#dot(handle.point, handle.isEdge ? 4 : 6.5, handle.isEdge ? "#fff8" : "#fff", "#000");
    else if (pointer.tool === "box" && pointer.at && !pans && !gesture?.parts) this.#crosshair(pointer.at);
    this.canvas.style.cursor = pans ? "grab" : handle ? (handle.isEdge ? "copy" : "move") : "crosshair";
  }

  #object(object, parts, isSelected) {
    const colour = this.classOf(object.class).colour;
    this.#path(parts, colour, { dashed: !object.accepted, fill: isSelected ? "26" : "38", width: isSelected ? 2.5 : 1.75 });
    for (const vertex of isSelected ? parts.flat() : []) {
      const isFixed = object.fixed?.some((each) => equal(each, vertex));
      this.#dot(vertex, 4, isFixed ? "#ffd54a" : "#fff", isFixed ? "#000" : colour);
    }
  }

  #path(rings, colour, { dashed, fill = "00", width = 1.75 }) {
    const path = new Path2D();
    for (const ring of rings) {
      ring.forEach((vertex, at) => path[at ? "lineTo" : "moveTo"](...this.view.toScreen(vertex)));
      path.closePath();
    }
    Object.assign(this.pen, { fillStyle: colour + fill, strokeStyle: "#0007", lineWidth: width + 1.5 });
    this.pen.fill(path, "evenodd");
    this.pen.stroke(path); // a dark rim shows on any photo
    this.pen.setLineDash(dashed ? [7, 4] : []);
    Object.assign(this.pen, { strokeStyle: colour, lineWidth: width }).stroke(path);
    this.pen.setLineDash([]);
  }

  #dot(vertex, radius, fillStyle, strokeStyle) {
    const path = new Path2D();
    path.arc(...this.view.toScreen(vertex), radius, 0, 2 * Math.PI);
    Object.assign(this.pen, { fillStyle, strokeStyle, lineWidth: 1.5 }).fill(path);
    this.pen.stroke(path);
  }

  #crosshair([x, y]) {
    this.pen.fillStyle = "#fff6";
    this.pen.fillRect(x, 0, 1, this.canvas.clientHeight);
    this.pen.fillRect(0, y, this.canvas.clientWidth, 1);
  }
}
