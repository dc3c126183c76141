// The two canvases: the photo and the objects over it. Each has its own, so editing never redraws the photo.

import { equal } from "./geometry.js";
import { address, Refused } from "./server.js";

const PREVIEW = 2048;
const MOST_ZOOM = 64;

async function bitmap(name, side) {
  const response = await fetch(address("image", { name, side }));
  if (!response.ok) throw new Refused(response.status, await response.json());
  return createImageBitmap(await response.blob());
}

// Draws the photo, and knows which part of it the window shows.
export class View extends EventTarget {
  scale = 1;
  origin = [0, 0]; // where the image's corner is on the canvas, in CSS pixels
  size = [1, 1];
  #layers = {};
  #isFitted = true;

  constructor(canvas) {
    super();
    this.canvas = canvas;
    new ResizeObserver(() => (this.#isFitted ? this.fit() : this.#moved())).observe(canvas);
  }

  static preview(name) { return bitmap(name, PREVIEW); }

  show(name, size, preview) {
    for (const layer of [this.#layers.preview, this.#layers.whole]) layer?.close();
    this.#layers = { name, preview };
    this.size = size;
    this.fit();
  }

  fit() {
    const room = [this.canvas.clientWidth, this.canvas.clientHeight];
    this.scale = Math.max(1e-4, Math.min(...room.map((side, axis) => (side - 32) / this.size[axis])));
    this.origin = room.map((side, axis) => (side - this.size[axis] * this.scale) / 2);
    this.fittedScale = this.scale;
    this.#moved(true);
  }

  // The point `around`, on the screen, stays where it is.
  zoom(factor, around = [this.canvas.clientWidth / 2, this.canvas.clientHeight / 2]) {
    const scale = Math.min(Math.max(MOST_ZOOM, this.fittedScale), Math.max(this.fittedScale / 4, this.scale * factor));
    this.lookAt(scale, around.map((each, axis) => each - ((each - this.origin[axis]) * scale) / this.scale));
  }

  lookAt(scale, origin) {
    Object.assign(this, { scale, origin });
    this.#moved(false);
  }

  toImage(point) { return point.map((each, axis) => (each - this.origin[axis]) / this.scale); }

  toScreen(point) { return point.map((each, axis) => each * this.scale + this.origin[axis]); }

  get name() { return this.#layers.name; }

  get isFitted() { return this.#isFitted; }

  #moved(isFitted = this.#isFitted) {
    this.#isFitted = isFitted;
    this.frame ||= requestAnimationFrame(() => this.#draw());
    this.dispatchEvent(new Event("move"));
  }

  #draw() {
    this.frame = 0;
    const [layers, context] = [this.#layers, cleared(this.canvas)];
    if (!layers.preview) return;
    const isSharp = layers.preview.width >= Math.min(this.size[0], (this.size[0] * this.scale * devicePixelRatio) / 1.2);
    if (!isSharp) layers.loading ||= this.#loadWhole(layers);
    context.imageSmoothingEnabled = this.scale < 4; // past that, people want to see the pixels
    context.drawImage((!isSharp && layers.whole) || layers.preview, ...this.origin, ...this.size.map((each) => each * this.scale));
  }

  async #loadWhole(layers) {
    layers.whole = await bitmap(layers.name, 0);
    if (layers === this.#layers) this.#moved();
    else layers.whole.close();
  }
}

// Clears a canvas at the screen's resolution, and returns a context that draws in CSS pixels.
function cleared(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((each) => Math.round(each * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(width / canvas.clientWidth, 0, 0, height / canvas.clientHeight, 0, 0);
  context.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
  return context;
}

// Draws the objects, and the gesture under way, over the photo.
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
    this.context = Object.assign(cleared(this.canvas), { lineJoin: "round" });
    if (!editor.labels) return;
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
    Object.assign(this.context, { fillStyle: colour + fill, strokeStyle: "#0007", lineWidth: width + 1.5 });
    this.context.fill(path, "evenodd");
    this.context.stroke(path); // a dark rim shows on any photo
    this.context.setLineDash(dashed ? [7, 4] : []);
    Object.assign(this.context, { strokeStyle: colour, lineWidth: width }).stroke(path);
    this.context.setLineDash([]);
  }

  #dot(vertex, radius, fillStyle, strokeStyle) {
    const path = new Path2D();
    path.arc(...this.view.toScreen(vertex), radius, 0, 2 * Math.PI);
    Object.assign(this.context, { fillStyle, strokeStyle, lineWidth: 1.5 }).fill(path);
    this.context.stroke(path);
  }

  #crosshair([x, y]) {
    this.context.fillStyle = "#fff6";
    this.context.fillRect(x, 0, 1, this.canvas.clientHeight);
    this.context.fillRect(0, y, this.canvas.clientWidth, 1);
  }
}
