// The task `instances`: polygons, drawn by hand or proposed for a box.

import { $, newId, toast } from "./dom.js";
import { Editor } from "./editor.js";
import { area, boxAround, contains, cornersOf, equal, handleNear, MOST_FIXED, shiftWithin } from "./geometry.js";
import { Learning } from "./learning.js";
import { same } from "./merge.js";
import { SCORE_KEYS } from "./objects.js";
import { Pointer, REACH } from "./pointer.js";
import { bindControl } from "./preferences.js";
import { request } from "./server.js";

const shifted = (ring, by) => ring.map(([x, y]) => [x + by[0], y + by[1]]);

class PolygonEditor extends Editor {
  detail = 0.5;

  describe(object) { return `${object.parts.flat().length} points`; }

  // Finds the smallest object there, so that a cup on a table can be picked.
  objectAt(point) {
    const size = (object) => object.parts.reduce((sum, ring) => sum + area(ring), 0);
    return this.objects.filter((each) => each.parts.some((ring) => contains(ring, point))).sort((a, b) => size(a) - size(b))[0];
  }

  addPolygon(ring) { this.add({ parts: [ring], source: "hand", edits: ring.length, fixed: ring.slice(0, MOST_FIXED) }); }

  // The box's object is selected when it arrives.
  addFromBox(box) {
    this.selectedId = newId();
    this.labels.addBox({ id: this.selectedId, class: this.classes.currentId, accepted: false, box, detail: this.detail });
  }

  // The model draws again, through the vertices that were placed by hand.
  async redraw() {
    const { labels, selected: object } = this;
    if (!object) return;
    if (object.parts.length > 1) return toast("Redraw makes one polygon, and this object has several parts.");
    const fixed = object.fixed ?? [];
    const box = boxAround([...cornersOf(object.box ?? boxAround(object.parts.flat())), ...fixed]);
    const ticket = (this.ticket = newId());
    const { polygon, source } = await request("POST", "outline", { name: labels.name, box, fixed, detail: this.detail });
    if (source === "hand") return toast("The model is not ready to redraw yet.");
    if (ticket !== this.ticket || !labels.content.objects.some((each) => same(each, object))) return; // it was edited meanwhile
    const { mask, ...rest } = object;
    if (rest.score < this.minScore) delete rest.score; // or it would be hidden as a weak suggestion
    this.replace(object, { ...rest, parts: [polygon], accepted: false }, labels);
  }

  // Makes one edit by hand, which leaves the selected object with `parts`. `placed` is the vertex that it set.
  reshape(parts, placed) {
    const { mask, ...object } = this.selected;
    const remains = (vertex) => parts.some((ring) => ring.some((each) => equal(each, vertex)));
    const fixed = [...(object.fixed ?? []).filter(remains), ...(placed ? [placed] : [])].slice(-MOST_FIXED);
    this.replace(object, { ...object, parts, fixed, edits: (object.edits ?? 0) + 1 });
  }

  shift(by) {
    const { mask, box, ...object } = this.selected;
    const moved = { parts: object.parts.map((ring) => shifted(ring, by)), fixed: shifted(object.fixed ?? [], by) };
    this.replace(object, { ...object, ...moved, edits: (object.edits ?? 0) + 1 });
  }

  removeVertex({ part, at }) {
    const parts = this.selected.parts.with(part, this.selected.parts[part].toSpliced(at, 1)).filter((ring) => ring.length > 2);
    if (parts.length) this.reshape(parts);
    else toast("A polygon needs three vertices. Press Delete to remove the object.");
  }
}

export class PolygonTools extends Pointer {
  static Editor = PolygonEditor;

  tools = [
    ["box", ["B"], "Box", "Drag a box, and get a polygon"],
    ["polygon", ["P", "N"], "Polygon", "Draw a polygon by hand"],
    ["move", ["V"], "Move", "Select, drag an object, and pan"],
  ];
  keys = [[["R"], "Redraw around the vertices that you placed", () => this.editor.redraw(), "redraw"], SCORE_KEYS];
  mouse = [
    ["drag a vertex", "Move it; it turns yellow, and Redraw keeps it"],
    ["click an edge", "Add a vertex"],
    ["right-click a vertex", "Delete it (or Alt+click)"],
  ];

