// Draws a class map over the photo, at the screen's resolution: a tint, a solid edge, and stripes on suggestions.
// The picture is kept on its side, so that a column of the map is one stretch of memory.

import { BACKGROUND } from "./pixels.js";
import { cleared } from "./view.js";

const ALPHA = { tint: 0.5, selected: 0.8, stripe: 0.8, gap: 0.38, edge: 1 };
const STRIPES = 12; // pixels from one stripe to the next

const packed = (colour, alpha) => {
  const channels = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  return new Uint32Array(new Uint8ClampedArray([...channels, alpha * 255]).buffer)[0];
};

export class MaskLayer {
  #sideways = document.createElement("canvas");
  #drawn = []; // for each column of the screen, the column of the map that it shows
  #look = null;

  constructor(canvas, view) { Object.assign(this, { canvas, view }); }

  draw(map, classes, suggestedIds, selectedId, isHidden) {
    const { canvas, view } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    canvas.style.visibility = isHidden ? "hidden" : "";
    if (!width || !height) return;
    const look = JSON.stringify([width, height, view.scale, view.origin, classes.list, suggestedIds, selectedId]);
    if (look !== this.#look) this.#restart(look, width, height);
    const columns = Array.from({ length: width + 2 }, (_, at) => map.columns[Math.floor((at - 0.5 - view.origin[0]) / view.scale)] ?? NOTHING);
    const changed = columns.map((column, at) => column !== this.#drawn[at]);
    if (!changed.includes(true)) return;
    this.#drawn = columns;

    const inks = new Map();
    const inkOf = (id) => {
      const alphas = id === selectedId ? ["selected", "selected"] : suggestedIds.includes(id) ? ["gap", "stripe"] : ["tint", "tint"];
      return inks.get(id) ?? inks.set(id, [...alphas, "edge"].map((each) => packed(classes.of(id).colour, ALPHA[each]))).get(id);
    };
    const pixels = new Uint32Array(this.picture.data.buffer);
    for (let x = 0; x < width; x++) {
      if (changed[x] || changed[x + 1] || changed[x + 2]) this.#drawColumn(pixels.subarray(x * height, (x + 1) * height), x, inkOf);
    }
    this.#sideways.getContext("2d").putImageData(this.picture, 0, 0);
    const context = Object.assign(cleared(canvas), { imageSmoothingEnabled: false });
    context.transform(0, 1, 1, 0, 0, 0);
    context.drawImage(this.#sideways, 0, 0);
  }

  #restart(look, width, height) {
    this.#look = look;
    this.#drawn = [];
    if (this.picture?.width === height && this.picture.height === width) return;
    this.picture = new ImageData(height, width);
    Object.assign(this.#sideways, { width: height, height: width });
  }

  #drawColumn(pixels, x, inkOf) {
    const { scale, origin } = this.view;
    const rowOf = (y) => Math.min(pixels.length, Math.max(0, Math.round(y * scale + origin[1])));
    const [left, column, right] = this.#drawn.slice(x, x + 3);
    pixels.fill(0);
    eachRun(column, (start, end, id) => {
      const [top, bottom] = [rowOf(start), rowOf(end)];
      if (id === BACKGROUND || top === bottom) return;
      const [tint, stripe, edge] = inkOf(id);
      pixels.fill(tint, top, bottom);
      for (let y = top - ((top + x) % STRIPES); stripe !== tint && y < bottom; y += STRIPES) pixels.fill(stripe, Math.max(top, y), Math.min(bottom, y + 2));
      pixels[top] = pixels[bottom - 1] = edge;
    });
    for (const beside of [left, right].filter((each) => each !== column)) {
      eachDifference(column, beside, (start, end, id) => id !== BACKGROUND && pixels.fill(inkOf(id)[2], rowOf(start), rowOf(end)));
    }
  }
}

const NOTHING = [];

function eachRun(column, visit) {
  for (let at = 0; at < column.length; at += 2) visit(at ? column[at - 2] : 0, column[at], column[at + 1]);
}

// Visits the stretches of `column` whose class is not that of the column `beside` it.
function eachDifference(column, beside, visit) {
  let at = 0;
  eachRun(column, (start, end, id) => {
    while (start < end && at < beside.length) {
      const stop = Math.min(end, beside[at]);
      if (beside[at + 1] !== id) visit(start, stop, id);
      if (beside[at] === stop) at += 2;
      start = stop;
    }
  });
}
