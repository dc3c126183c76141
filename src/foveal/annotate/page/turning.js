// The task `detect`: boxes that are upright, or turned by an `angle`.

import { alongSide, centreOf, directionOf, spotOf, turned, wrapped } from "./box-frame.js";
import { BoxEditor, BoxTools } from "./boxes.js";
import { distance, minus, plus, rounded } from "./geometry.js";
import { SCORE_KEYS } from "./objects.js";
import { REACH } from "./pointer.js";

const SNAP = 15; // degrees
const STALK = 26; // how far, in CSS pixels, the knob that turns a box stands off it
const SIDES = [[0.5, 0], [0.5, 1], [1, 0.5], [0, 0.5]];

const snapped = (degrees) => SNAP * Math.round(degrees / SNAP);

// An upright box has no `angle`.
function withAngle({ angle: _, ...object }, degrees) {
  const [angle] = rounded([wrapped(degrees)]);
  return angle ? { ...object, angle } : object;
}

class TurnedBoxEditor extends BoxEditor {
  describe({ box, angle }) { return `${Math.round(box[2])}×${Math.round(box[3])}${angle ? `, ${Math.round(angle)}°` : ""}`; }

  addBox(box, angle = 0) { this.add(withAngle({ box }, angle)); }
}

export class TurningTools extends BoxTools {
  static Editor = TurnedBoxEditor;

  tools = [
    ["box", ["B"], "Box", "Drag a box around an object"],
    ["rotated", ["R"], "Rotated", "Drag along one side of an object, then click on the opposite side"],
    ["move", ["V"], "Move", "Drag any box or its edges, and pan"],
  ];
  keys = [
    [["Z", "X"], "Turn the box left and right by 1°", (at, event) => this.#turn((angle) => angle + (at ? 1 : -1), event)],
    [["Shift+Z", "Shift+X"], `Turn it to the next multiple of ${SNAP}°`, (at, event) => this.#turn((angle) => SNAP * (at ? Math.floor(angle / SNAP) + 1 : Math.ceil(angle / SNAP) - 1), event)],
    [["U"], "Set it upright", (_, event) => this.#turn(() => 0, event)],
    SCORE_KEYS,
  ];
  mouse = [
    ["click a box", "Select it"],
    ["drag the selected box", "Move it, or its corner or edge"],
    ["drag its knob", `Turn it; with Shift, in steps of ${SNAP}°`],
    ["drag a suggestion's corner", "Correct it and accept it"],
    ["right-click a box", "Delete it"],
  ];
  #turnedId = null; // the object that the key which is held down has turned

  get sketchHint() { return this.sketch[1] ? "Click on the opposite side." : "Click where this side ends. Shift snaps its angle."; }

  get hint() {
    if (this.editor.selected) return "Drag the box, a corner or an edge. The knob, Z and X turn it.";
    if (this.editor.pending.length) return "Drag a corner to correct. Right-click deletes.";
    return { box: "Drag a box around an object.", rotated: "Drag along one side of an object.", move: "Drag a box, a corner or an edge." }[this.tool];
  }

  // Keys turn the selected box, or else the one under the pointer. Holding one down is one step of undo.
  #turn(angleAfter, { repeat }) {
    const { editor } = this;
    const object = repeat ? editor.objects.find((each) => each.id === this.#turnedId) : editor.selected ?? this.hovered;
    this.#turnedId = null;
    const edited = object && withAngle(object, angleAfter(object.angle ?? 0));
    if (!object || this.isBusy || edited.angle === object.angle) return;
    this.#turnedId = object.id;
    editor.correct(object, edited);
    if (repeat) editor.labels.joinSteps();
  }

  // The knob stands off the box's top, or off the first other side at which it is in the window.
  #knobOf(place, sides = SIDES) {
    const { view, canvas } = this;
    const knobs = sides.map((side) => {
      const foot = spotOf(place, side);
      return { side, foot, tip: plus(foot, turned(side.map((each) => ((2 * each - 1) * STALK) / view.scale), place.angle)) };
    });
    const room = [canvas.clientWidth, canvas.clientHeight];
    return knobs.find(({ tip }) => view.toScreen(tip).every((each, axis) => each > REACH && each < room[axis] - REACH)) ?? knobs[0];
  }

  get #heldKnob() {
    const knob = this.at && this.editor.selected && this.#knobOf(this.editor.selected);
    return knob && distance(this.view.toScreen(knob.tip), this.at) < REACH ? knob : null;
  }

  get held() { return this.sketch.length || this.#heldKnob ? null : super.held; }

  get pointed() { return this.sketch.length || this.#heldKnob ? null : super.pointed; }

  press(event) {
    const knob = this.#heldKnob;
    if (knob) return this.#dragKnob(knob);
    return this.tool === "rotated" && !this.held ? this.#drawAlongSide() : super.press(event);
  }

  rightClick() { this.sketch.length ? this.cancel() : super.rightClick(); }

  #dragKnob({ side }) {
    const object = this.editor.selected;
    const bearing = () => directionOf(minus(this.view.toImage(this.at), centreOf(object.box)));
    const offset = (object.angle ?? 0) - bearing();
    const edit = () => withAngle(object, this.isShiftDown ? snapped(offset + bearing()) : offset + bearing());
    return this.dragObject(object, edit, { side, slack: 2 });
  }

  // The sketch holds the ends of the first side. That is dragged, or clicked at each end.
  #drawAlongSide() {
    const { editor, sketch } = this;
    const pressed = this.point;
    const goOn = () => {
      if (!this.sketch.length) return; // it was undone during the drag
      if (this.sketch.length < 2) return distance(this.sketch[0], this.#sideEnd) >= this.#leastSide && this.sketch.push(this.#sideEnd);
      const { box, angle } = alongSide(...this.sketch, this.view.toImage(this.at));
      if (box[3] < this.#leastSide) return; // as after a double click at the side's end
      editor.addBox(rounded(box), angle);
      this.cancel();
    };
    const begin = () => {
      this.sketch = [pressed];
      editor.select(null);
    };
    if (sketch.length) return { move: () => {}, end: goOn, click: goOn };
    return { move: begin, end: goOn, click: () => (this.hovered ? editor.select(this.hovered) : begin()) };
  }

  // A pixel of the image, and more than a click's jitter on the screen.
  get #leastSide() { return Math.max(1, 2 / this.view.scale); }

  get #sideEnd() {
    const along = minus(this.point, this.sketch[0]);
    return this.isShiftDown ? plus(this.sketch[0], turned([Math.hypot(...along), 0], snapped(directionOf(along)))) : this.point;
  }

  paintHandles(painter, place, colour) {
    const side = this.gesture?.side;
    const { foot, tip } = this.#knobOf(place, side && [side]);
    painter.lines([[foot, tip]], colour);
    super.paintHandles(painter, place, colour);
    painter.dot(tip, 5.5, colour, "#fff");
    if (side) painter.caption(tip, `${(place.angle ?? 0).toFixed(1)}°`);
  }

  paintCursor(painter) {
    const { sketch, editor: { classes } } = this;
    if (this.gesture?.side || this.#heldKnob) return this.gesture ? "grabbing" : "grab";
    if (this.tool !== "rotated") return super.paintCursor(painter);
    const { colour } = classes.of(classes.currentId);
    if (this.at && sketch[1]) this.paintNew(painter, alongSide(...sketch, this.view.toImage(this.at)));
    else if (this.at && sketch[0]) painter.lines([[sketch[0], this.#sideEnd]], colour, { width: 3 });
    for (const end of sketch) painter.dot(end, 4, "#fff", colour);
    return "crosshair";
  }
}
