// What can be done to the objects of the open image. Each action is one step of undo.

import { counted, newId, toast } from "./dom.js";
import { area, boxAround, contains, equal, MOST_FIXED } from "./geometry.js";
import { request } from "./server.js";

export class Editor extends EventTarget {
  labels = null;
  selectedId = null;
  classId = null;
  detail = 0.5;

  get objects() { return this.labels?.content.objects ?? []; }

  get selected() { return this.objects.find((each) => each.id === this.selectedId); }

  get pending() { return this.objects.filter((each) => !each.accepted); }

  get waiting() { return this.labels?.boxes ?? []; }

  changed() { this.dispatchEvent(new Event("change")); }

  open(labels) {
    Object.assign(this, { labels, selectedId: null });
    this.changed();
  }

  select(object) {
    this.selectedId = object?.id ?? null;
    this.changed();
  }

  selectNext(step) {
    const at = this.objects.indexOf(this.selected);
    this.select(this.objects.at((at < 0 ? Math.min(step, 0) : at + step) % this.objects.length));
  }

  // Finds the smallest object there, so that a cup on a table can be picked.
  objectAt(point) {
    const size = (object) => object.parts.reduce((sum, ring) => sum + area(ring), 0);
    return this.objects.filter((each) => each.parts.some((ring) => contains(ring, point))).sort((a, b) => size(a) - size(b))[0];
  }

  #replace(old, object, labels = this.labels) {
    labels.change({ objects: labels.content.objects.flatMap((each) => (each.id === old.id ? object ?? [] : each)) });
  }

  addByHand(ring) {
    if (area(ring) === 0) return;
    const drawn = { parts: [ring], accepted: true, source: "hand", edits: ring.length, fixed: ring.slice(0, MOST_FIXED) };
    this.selectedId = null; // an accepted object is let go, or the next click or class key would change it
    this.labels.change({ objects: [...this.objects, { id: newId(), class: this.classId, ...drawn }] });
  }

  // The box's object is selected when it arrives.
  addFromBox(box) {
    this.selectedId = newId();
    this.labels.addBox({ id: this.selectedId, class: this.classId, accepted: false, box, detail: this.detail });
  }

  // The model draws again, through the vertices that were placed by hand.
  async redraw() {
    const { labels, selected: object } = this;
    if (!object) return;
    if (object.parts.length > 1) return toast("Redraw makes one polygon, and this object has several parts.");
    const fixed = object.fixed ?? [];
    const [x, y, width, height] = object.box ?? boxAround(object.parts.flat());
    const box = boxAround([[x, y], [x + width, y + height], ...fixed]);
    const ticket = (this.ticket = newId());
    const { polygon, source } = await request("POST", "outline", { name: labels.name, box, fixed, detail: this.detail });
    if (source === "hand") return toast("The model is not ready to redraw yet.");
    if (ticket !== this.ticket || !labels.content.objects.includes(object)) return; // it was edited meanwhile
    const { mask, ...rest } = object;
    this.#replace(object, { ...rest, parts: [polygon], accepted: false }, labels);
  }

  // Makes one edit by hand, which leaves the selected object with `parts`. `placed` is the vertex that it set.
  reshape(parts, placed) {
    const { mask, ...object } = this.selected;
    const remains = (vertex) => parts.some((ring) => ring.some((each) => equal(each, vertex)));
    const fixed = [...(object.fixed ?? []).filter(remains), ...(placed ? [placed] : [])].slice(-MOST_FIXED);
    this.#replace(object, { ...object, parts, fixed, edits: (object.edits ?? 0) + 1 });
  }

  shift(by) {
    const { mask, box, ...object } = this.selected;
    const shifted = (ring) => ring.map(([x, y]) => [x + by[0], y + by[1]]);
    const moved = { parts: object.parts.map(shifted), fixed: shifted(object.fixed ?? []) };
    this.#replace(object, { ...object, ...moved, edits: (object.edits ?? 0) + 1 });
  }

  removeVertex({ part, at }) {
    const parts = this.selected.parts.with(part, this.selected.parts[part].toSpliced(at, 1)).filter((ring) => ring.length > 2);
    if (parts.length) this.reshape(parts);
    else toast("A polygon needs three vertices. Press Delete to remove the object.");
  }

  remove(object = this.selected) {
    if (object) this.#replace(object, null);
  }

  relabel(classId) {
    this.classId = classId;
    if (this.selected) this.#replace(this.selected, { ...this.selected, class: classId });
    this.changed();
  }

  // After an imported suggestion is accepted, the next one is selected.
  accept() {
    const object = this.selected;
    if (!object) return this.#acceptWaiting(); // Enter came before the polygon
    this.#replace(object, { ...object, accepted: true });
    this.select(object.source === "import" && !object.accepted ? this.pending[0] : null);
  }

  #acceptWaiting() {
    if (this.waiting.some((each) => each.id === this.selectedId)) this.selectedId = null;
    this.labels?.acceptBoxes();
  }

  acceptAll() {
    this.#acceptWaiting();
    this.labels?.change({ objects: this.objects.map((each) => (each.accepted ? each : { ...each, accepted: true })) });
  }

  // Returns whether the image was marked.
  markDone(done) {
    const left = [...this.pending, ...this.waiting.filter((each) => !each.accepted)].length;
    const question = `This image has ${counted(left, "object")} not accepted. Delete what is not accepted, and mark it done?`;
    if (!this.labels || (done && left && !confirm(question))) return false;
    if (done) this.labels.finish();
    else this.labels.reopen();
    return true;
  }
}
