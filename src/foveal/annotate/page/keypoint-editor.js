// What can be done to objects with keypoints. Those are {point id: [x, y, visibility]}, and one that is not labelled is absent.
// A point that the object's skeleton does not have now stays stored, and shows again when it does.

import { BoxEditor } from "./boxes.js";
import { counted, newId, toast } from "./dom.js";
import { boxAround, cornersOf, plus, rounded, shiftWithin } from "./geometry.js";

export const [HIDDEN, VISIBLE] = [1, 2]; // as in COCO
const MARGIN = 0.15; // of the diagonal of the points' extent
const LEAST_MARGIN = 0.015; // of the image's longer side
const NO_SKELETON = { points: [], edges: [], revision: 0 };

export class KeypointEditor extends BoxEditor {
  last = null; // {id, pointId} of the point that was placed or moved last
  #from = null; // while points are being placed, the position in the skeleton from which on
  #skips = []; // what `#from` was before each skip since the last point
  #isNew = false; // whether the points are those of a new object

  skeletonOf(classId) { return this.classes.of(classId).skeleton ?? NO_SKELETON; }

  // The class whose points are listed and placed.
  get classId() { return this.selected?.class ?? this.classes.currentId; }

  // The points of its skeleton that an object has, each as {id, name, position, spot, isHidden}.
  pointsOf({ class: classId, keypoints = {} }) {
    const points = this.skeletonOf(classId).points.map((each, position) => ({ ...each, position })).filter(({ id }) => keypoints[id]);
    return points.map((each) => ({ ...each, spot: keypoints[each.id].slice(0, 2), isHidden: keypoints[each.id][2] === HIDDEN }));
  }

  // An object with no box of its own has the one around its points.
  placeOf(object) {
    if (object.box) return object;
    const spots = this.pointsOf(object).map((each) => each.spot);
    return { box: boxOfPoints(spots.length ? spots : Object.values(object.keypoints), this.labels.size) };
  }

  describe(object) { return `${this.pointsOf(object).length} of ${this.skeletonOf(object.class).points.length}`; }

  open(labels) {
    this.#from = this.last = null;
    super.open(labels);
  }

  select(object) {
    this.#from = null;
    super.select(object);
  }

  // The position in the skeleton of the point that is being placed, or -1.
  get next() {
    if (this.#from === null) return -1;
    const { selected } = this;
    return this.skeletonOf(this.classId).points.findIndex(({ id }, position) => position >= this.#from && !selected?.keypoints[id]);
  }

  get isPlacing() { return this.next >= 0; }

  // Goes on to place the points that an object lacks, or those of a new one.
  placeFrom(position, objectId = null, isNew = objectId === null) {
    this.selectedId = objectId;
    this.#from = position;
    this.#skips = [];
    this.#isNew = isNew;
    this.changed();
  }

  addBox(box) {
    const id = newId();
    this.add({ id, box, keypoints: {} });
    this.placeFrom(0, id, true);
  }

  place(spot, visibility) {
    if (!this.isPlacing) this.placeFrom(0);
    const { selected, next } = this;
    if (next < 0) return;
    const id = selected?.id ?? newId();
    const pointId = this.skeletonOf(this.classId).points[next].id;
    if (selected) this.correct(selected, this.withPoint(selected, pointId, [...spot, visibility]));
    else this.add({ id, keypoints: { [pointId]: [...spot, visibility] } });
    this.last = { id, pointId };
    this.placeFrom(next + 1, id, this.#isNew);
    this.#endIfLast();
  }

  skip() {
    if (!this.isPlacing) this.placeFrom(0);
    this.#skips.push(this.#from);
    this.#from = this.next + 1;
    this.#endIfLast();
  }

  // A new object is let go when it is whole, or the class key for the next one would change it.
  #endIfLast() { this.isPlacing ? this.changed() : this.select(this.#isNew ? null : this.selected); }

  withPoint(object, pointId, point) { return { ...object, keypoints: { ...object.keypoints, [pointId]: point } }; }

  toggleHidden(object, pointId) {
    const [x, y, visibility] = object.keypoints[pointId];
    this.correct(object, this.withPoint(object, pointId, [x, y, visibility === HIDDEN ? VISIBLE : HIDDEN]));
  }

  // An object goes with its last point, unless it has a box of its own.
  removePoint(object, pointId) {
    const { [pointId]: _, ...keypoints } = object.keypoints;
    const edited = { ...object, keypoints };
    if (object.box || this.pointsOf(edited).length) this.correct(object, edited);
    else this.remove(object);
  }

  letBoxFollow(object = this.selected) {
    if (!object?.box) return;
    const { box, ...edited } = object;
    if (this.pointsOf(object).length) this.correct(object, edited);
    else toast("This object has no point for its box to follow.");
  }

  moved(object, wanted, size) {
    const spots = this.pointsOf(object).map((each) => each.spot);
    const by = shiftWithin(object.box || !spots.length ? cornersOf(this.placeOf(object).box) : spots, wanted, size);
    const shifted = ([x, y, ...rest]) => [...rounded(plus([x, y], by)), ...rest];
    const keypoints = Object.fromEntries(Object.entries(object.keypoints).map(([id, point]) => [id, shifted(point)]));
    return { ...object, keypoints, ...(object.box && { box: shifted(object.box) }) };
  }

  reclassify(object, classId) {
    const kept = new Set(this.skeletonOf(classId).points.map((each) => each.id));
    const unshown = this.pointsOf(object).filter((each) => !kept.has(each.id)).length;
    if (unshown) toast(`${this.classes.of(classId).name} lacks ${counted(unshown, "point")} of this object. They come back with its former class.`);
    if (this.#from !== null) this.#from = 0;
    super.reclassify(object, classId);
  }

  // Takes back a skip, or else an edit. A point that goes with that is the next to place.
  undo() {
    if (this.#from !== null && this.#skips.length) {
      this.#from = this.#skips.pop();
      return this.changed();
    }
    const before = this.all;
    const wasSelected = this.selected;
    this.labels?.undo();
    const after = new Map(this.all.map((each) => [each.id, each]));
    const lost = before.flatMap((object) => this.pointsOf(object).filter(({ id }) => !after.get(object.id)?.keypoints[id]).map((point) => ({ object, point })));
    const [{ object, point } = {}] = lost;
    if (lost.length === 1 && after.has(object.id)) this.placeFrom(point.position, object.id, this.#isNew);
    else if (wasSelected && !this.selected) this.select(null);
  }
}

// The same box as `box_around` gives in training and in exports.
function boxOfPoints(spots, size) {
  const [x, y, width, height] = boxAround(spots.map((each) => each.slice(0, 2)));
  const margin = Math.max(MARGIN * Math.hypot(width, height), LEAST_MARGIN * Math.max(...size), 1);
  const corners = [[x - margin, y - margin], [x + width + margin, y + height + margin]];
  return boxAround(corners.map((corner) => corner.map((each, axis) => Math.min(size[axis], Math.max(0, each)))));
}
