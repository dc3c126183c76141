// The task `detect`: plain boxes, each [x, y, width, height].

import { Editor } from "./editor.js";
import { boxAround, contains, cornersOf, shiftWithin } from "./geometry.js";
import { same } from "./merge.js";
import { SCORE_KEYS } from "./objects.js";
import { Pointer, REACH } from "./pointer.js";

// A grip says, for x and for y, whether it holds the low edge (0), the high edge (1), or neither (null).
const isCorner = (grip) => !grip.includes(null);
const INSIDE = [null, null];
const CROWD = 8; // with more boxes of one class, their tags would hide the objects
const OVERHANG = 12; // how far, in CSS pixels, a box's tag may reach past it
const HANDLES = [0, 0.5, 1].flatMap((x) => [0, 0.5, 1].map((y) => [x, y])).filter(([x, y]) => x !== 0.5 || y !== 0.5);
const areaOf = ({ box }) => box[2] * box[3];
const rounded = (box) => box.map((each) => Math.round(each * 100) / 100);

// Finds how a point holds a box, if it does. A small box keeps its middle for moving.
function gripOn(box, point, reach) {
  const offsets = point.map((each, axis) => each - box[axis]);
  if (offsets.some((each, axis) => each < -reach || each > box[axis + 2] + reach)) return null;
  return offsets.map((each, axis) => {
    const inward = Math.min(reach, box[axis + 2] / 3);
    return each < inward ? 0 : each > box[axis + 2] - inward ? 1 : null;
  });
}

function cursorFor([x, y]) {
  if (x === null) return y === null ? "move" : "ns-resize";
  return y === null ? "ew-resize" : x === y ? "nwse-resize" : "nesw-resize";
}

// A suggestion that is corrected is accepted by that.
class BoxEditor extends Editor {
  describe({ box }) { return `${Math.round(box[2])}×${Math.round(box[3])}`; }

  // The smallest come first, so that a cup on a table can be picked.
  get bySize() { return this.objects.sort((a, b) => areaOf(a) - areaOf(b)); }

  objectAt(point) { return this.bySize.find((each) => contains(cornersOf(each.box), point)); }

  reclassify(object, classId) { this.replace(object, { ...object, class: classId, accepted: true }); }

  reshape(object, box) {
    const isStillThere = this.all.some((each) => same(each, object));
    if (!isStillThere || Math.min(box[2], box[3]) < 1) return;
    this.replace(object, { ...object, box: rounded(box), accepted: true, edits: (object.edits ?? 0) + 1 });
  }
}

export class BoxTools extends Pointer {
  static Editor = BoxEditor;

  tools = [
    ["box", ["B"], "Box", "Drag a box around an object"],
    ["move", ["V"], "Move", "Drag any box or its edges, and pan"],
  ];
  keys = [SCORE_KEYS];
  mouse = [
    ["click a box", "Select it"],
    ["drag the selected box", "Move it, or its corner or edge"],
    ["drag a suggestion's corner", "Correct it and accept it"],
    ["right-click a box", "Delete it"],
  ];

  start() { this.use("box"); }

  get hint() {
    if (this.editor.selected) return "Drag the box, a corner or an edge. A digit relabels it.";
    if (this.editor.pending.length) return "Drag a corner to correct. Right-click deletes.";
    return { box: "Drag a box around an object.", move: "Drag a box, a corner or an edge." }[this.tool];
  }

  // The box that a press would take hold of, and how. With the box tool, most of the image stays free for a new box.
  get held() {
    if (!this.at) return null;
    const { selected, bySize } = this.editor;
    const point = this.view.toImage(this.at);
    const holds = bySize.map((object) => ({ object, grip: gripOn(object.box, point, REACH / this.view.scale) })).filter((each) => each.grip);
    const own = holds.find((each) => each.object === selected);
    if (own && !same(own.grip, INSIDE)) return own;
    if (this.tool === "move") return holds.find((each) => !same(each.grip, INSIDE)) ?? own ?? holds[0];
    return holds.find((each) => !each.object.accepted && isCorner(each.grip)) ?? own;
  }

  press() {
    const { held, editor } = this;
    if (held) return this.#dragHeld(held);
    return this.tool === "box" ? this.dragBox((box) => editor.add({ box: rounded(box) })) : this.pan(() => editor.select(null));
  }

  rightClick() {
    const object = this.hovered ?? this.held?.object;
    if (object) this.editor.remove(object);
  }

  #dragHeld({ object, grip }) {
    const { editor, view } = this;
    const start = view.toImage(this.at);
    const [low, , high] = cornersOf(object.box);
    const isMove = same(grip, INSIDE);
    const gesture = { object, grip, slack: isMove ? undefined : 2 };
    gesture.move = () => {
      const by = view.toImage(this.at).map((each, axis) => each - start[axis]);
      const shift = shiftWithin([low, high], by, view.size);
      const moved = (corner, side) => corner.map((each, axis) => {
        if (isMove) return each + shift[axis];
        return grip[axis] === side ? Math.min(view.size[axis], Math.max(0, each + by[axis])) : each;
      });
      gesture.box = boxAround([low, high].map(moved));
    };
    gesture.end = () => editor.reshape(object, gesture.box);
    gesture.click = () => editor.select(isMove ? this.hovered : object);
    return gesture;
  }

  // Returns the cursor.
  paint(painter, isHidden) {
    const { editor, gesture } = this;
    const { selected, classes } = editor;
    const held = gesture ? gesture.grip && gesture : this.held;
    const pointed = gesture ? gesture.object : held?.object ?? this.hovered;
    const boxOf = (object) => (object.id === gesture?.object?.id && gesture.box) || object.box;
    const others = isHidden ? [] : editor.bySize.reverse().filter((each) => each !== selected && each !== pointed);
    for (const object of others) this.#paintBox(painter, object, object.box, false);
    for (const alike of Map.groupBy(editor.objects, (each) => each.class).values()) {
      const tagged = alike.length > CROWD ? [] : alike.filter((each) => others.includes(each));
      for (const object of tagged) this.#paintTag(painter, object, object.box, object.box[2] * this.view.scale + OVERHANG);
    }
    for (const object of new Set([pointed, selected].filter(Boolean))) this.#paintBox(painter, object, boxOf(object), true);
    if (selected) {
      const [x, y, width, height] = boxOf(selected);
      const handles = HANDLES.filter((each) => !each.includes(0.5) || Math.min(width, height) * this.view.scale > 4 * REACH);
      for (const [across, down] of handles) painter.dot([x + across * width, y + down * height], 4, "#fff", classes.of(selected.class).colour);
    }
    if (gesture?.box && !gesture.object) this.#paintBox(painter, { class: classes.currentId, accepted: true }, gesture.box, true);
    if (this.isPanning || (!held && this.tool === "move")) return "grab";
    if (held) return cursorFor(held.grip);
    if (this.at) painter.crosshair(this.at);
    return "crosshair";
  }

  #paintBox(painter, object, box, isMarked) {
    const { colour } = this.editor.classes.of(object.class);
    painter.path([cornersOf(box)], colour, { dashed: !object.accepted, fill: isMarked ? "30" : "10", width: isMarked ? 3 : 2 });
    if (isMarked) this.#paintTag(painter, object, box, Infinity);
  }

  #paintTag(painter, object, box, room) {
    const { name, colour } = this.editor.classes.of(object.class);
    const texts = this.editor.hasScore(object) ? [`${name} ${object.score.toFixed(2)}`, name] : [name];
    painter.tag(box.slice(0, 2), texts, colour, room);
  }
}
