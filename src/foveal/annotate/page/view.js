// The photo. It has a canvas of its own, so editing never redraws it.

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
  #ahead = null;
  #isFitted = true;

  constructor(canvas) {
    super();
    this.canvas = canvas;
    new ResizeObserver(() => (this.#isFitted ? this.fit() : this.#moved())).observe(canvas);
  }

  preview(name) {
    const ahead = this.#ahead;
    if (ahead?.name !== name) return bitmap(name, PREVIEW);
    this.#ahead = null;
    return ahead.loading.then(([{ value }]) => value ?? bitmap(name, PREVIEW)); // a failure is tried again, and shows then
  }

  // Loads the image that is likely to be opened next.
  readAhead(name) {
    if (!name || this.#ahead?.name === name) return;
    this.#ahead?.loading.then(([{ value }]) => value?.close());
    this.#ahead = { name, loading: Promise.allSettled([bitmap(name, PREVIEW)]) };
  }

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
export function cleared(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((each) => Math.round(each * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(width / canvas.clientWidth, 0, 0, height / canvas.clientHeight, 0, 0);
  context.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
  return context;
}
