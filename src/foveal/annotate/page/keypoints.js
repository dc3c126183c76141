// The task `keypoints`: placing an object's points in order, and correcting them and its box.

import { BoxTools } from "./boxes.js";
import { distance, plus, rounded, shiftWithin } from "./geometry.js";
import { HIDDEN, KeypointEditor, VISIBLE } from "./keypoint-editor.js";
import { SCORE_KEYS } from "./objects.js";
import { colourOfPoint, PointPanel } from "./point-panel.js";
import { REACH } from "./pointer.js";
import { SkeletonDialog } from "./skeleton-dialog.js";

export class KeypointTools extends BoxTools {
  static Editor = KeypointEditor;

  lineWidth = 1;
  fills = ["00", "12"];
  tools = [
    ["points", ["P"], "Points", "Click an object's points in order"],
    ["box", ["B"], "Box", "Drag an object's box, then click its points"],
    ["move", ["V"], "Move", "Drag any object or its box, and pan"],
  ];
  keys = [
    [["N"], "Begin a new object, also on top of another", () => this.#withSkeleton(() => this.editor.placeFrom(0))],
    [["S"], "Skip the next point: it is not labelled", () => this.#withSkeleton(() => this.editor.skip())],
    [["X"], "Mark the point under the pointer, or the last one, as hidden or visible", () => this.#toggleHidden()],
    [["Backspace"], "Take back the last point or skip, while placing", () => (this.editor.isPlacing ? this.undo() : this.editor.remove())],
    [["R"], "Let the object's box follow its points", () => this.editor.letBoxFollow(), "follow"],
    [["T"], "Edit the class's skeleton", () => this.dialog.open(), "skeleton-open"],
    SCORE_KEYS,
  ];
  mouse = [
    ["click", "Place the next point; with Shift, as hidden"],
    ["click an object", "Select it"],
    ["drag a point", "Move it"],
    ["drag the selected object", "Move it, or its box's corner or edge"],
    ["right-click a point", "Delete it (or Alt+click)"],
    ["right-click a suggestion", "Delete it"],
  ];

  start() {
    this.dialog = new SkeletonDialog(this.editor);
    new PointPanel(this.editor);
    super.start();
  }

  get hint() {
    const { editor } = this;
    const { points } = editor.skeletonOf(editor.classId);
    const placing = (at) => `Click ${points[at].name} (${at + 1} of ${points.length}). Shift+click if it is hidden. S skips it.`;
    if (!points.length) return "Press T to name this class's points.";
    if (editor.isPlacing) return placing(editor.next);
    if (editor.selected) return "Drag a point, the object or its box. Right-click deletes a point.";
    if (editor.pending.length) return "Drag a point to correct. Right-click deletes.";
    return { points: placing(0), box: "Drag a box around an object.", move: "Drag a point or an object." }[this.tool];
  }

  undo() { this.editor.undo(); }

  #withSkeleton(action) {
    if (!this.editor.labels) return;
    if (this.editor.skeletonOf(this.editor.classId).points.length) action();
    else this.dialog.open();
  }

  // The nearest point within reach, as {object, point}. The selected object's come first, and while placing only those count.
  get #heldPoint() {
    if (!this.at) return null;
    const { editor } = this;
    const near = (objects) => objects
      .flatMap((object) => editor.pointsOf(object).map((point) => ({ object, point, gap: distance(this.view.toScreen(point.spot), this.at) })))
      .filter((each) => each.gap < REACH)
      .sort((a, b) => a.gap - b.gap)[0];
    return near(editor.selected ? [editor.selected] : []) ?? (editor.isPlacing ? null : near(editor.objects));
  }

  get held() { return this.editor.isPlacing || this.#heldPoint ? null : super.held; }

  get pointed() { return this.editor.isPlacing ? null : this.#heldPoint?.object ?? super.pointed; }

  // Whether a click would place a point. In another object's box it selects that, unless placing has begun.
  get #wouldPlace() { return this.editor.isPlacing || (this.tool === "points" && !this.pointed); }

  press(event) {
    const { editor } = this;
    const held = this.#heldPoint;
    if (held && event.altKey) return this.pan(() => this.rightClick());
    const place = () => this.#withSkeleton(() => editor.place(this.point, this.isShiftDown ? HIDDEN : VISIBLE));
    if (held) return this.#dragPoint(held, editor.isPlacing ? { click: place } : { slack: 2, click: () => editor.select(held.object) });
    if (this.#wouldPlace) return { places: true, move: () => {}, end: place, click: place };
    return this.tool === "points" && !this.held ? this.pan(() => editor.select(this.hovered)) : super.press(event);
  }

  // A click that just misses a point must not delete a whole object that someone has labelled.
  rightClick() {
    const held = this.#heldPoint;
    if (held) this.editor.removePoint(held.object, held.point.id);
    else if (this.pointed?.accepted === false) this.editor.remove(this.pointed);
  }

  #dragPoint({ object, point }, others) {
    const { editor, view } = this;
    editor.last = { id: object.id, pointId: point.id };
    const spotAfter = (by) => rounded(plus(point.spot, shiftWithin([point.spot], by, view.size)));
    return this.dragObject(object, (by) => editor.withPoint(object, point.id, [...spotAfter(by), object.keypoints[point.id][2]]), { point, ...others });
  }

  #toggleHidden() {
    const { editor } = this;
    const held = this.#heldPoint;
    const object = held?.object ?? editor.objects.find((each) => each.id === editor.last?.id);
    const pointId = held?.point.id ?? editor.last?.pointId;
    if (object?.keypoints[pointId] && !this.gesture) editor.toggleHidden(object, pointId);
  }

  paintObject(painter, object, isMarked) {
    const { editor } = this;
    const { colour } = editor.classes.of(object.class);
    const { edges } = editor.skeletonOf(object.class);
    const points = editor.pointsOf(object);
    const spots = new Map(points.map((each) => [each.position, each.spot]));
    if (object.box || !editor.isPlacing || object.id !== editor.selectedId) super.paintObject(painter, object, isMarked);
    const lines = edges.map((ends) => ends.map((each) => spots.get(each))).filter((ends) => ends.every(Boolean));
    painter.lines(lines, colour, { dashed: !object.accepted, width: isMarked ? 2.5 : 1.75 });
    for (const { position, spot, isHidden } of points) {
      const own = colourOfPoint(position);
      painter.dot(spot, isMarked ? 5 : 4, isHidden ? "#000a" : own, isHidden ? own : "#000");
    }
  }

  paintHandles(painter, place, colour) {
    if (!this.editor.isPlacing) super.paintHandles(painter, place, colour);
  }

  paintCursor(painter) {
    const { editor, gesture } = this;
    const held = gesture ? gesture.point && gesture : !editor.isPlacing && this.#heldPoint;
    if (held) {
      const [x, y, visibility] = this.shown(held.object).keypoints[held.point.id];
      painter.caption([x, y], held.point.name + (visibility === HIDDEN ? " (hidden)" : ""));
      return "move";
    }
    if (!this.at || !(gesture ? gesture.places : this.#wouldPlace)) return this.tool === "points" ? "pointer" : super.paintCursor(painter);
    this.#paintNext(painter);
    return "crosshair";
  }

  // The next point's name beside the pointer, and its lines to the points that are placed.
  #paintNext(painter) {
    const { editor } = this;
    const object = editor.isPlacing && editor.selected;
    const classId = object ? object.class : editor.classes.currentId;
    const { points, edges } = editor.skeletonOf(classId);
    const next = Math.max(0, editor.next);
    if (!points.length) return;
    const isJoined = ({ position }) => edges.some((ends) => ends.includes(position) && ends.includes(next));
    const lines = (object ? editor.pointsOf(object) : []).filter(isJoined).map(({ spot }) => [spot, this.point]);
    painter.lines(lines, editor.classes.of(classId).colour, { dashed: true, width: 1 });
    painter.caption(this.point, points[next].name, colourOfPoint(next));
  }
}
