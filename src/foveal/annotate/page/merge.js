// Merging two sets of changes to one image's labels. Objects are never changed in place, and have lasting ids.

import { newId } from "./dom.js";
import { MOST_FIXED } from "./geometry.js";
import { ClassMap } from "./pixels.js";

const canonical = (value) => JSON.stringify(value, (_, each) =>
  each?.constructor === Object ? Object.fromEntries(Object.entries(each).sort(([a], [b]) => (a < b ? -1 : 1))) : each);

export const same = (a, b) => a === b || canonical(a) === canonical(b);

const CLASH = Symbol("both sides changed it, and differently");

const pick = (before, a, b) => (same(a, before) || same(a, b) ? b : same(b, before) ? a : CLASH);

// An image with an object that is not accepted is not done, since that object would train as background.
export const notDoneIfPending = ({ objects, done }) => ({ objects, done: done && objects.every((each) => each.accepted) });

// Each key is merged by itself, and one that a side has deleted goes.
function mergeKeys(before, a, b) {
  const merged = Object.keys({ ...a, ...b }).map((key) => [key, pick(before[key], a[key], b[key])]);
  return merged.some(([, value]) => value === CLASH) ? CLASH : Object.fromEntries(merged.filter(([, value]) => value !== undefined));
}

// One side may have turned a box that the other moved, and each may have changed other keypoints.
function mergeBoxes(before, a, b) {
  const keypoints = before.keypoints && mergeKeys(before.keypoints, a.keypoints, b.keypoints);
  const edits = Math.max(a.edits ?? 0, b.edits ?? 0);
  const merged = keypoints === CLASH ? CLASH : mergeKeys(...[before, a, b].map((each) => ({ ...each, keypoints, edits })));
  return merged.box || Object.keys(merged.keypoints ?? {}).length ? merged : CLASH;
}

// Each side may have moved other vertices.
function mergePolygons(before, a, b) {
  const counts = ({ parts }) => parts.map((ring) => ring.length);
  if (!same(counts(before), counts(a)) || !same(counts(before), counts(b))) return CLASH;
  const parts = before.parts.map((ring, part) => ring.map((vertex, at) => pick(vertex, a.parts[part][at], b.parts[part][at])));
  if (parts.flat().includes(CLASH)) return CLASH;
  const placed = new Set([...(a.fixed ?? []), ...(b.fixed ?? [])].map(String));
  const { mask, ...rest } = b;
  return { ...rest, parts, fixed: parts.flat().filter((vertex) => placed.has(String(vertex))).slice(-MOST_FIXED) };
}

function mergeShapes(before, a, b) {
  const whole = pick(before, a, b);
  return whole === CLASH ? (before.parts ? mergePolygons : mergeBoxes)(before, a, b) : whole;
}

// An object's class, its acceptance and its shape are merged each by itself. `resolve` is given each outcome, and theirs.
function mergeObject(before, a, b, resolve) {
  const whole = pick(before, a, b);
  if (whole !== CLASH || !(before && a && b)) return resolve(whole, b);
  const shapes = [before, a, b].map(({ class: _, accepted, ...shape }) => shape);
  const shape = resolve(mergeShapes(...shapes), shapes[2]);
  const [classId, accepted] = ["class", "accepted"].map((key) => resolve(pick(before[key], a[key], b[key]), b[key]));
  return shape === CLASH || classId === CLASH ? CLASH : { ...shape, class: classId, accepted };
}

// Where both sides changed the same thing, both versions of the object stay, and this side's waits to be accepted.
function mergeObjects(base, mine, theirs, yields) {
  const [was, own, other] = [base, mine, theirs].map((side) => new Map(side.map((each) => [each.id, each])));
  const resolve = (outcome, their) => (yields && outcome === CLASH ? their : outcome);
  const objects = [];
  let clash = null;
  for (const id of new Set([...other.keys(), ...own.keys()])) {
    const [a, b] = [own.get(id), other.get(id)];
    const merged = mergeObject(was.get(id), a, b, resolve);
    if (merged !== CLASH) objects.push(merged);
    else {
      clash = "Both changed the same object, and every version is kept.";
      objects.push(b, a && b ? { ...a, id: newId(), accepted: false } : a);
    }
  }
  return { objects: objects.filter(Boolean), clash };
}

// Two tabs' answers must not add up to an image with two classes.
function mergeImageClasses(base, mine, theirs, yields) {
  const objects = pick(base, mine, theirs);
  if (objects !== CLASH) return { objects };
  return yields ? { objects: theirs } : { objects: mine, clash: "Both labelled it, and this tab's label is kept." };
}

// Each pixel is merged by itself, so the masks never come to overlap.
function mergeMasks(base, mine, theirs, yields) {
  const whole = pick(base, mine, theirs);
  if (whole !== CLASH) return { objects: whole };
  const size = [...mine, ...theirs][0].mask.size.toReversed();
  const [was, own, other] = [base, mine, theirs].map((side) => ClassMap.of(side, size));
  const merged = yields ? own.withChanges(was, other) : other.withChanges(was, own);
  const accepted = new Set([...mine, ...theirs].filter((each) => each.accepted).map((each) => each.class));
  return { objects: merged.toObjects([...theirs, ...mine]).map((each) => ({ ...each, accepted: accepted.has(each.class) })) };
}

const MERGES = { classify: mergeImageClasses, detect: mergeObjects, keypoints: mergeObjects, segment: mergeMasks, instances: mergeObjects };

// Gives the merged content, and words for the user if the sides clashed. With `yields`, theirs wins every clash.
export function merge(task, base, mine, theirs, yields = false) {
  const { objects, clash } = MERGES[task](base.objects, mine.objects, theirs.objects, yields);
  const content = { objects, done: pick(base.done, mine.done, theirs.done) };
  return { content: same(content, theirs) ? theirs : notDoneIfPending(content), clash };
}
