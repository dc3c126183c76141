// What an audit's suspect says in words, and how its suggestion would change the image's objects.

import { ringOf } from "./box-frame.js";
import { newId } from "./dom.js";
import { boxAround } from "./geometry.js";

const SAME_OBJECT = 0.7; // the IoU from which a suspect's box is taken to be that of a labelled object
const JOINER = "|";

export const namesIn = (cell) => (cell ? cell.split(JOINER) : []);

// Gives a sentence as a list of texts and of {names}, each of which stands for classes.
export function sentenceOf({ reason, label, suggestion }) {
  const [given, seen] = [{ names: namesIn(label) }, { names: namesIn(suggestion) }];
  const labelled = label ? ["Labelled ", given] : ["Not labelled"];
  const copy = suggestion ? "the image on the right" : "an image in another folder";
  return {
    "wrong class": [...labelled, ", but it looks like ", seen],
    "missing object": ["Not labelled, but it looks like ", seen],
    "extra object": [...labelled, ", but the model sees nothing there"],
    "misplaced object": [...labelled, ", but the model would put it at the dashed box"],
    "wrong mask": [...labelled, " inside the mark, but it looks like ", seen],
    "near copy": label ? [...labelled, `, and nearly the same as ${copy}`] : [`Nearly the same as ${copy}`],
    outlier: label ? [...labelled, ", and unlike the other images"] : ["Unlike the other images"],
  }[reason] ?? labelled;
}

function iou(a, b) {
  const overlap = (axis) => Math.max(0, Math.min(a[axis] + a[axis + 2], b[axis] + b[axis + 2]) - Math.max(a[axis], b[axis]));
  const shared = overlap(0) * overlap(1);
  return shared / (a[2] * a[3] + b[2] * b[3] - shared || 1);
}

// A polygon's `box` is the prompt that it was drawn from, and not its extent.
const extentOf = (object) => (object.parts ? boxAround(object.parts.flat()) : object.box && boxAround(ringOf(object)));

// Finds the object of that class which overlaps the box most, and by more than `least`.
function objectAt(objects, box, classId, least) {
  const fits = objects.filter((each) => each.class === classId && extentOf(each)).map((each) => [iou(extentOf(each), box), each]);
  return fits.filter(([overlap]) => overlap > least).sort(([a], [b]) => b - a)[0]?.[1];
}

// Gives {object, words, objects}: the object in question, and what taking the suggestion does and leaves.
// There are no `objects` where the suggestion cannot be taken, as when the labels have changed since the audit.
// A missing polygon has `outline` in their place: the class and the box from which it is to be drawn.
export function fixOf({ reason, label, suggestion, box }, task, objects, classes) {
  const [given, seen] = [label, suggestion].map((cell) => namesIn(cell).map((name) => classes.find((each) => each.name === name)?.id));
  if (task === "classify") return reason === "wrong class" ? relabelling(objects, given, seen, suggestion) : {};
  if (task === "segment" || task === "keypoints" || !box) return {};
  if (reason === "missing object") {
    const [classId] = seen;
    if (classId === undefined || objectAt(objects, box, classId, 0.5)) return {};
    if (task === "instances") return { words: "Outline it", outline: { class: classId, box } };
    return { words: "Add the box", objects: [...objects, { id: newId(), class: classId, accepted: true, box }] };
  }
  const object = objectAt(objects, box, given[0], reason === "misplaced object" ? 0 : SAME_OBJECT);
  const replaced = (...others) => objects.flatMap((each) => (each === object ? others : each));
  if (!object) return {};
  if (reason === "extra object") return { object, words: "Delete it", objects: replaced() };
  if (reason === "wrong class" && seen[0] !== undefined) {
    return { object, words: `Relabel as ${suggestion}`, objects: replaced({ ...object, class: seen[0] }) };
  }
  if (reason === "misplaced object" && task === "detect" && !object.angle && iou(object.box, box) < 0.999) {
    return { object, words: "Move the box there", objects: replaced({ ...object, box, edits: (object.edits ?? 0) + 1 }) };
  }
  return { object };
}

function relabelling(objects, given, seen, suggestion) {
  const has = (id) => objects.some((each) => each.class === id);
  const kept = objects.filter((each) => !given.includes(each.class) || seen.includes(each.class));
  const added = seen.filter((id) => !has(id)).map((id) => ({ id: newId(), class: id, accepted: true }));
  if (seen.includes(undefined) || !given.every(has) || (kept.length === objects.length && !added.length)) return {};
  return { words: suggestion ? `Relabel as ${namesIn(suggestion).join(" + ")}` : "Remove the label", objects: [...kept, ...added] };
}
