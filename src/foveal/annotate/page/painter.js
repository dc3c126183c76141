// What the tools draw over the photo with. Points are in the image's pixels, and sizes in CSS pixels.

import { cleared } from "./view.js";

const TAG_HEIGHT = 15;
const CAPTION_GAP = 12;

export class Painter {
  // It starts on a cleared canvas.
  constructor(canvas, view) {
    Object.assign(this, { canvas, view });
    this.context = Object.assign(cleared(canvas), { lineJoin: "round", font: "600 11px system-ui, sans-serif", textBaseline: "middle" });
  }

  path(rings, colour, { dashed, fill = "00", width = 1.75, isOpen = false } = {}) {
    const path = new Path2D();
    for (const ring of rings) {
      ring.forEach((vertex, at) => path[at ? "lineTo" : "moveTo"](...this.view.toScreen(vertex)));
      if (!isOpen) path.closePath();
    }
    Object.assign(this.context, { fillStyle: colour + fill, strokeStyle: "#0007", lineWidth: width + 1.5 });
    this.context.fill(path, "evenodd");
    this.context.setLineDash(dashed ? [7, 4] : []);
    this.context.stroke(path); // a dark rim shows on any photo
    Object.assign(this.context, { strokeStyle: colour, lineWidth: width }).stroke(path);
    this.context.setLineDash([]);
  }

  // Each line is a pair of points.
  lines(lines, colour, style) { this.path(lines, colour, { ...style, isOpen: true }); }

  dot(vertex, radius, fillStyle, strokeStyle) {
    const path = new Path2D();
    path.arc(...this.view.toScreen(vertex), radius, 0, 2 * Math.PI);
    Object.assign(this.context, { fillStyle, strokeStyle, lineWidth: 1.5 }).fill(path);
    this.context.stroke(path);
  }

  // Writes, above `corner`, the first of the texts that is no wider than `room`.
  tag(corner, texts, colour, room) {
    const widthOf = (text) => this.context.measureText(text).width + 8;
    const text = texts.find((each) => widthOf(each) <= room);
    if (!text) return;
    const [x, y] = this.view.toScreen(corner);
    const top = y < TAG_HEIGHT ? y : y - TAG_HEIGHT;
    const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
    const isLight = 0.3 * red + 0.59 * green + 0.11 * blue > 140;
    Object.assign(this.context, { fillStyle: colour }).fillRect(x - 1, top, widthOf(text), TAG_HEIGHT);
    Object.assign(this.context, { fillStyle: isLight ? "#000" : "#fff" }).fillText(text, x + 3, top + TAG_HEIGHT / 2 + 0.5);
  }

  // Writes beside a point, clear of the cursor and within the window.
  caption(point, text, colour = "#fff") {
    const width = this.context.measureText(text).width + 8;
    const [x, y] = this.view.toScreen(point);
    const left = x + CAPTION_GAP + width > this.canvas.clientWidth ? x - CAPTION_GAP - width : x + CAPTION_GAP;
    const top = Math.max(0, y - CAPTION_GAP - TAG_HEIGHT / 2);
    Object.assign(this.context, { fillStyle: "#000c" }).fillRect(left, top, width, TAG_HEIGHT);
    Object.assign(this.context, { fillStyle: colour }).fillText(text, left + 4, top + TAG_HEIGHT / 2 + 0.5);
  }

  // Its point is on the screen, since it may lie beside the image.
  crosshair([x, y]) {
    for (const [offset, fillStyle] of ["#fff8", "#0005"].entries()) {
      Object.assign(this.context, { fillStyle }).fillRect(x + offset, 0, 1, this.canvas.clientHeight);
      this.context.fillRect(0, y + offset, this.canvas.clientWidth, 1);
    }
  }
}
