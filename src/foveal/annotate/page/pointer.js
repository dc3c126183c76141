// What the mouse does on the canvas in every task: pan, zoom, and sketch a polygon. Each task's tools extend it.
// A gesture is {move, end}, with whatever its tool needs to paint it. It changes the labels only when it ends.

import { announce } from "./dom.js";
import { area, boxAround, distance, rounded } from "./geometry.js";

export const REACH = 9; // how near, in CSS pixels, the pointer must be to grab a vertex or an edge
const CLICK = 4; // a press that moves less than this is a click
const DOUBLE_CLICK_MS = 500;

export class Pointer extends EventTarget {
  tools = []; // rows of [name, keys, label, what it does]; the first is in use at the start
  keys = [];
  mouse = [];
  tool = null;
  at = null; // the pointer's position on the screen
  gesture = null;
  sketch = []; // the vertices so far of a shape that is drawn click by click
  isSpaceDown = false;
  isShiftDown = false; // as of the mouse's last event
  #closed = null; // where and when a click closed the last sketch

  constructor(canvas, view, editor) {
    super();
    Object.assign(this, { canvas, view, editor });
    const listen = (kind, handle) => canvas.addEventListener(kind, (event) => {
      const frame = canvas.getBoundingClientRect();
      this.at = [event.clientX - frame.left, event.clientY - frame.top];
      this.isShiftDown = event.shiftKey;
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

  changed() { announce(this); }

  use(tool) {
    this.finishSketch();
    if (this.editor.selected?.accepted && tool !== "move") this.editor.select(null);
    this.tool = tool;
    this.cancel();
  }

  get isBusy() { return Boolean(this.gesture || this.sketch.length); }

  get isPanning() { return Boolean(this.gesture?.pans && this.gesture.hasMoved) || this.isSpaceDown; }

  cancel() {
    Object.assign(this, { gesture: null, sketch: [] });
    this.changed();
  }

  // The point of the image that is nearest to the pointer.
  get point() { return rounded(this.view.toImage(this.at).map((each, axis) => Math.min(this.view.size[axis], Math.max(0, each)))); }

  // The object under the pointer.
  get hovered() { return this.at ? this.editor.objectAt(this.view.toImage(this.at)) : undefined; }

  get sketchHint() { return "Click the first vertex, or press Enter, to close the polygon."; }

  undo() { this.sketch.pop() ? this.changed() : this.editor.labels?.undo(); }

  addToSketch() {
    const gapTo = (vertex) => (vertex ? distance(this.view.toScreen(vertex), this.at) : Infinity);
    if (gapTo(this.#closed?.point) < REACH && performance.now() - this.#closed.time < DOUBLE_CLICK_MS) return;
    if (this.sketch.length > 2 && gapTo(this.sketch[0]) < REACH) {
      this.#closed = { point: this.point, time: performance.now() };
      return this.finishSketch();
    }
    if (gapTo(this.sketch.at(-1)) > 2) this.sketch.push(this.point); // a double click adds just one
    this.editor.select(null);
  }

  finishSketch() {
    if (this.sketch.length < 3) return;
    if (area(this.sketch) > 0) this.editor.addPolygon(this.sketch);
    this.cancel();
  }

  paintSketch(painter, colour) {
    if (!this.sketch.length) return;
    painter.path([[...this.sketch, ...(this.at ? [this.point] : [])]], colour, { fill: "22" });
    this.sketch.forEach((vertex, at) => painter.dot(vertex, at ? 3.5 : 6, "#fff", colour));
  }

  // A gesture that moves the image, or does `click` if the pointer stays.
  pan(click) {
    const [from, { origin }] = [this.at, this.view];
    return { pans: true, click, move: () => this.view.lookAt(this.view.scale, origin.map((each, axis) => each + this.at[axis] - from[axis])) };
  }

  // A gesture that draws a box and gives it to `add`, or selects if the pointer stays.
  dragBox(add) {
    const corner = this.point;
    const gesture = { click: () => this.editor.select(this.hovered) };
    gesture.move = () => (gesture.box = boxAround([corner, this.point]));
    gesture.end = () => Math.min(gesture.box[2], gesture.box[3]) >= 1 && add(gesture.box);
    return gesture;
  }

  #press(event) {
    document.activeElement.blur();
    this.canvas.setPointerCapture(event.pointerId);
    const isPlain = event.button === 0 && !this.isSpaceDown;
    const gesture = isPlain ? this.press(event) : this.pan(event.button === 2 ? () => this.rightClick() : null);
    this.gesture = gesture ? Object.assign(gesture, { from: this.at }) : null;
  }

  #drag(event) {
    const { gesture } = this;
    if (gesture && (gesture.hasMoved ||= distance(gesture.from, this.at) >= (gesture.slack ?? CLICK))) gesture.move(event);
  }

  #release(event) {
    this.#drag(event);
    const { gesture } = this;
    this.gesture = null;
    (gesture?.hasMoved ? gesture.end : gesture?.click)?.();
  }

  rightClick() {}

  #wheel(event) {
    event.preventDefault();
    this.wheel((event.deltaY || (event.shiftKey ? event.deltaX : 0)) * (event.deltaMode ? 30 : 1), event); // Shift turns the wheel sideways
  }

  wheel(pixels, { ctrlKey }) { this.view.zoom(Math.exp(-pixels * (ctrlKey ? 0.01 : 0.002)), this.at); } // a pinch comes with ctrlKey
}
