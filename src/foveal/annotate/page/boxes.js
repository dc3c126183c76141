// Boxes, each [x, y, width, height]: what the tasks `detect` and `keypoints` share.

import { cursorFor, gripOn, INSIDE, isCorner, moved, resized, ringOf, spotOf } from "./box-frame.js";
import { Editor } from "./editor.js";
import { contains, minus, rounded } from "./geometry.js";
import { same } from "./merge.js";
import { Pointer, REACH } from "./pointer.js";

const CROWD = 8; // with more boxes of one class, their tags would hide the objects
const OVERHANG = 12; // how far, in CSS pixels, a box's tag may reach past it
const HANDLES = [0, 0.5, 1].flatMap((x) => [0, 0.5, 1].map((y) => [x, y])).filter(([x, y]) => x !== 0.5 || y !== 0.5);

// A suggestion that is corrected is accepted by that.
export class BoxEditor extends Editor {
  placeOf(object) { return object; }

  // The smallest come first, so that a cup on a table can be picked.
  get bySize() {
    const areaOf = ({ box }) => box[2] * box[3];
    return this.objects.map((each) => [areaOf(this.placeOf(each)), each]).sort(([a], [b]) => a - b).map(([, each]) => each);
  }

  objectAt(point) { return this.bySize.find((each) => contains(ringOf(this.placeOf(each)), point)); }

  reclassify(object, classId) { this.replace(object, { ...object, class: classId, accepted: true }); }

  // The object as it would be after a move in an image of `size`.
  moved(object, by, size) { return { ...object, box: rounded(moved(object, by, size)) }; }

  // Puts `edited` in the place of an object, unless that has changed meanwhile or the edit leaves no box.
  correct(object, edited) {
    const isStillThere = this.all.some((each) => same(each, object));
    const isTooThin = !same(edited.box?.slice(2), object.box?.slice(2)) && edited.box?.slice(2).some((side) => side < 1);
    if (isStillThere && !isTooThin) this.replace(object, { ...edited, accepted: true, edits: (object.edits ?? 0) + 1 });
  }
}

// A gesture that changes an object has that `object`, and the `edited` one that it would leave.
export class BoxTools extends Pointer {
  lineWidth = 2;
  fills = ["10", "30"]; // the opacity of a box's inside, and of a marked one's

  start() { this.use(this.tools[0][0]); }

  // The box that a press would take hold of, and how. With a tool that draws, most of the image stays free for a new box.
  get held() {
    if (!this.at) return null;
    const { editor, view } = this;
    const { selected } = editor;
    const holdOn = (object) => ({ object, grip: gripOn(editor.placeOf(object), view.toImage(this.at), REACH / view.scale) });
    const holds = editor.bySize.map(holdOn).filter((each) => each.grip);
    const own = holds.find((each) => each.object === selected);
    if (own && !same(own.grip, INSIDE)) return own;
    if (this.tool === "move") return holds.find((each) => !same(each.grip, INSIDE)) ?? own ?? holds[0];
    return holds.find((each) => !each.object.accepted && isCorner(each.grip)) ?? own;
  }

  press() {
    const { held, editor } = this;
    if (held) return this.#dragHeld(held);
    return this.tool === "box" ? this.dragBox((box) => editor.addBox(rounded(box))) : this.pan(() => editor.select(null));
  }

  rightClick() {
    const object = this.hovered ?? this.held?.object;
    if (object) this.editor.remove(object);
  }

  // A gesture that corrects an object. `edit` is given how far the pointer has gone in the image.
  dragObject(object, edit, others) {
    const start = this.view.toImage(this.at);
    const gesture = { object, ...others };
    gesture.move = () => (gesture.edited = edit(minus(this.view.toImage(this.at), start)));
    gesture.end = () => this.editor.correct(object, gesture.edited);
    return gesture;
  }

  #dragHeld({ object, grip }) {
    const { editor, view: { size } } = this;
    if (same(grip, INSIDE)) return this.dragObject(object, (by) => editor.moved(object, by, size), { grip, click: () => editor.select(this.hovered) });
    const edit = (by) => ({ ...object, box: rounded(resized(editor.placeOf(object), grip, by, size)) });
    return this.dragObject(object, edit, { grip, slack: 2, click: () => editor.select(object) });
  }

  // The object as the gesture under way would leave it.
  shown(object) { return (object.id === this.gesture?.object?.id && this.gesture.edited) || object; }

  // The object that a press would act on.
  get pointed() { return this.held?.object ?? this.hovered; }

  // Returns the cursor.
  paint(painter, isHidden) {
    const { editor, gesture } = this;
    const { selected, classes } = editor;
    const held = gesture ? gesture.grip && gesture : this.held;
    const pointed = gesture ? gesture.object : this.pointed;
    const others = isHidden ? [] : editor.bySize.reverse().filter((each) => each !== selected && each !== pointed);
    for (const object of others) this.paintObject(painter, object, false);
    for (const alike of Map.groupBy(editor.objects, (each) => each.class).values()) {
      const tagged = alike.length > CROWD ? [] : alike.filter((each) => others.includes(each));
      for (const object of tagged) this.#paintTag(painter, object, editor.placeOf(object).box[2] * this.view.scale + OVERHANG);
    }
    for (const object of new Set([pointed, selected].filter(Boolean))) this.paintObject(painter, this.shown(object), true);
    if (selected) this.paintHandles(painter, editor.placeOf(this.shown(selected)), classes.of(selected.class).colour);
    if (gesture?.box) this.paintNew(painter, { box: gesture.box });
    if (this.isPanning) return "grab";
    return held ? cursorFor(held.grip, held.object.angle) : this.paintCursor(painter);
  }

  // Paints what follows a pointer that holds no box, and returns the cursor.
  paintCursor(painter) {
    if (this.tool === "move") return "grab";
    if (this.at) painter.crosshair(this.at);
    return "crosshair";
  }

  paintNew(painter, place) { this.paintObject(painter, { class: this.editor.classes.currentId, accepted: true, ...place }, true); }

  paintObject(painter, object, isMarked) {
    const { colour } = this.editor.classes.of(object.class);
    const style = { dashed: !object.accepted, fill: this.fills[Number(isMarked)], width: this.lineWidth + isMarked };
    painter.path([ringOf(this.editor.placeOf(object))], colour, style);
    if (isMarked) this.#paintTag(painter, object, Infinity);
  }

  paintHandles(painter, place, colour) {
    const isRoomy = Math.min(...place.box.slice(2)) * this.view.scale > 4 * REACH;
    for (const shares of HANDLES) if (isRoomy || !shares.includes(0.5)) painter.dot(spotOf(place, shares), 4, "#fff", colour);
  }

  #paintTag(painter, object, room) {
    const { name, colour } = this.editor.classes.of(object.class);
    const texts = this.editor.hasScore(object) ? [`${name} ${object.score.toFixed(2)}`, name] : [name];
    const highest = ringOf(this.editor.placeOf(object)).reduce((best, each) => (each[1] < best[1] ? each : best));
    painter.tag(highest, texts, colour, room);
  }
}
