// What the mouse does on the canvas. A gesture changes the labels only when it ends.

import { boxAround, distance, handleNear, shiftWithin } from "./geometry.js";

const REACH = 9; // how near, in CSS pixels, the pointer must be to grab a vertex
const CLICK = 4; // a press that moves less than this is a click

export class Pointer extends EventTarget {
  tool = "box";
  at = null; // the pointer's position on the screen
  gesture = null;
  sketch = []; // the vertices of a polygon being drawn by hand
  isSpaceDown = false;

  constructor(canvas, view, editor) {
    super();
    Object.assign(this, { canvas, view, editor });
    const listen = (kind, handle) => canvas.addEventListener(kind, (event) => {
      const frame = canvas.getBoundingClientRect();
      this.at = [event.clientX - frame.left, event.clientY - frame.top];
      if (editor.labels) handle.call(this, event);
      this.changed();
    }, { passive: false });
    listen("pointerdown", this.#press);
    listen("pointermove", this.#drag);
    listen("pointerup", this.#release);
    listen("pointercancel", () => (this.gesture = null));
    listen("pointerleave", () => (this.at = null));
    listen("dblclick", this.finishSketch);
    listen("contextmenu", (event) => event.preventDefault());
    listen("wheel", this.#wheel);
  }

  changed() { this.dispatchEvent(new Event("change")); }

  use(tool) {
    this.finishSketch();
    if (this.editor.selected?.accepted && tool !== "move") this.editor.select(null);
    this.tool = tool;
    this.cancel();
  }

  cancel() {
    Object.assign(this, { gesture: null, sketch: [] });
    this.changed();
  }

  // The point of the image that is nearest to the pointer.
  get point() {
    return this.view.toImage(this.at).map((each, axis) => Math.round(Math.min(this.view.size[axis], Math.max(0, each)) * 100) / 100);
  }

  get handle() {
    const object = this.at && !this.sketch.length && this.editor.selected;
    return object ? handleNear(object.parts, this.view.toImage(this.at), REACH / this.view.scale) : null;
  }

  finishSketch() {
    if (this.sketch.length < 3) return;
    this.editor.addByHand(this.sketch);
    this.cancel();
  }

  #press(event) {
    document.activeElement.blur();
    const { handle, editor } = this;
    const start = { from: this.at, hasMoved: false };
    this.canvas.setPointerCapture(event.pointerId);
    if (handle && !handle.isEdge && (event.button === 2 || event.altKey)) editor.removeVertex(handle);
    else if (event.button !== 0 || this.isSpaceDown) this.gesture = { kind: "pan", origin: this.view.origin, ...start };
    else if (handle) {
      const { part, isEdge } = handle;
      const [object, at] = [editor.selected, handle.at + isEdge];
      const parts = isEdge ? object.parts.with(part, object.parts[part].toSpliced(at, 0, this.point)) : object.parts;
      this.gesture = { kind: "vertex", object, parts, part, at, isNew: isEdge, ...start };
    } else if (this.tool === "polygon") this.#addToSketch();
    else if (this.tool === "box") this.gesture = { kind: "box", corner: this.point, ...start };
    else if (editor.selected && editor.objectAt(this.point) === editor.selected) {
      this.gesture = { kind: "shift", object: editor.selected, corner: this.point, ...start };
    } else this.gesture = { kind: "pan", origin: this.view.origin, selects: true, ...start };
  }

  #addToSketch() {
    const gapTo = (vertex) => (vertex ? distance(this.view.toScreen(vertex), this.at) : Infinity);
    if (this.sketch.length > 2 && gapTo(this.sketch[0]) < REACH) return this.finishSketch();
    if (gapTo(this.sketch.at(-1)) > 2) this.sketch.push(this.point); // a double click adds just one
    this.editor.select(null);
  }

  #drag() {
    const { gesture } = this;
    if (!gesture || !(gesture.hasMoved ||= distance(gesture.from, this.at) >= (gesture.kind === "vertex" ? 1 : CLICK))) return;
    if (gesture.kind === "pan") {
      this.view.lookAt(this.view.scale, gesture.origin.map((each, axis) => each + this.at[axis] - gesture.from[axis]));
    } else if (gesture.kind === "box") gesture.box = boxAround([gesture.corner, this.point]);
    else if (gesture.kind === "shift") {
      const wanted = this.point.map((each, axis) => each - gesture.corner[axis]);
      const by = (gesture.by = shiftWithin(gesture.object.parts.flat(), wanted, this.view.size));
      gesture.parts = gesture.object.parts.map((ring) => ring.map(([x, y]) => [x + by[0], y + by[1]]));
    } else gesture.parts = gesture.parts.with(gesture.part, gesture.parts[gesture.part].with(gesture.at, this.point));
  }

  #release() {
    this.#drag();
    const { gesture, editor } = this;
    this.gesture = null;
    if (gesture?.kind === "vertex") {
      const isEdit = (gesture.hasMoved || gesture.isNew) && editor.selected === gesture.object;
      if (isEdit) editor.reshape(gesture.parts, gesture.parts[gesture.part][gesture.at]);
    } else if (gesture?.by) {
      if (editor.selected === gesture.object) editor.shift(gesture.by);
    } else if (gesture?.box) {
      if (Math.min(gesture.box[2], gesture.box[3]) >= 1) editor.addFromBox(gesture.box);
    } else if (!gesture?.hasMoved && (gesture?.kind === "box" || gesture?.selects)) {
      editor.select(editor.objectAt(this.view.toImage(this.at)));
    }
  }

  #wheel(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    this.view.zoom(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), this.at); // a pinch comes with ctrlKey
  }
}