  async start() {
    const { editor } = this;
    bindControl("detail", (value) => (editor.detail = Number(value)));
    $("detail").onchange = () => editor.selected?.accepted === false && editor.redraw();
    editor.addEventListener("change", () => ($("redraw").disabled = !editor.selected));
    this.learning = new Learning(() => toast("Your model is ready. Press B and drag a box.", 15));
    await this.learning.start();
    this.use(this.learning.status.proposer === "hand" ? "polygon" : "box");
  }

  get hint() {
    if (this.editor.waiting.length) return this.learning.status.proposer === "sam" ? "SAM is reading the image…" : "Outlining…";
    if (this.editor.selected) return "Drag vertices. Click an edge to add one.";
    return { box: "Drag a box around an object.", polygon: "Click around an object.", move: "Click an object to edit it." }[this.tool];
  }

  get handle() {
    const object = this.at && !this.sketch.length && this.editor.selected;
    return object ? handleNear(object.parts, this.view.toImage(this.at), REACH / this.view.scale) : null;
  }

  press({ altKey }) {
    const { handle, editor } = this;
    if (handle) return altKey && !handle.isEdge ? this.pan(() => this.rightClick()) : this.#dragVertex(handle);
    if (this.tool === "polygon") return this.addToSketch();
    if (this.tool === "box") return this.dragBox((box) => editor.addFromBox(box));
    return editor.selected && this.hovered === editor.selected ? this.#dragObject() : this.pan(() => editor.select(this.hovered));
  }

  rightClick() {
    if (this.handle?.isEdge === false) this.editor.removeVertex(this.handle);
  }

  #dragVertex({ part, at: before, isEdge }) {
    const object = this.editor.selected;
    const at = before + isEdge;
    const gesture = { slack: 1, parts: isEdge ? object.parts.with(part, object.parts[part].toSpliced(at, 0, this.point)) : object.parts };
    gesture.move = () => (gesture.parts = gesture.parts.with(part, gesture.parts[part].with(at, this.point)));
    gesture.end = () => same(this.editor.selected, object) && this.editor.reshape(gesture.parts, gesture.parts[part][at]);
    if (isEdge) gesture.click = gesture.end;
    return gesture;
  }

  #dragObject() {
    const [object, grip] = [this.editor.selected, this.point];
    const gesture = {};
    gesture.move = () => {
      gesture.by = shiftWithin(object.parts.flat(), this.point.map((each, axis) => each - grip[axis]), this.view.size);
      gesture.parts = object.parts.map((ring) => shifted(ring, gesture.by));
    };
    gesture.end = () => same(this.editor.selected, object) && this.editor.shift(gesture.by);
    return gesture;
  }

  // Returns the cursor.
  paint(painter, isHidden) {
    const { editor, gesture, handle, tool } = this;
    const { selected, classes } = editor;
    const { colour } = classes.of(classes.currentId);
    for (const object of isHidden ? [] : editor.objects) {
      if (object !== selected) painter.path(object.parts, classes.of(object.class).colour, { dashed: !object.accepted, fill: "38" });
    }
    if (selected) this.#paintSelected(painter, selected, gesture?.parts ?? selected.parts);
    for (const { box } of [...editor.waiting, ...(gesture?.box ? [gesture] : [])]) painter.path([cornersOf(box)], colour, { dashed: true });
    this.paintSketch(painter, colour);
    if (this.isPanning || (tool === "move" && !handle)) return "grab";
    if (handle && !gesture) painter.dot(handle.point, handle.isEdge ? 4 : 6.5, handle.isEdge ? "#fff8" : "#fff", "#000");
    else if (tool === "box" && this.at && !gesture?.parts) painter.crosshair(this.at);
    return handle ? (handle.isEdge ? "copy" : "move") : "crosshair";
  }

  #paintSelected(painter, object, parts) {
    const { colour } = this.editor.classes.of(object.class);
    painter.path(parts, colour, { dashed: !object.accepted, fill: "26", width: 2.5 });
    for (const vertex of parts.flat()) {
      const isFixed = object.fixed?.some((each) => equal(each, vertex));
      painter.dot(vertex, 4, isFixed ? "#ffd54a" : "#fff", isFixed ? "#000" : colour);
    }
  }
}
