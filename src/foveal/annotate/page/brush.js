// The task `segment`: a brush for masks. An image has one mask for each class, and they never overlap.

import { $ } from "./dom.js";
import { Editor } from "./editor.js";
import { polygonShape, strokeShape } from "./geometry.js";
import { MaskLayer } from "./mask-layer.js";
import { BACKGROUND, ClassMap, maskArea } from "./pixels.js";
import { Pointer } from "./pointer.js";
import { bindControl, nudge } from "./preferences.js";

const SIZE_STEP = 0.25; // of one key press, in doublings of the brush's width

class MaskEditor extends Editor {
  spares = false; // whether painting leaves the other classes' pixels alone
  #decoded = {};

  describe({ mask }) { return `${((100 * maskArea(mask)) / (mask.size[0] * mask.size[1])).toFixed(1)}%`; }

  // A whole class is too much to hide for its score.
  hasScore() { return false; }

  get map() {
    const { all, labels } = this;
    if (this.#decoded.all !== all) this.#decoded = { all, map: ClassMap.of(all, labels.size) };
    return this.#decoded.map;
  }

  objectAt(point) {
    const classId = this.map.classAt(point);
    return this.all.find((each) => each.class === classId);
  }

  // Gives what a stroke makes of a pixel's class.
  rule(erases) {
    const { spares, classes: { currentId } } = this;
    const [from, to] = erases ? [currentId, BACKGROUND] : [BACKGROUND, currentId];
    return (value) => (spares && value !== from ? value : to);
  }

  // Painting with a class accepts its mask, which is the user's own work from then on.
  keep(map, paintedId) {
    const objects = map.toObjects(this.all).map((each) => (each.class === paintedId ? { ...each, accepted: true } : each));
    this.labels.change({ objects });
    if (this.all === objects) this.#decoded = { all: objects, map };
  }

  addPolygon(ring) { this.keep(this.map.painted(polygonShape(ring), this.rule(false)), this.classes.currentId); }

  reclassify(object, classId) {
    this.keep(this.map.mapped((value) => (value === object.class ? classId : value)), classId);
    this.select(null);
  }
}

export class BrushTools extends Pointer {
  static Editor = MaskEditor;

  tools = [
    ["brush", ["B"], "Brush", "Paint with the class"],
    ["eraser", ["X"], "Eraser", "Paint background"],
    ["polygon", ["P", "N"], "Polygon", "Fill a polygon with the class"],
    ["move", ["V"], "Select", "Select a class's mask, and pan"],
  ];
  keys = [
    [["[", "]"], "A smaller and a larger brush", (at) => nudge("brush-size", at ? SIZE_STEP : -SIZE_STEP)],
    [["L"], "Lock the other classes, or let the brush cover them", () => this.#toggleSparing(), "spare"],
  ];
  mouse = [
    ["Alt+drag", "Erase"],
    ["Shift+click", "Paint a straight line from the last stroke"],
    ["right-click", "Take up the class that is there"],
    ["Shift+wheel", "Change the brush's size"],
  ];
  #last = {}; // the image of the last stroke, and where it ended

  start() {
    this.layer = new MaskLayer($("masks"), this.view);
    bindControl("brush-size", (doublings) => {
      this.width = 2 ** doublings; // on the screen, so that zooming in makes the brush finer
      this.changed();
    });
    bindControl("opacity", (value) => ($("masks").style.opacity = value));
    this.use("brush");
  }

  #toggleSparing() {
    this.editor.spares = !this.editor.spares;
    $("spare").ariaPressed = this.editor.spares;
  }

  wheel(pixels, event) {
    if (event.shiftKey) nudge("brush-size", (-pixels * SIZE_STEP) / 100);
    else super.wheel(pixels, event);
  }

  // The brush's width in the image's pixels.
  get diameter() { return Math.max(1, Math.round(this.width / this.view.scale)); }

  // The brush lies on whole pixels, so a dab has the same shape everywhere, and the finest is one pixel.
  #centre(at) { return this.view.toImage(at).map((each) => (this.diameter % 2 ? Math.floor(each) + 0.5 : Math.round(each))); }

  get hint() {
    const { editor, tool } = this;
    if (editor.selected) return "A digit relabels this whole mask.";
    const under = this.hovered && editor.classes.of(this.hovered.class).name;
    if (under && !this.gesture) return `${under}${this.hovered.accepted ? "" : ", suggested"}`;
    if (tool === "polygon") return "Click around an area.";
    return tool === "move" ? "Click a mask to select it." : "[ and ] change the brush's size.";
  }

  press({ altKey, shiftKey }) {
    const { editor, tool } = this;
    if (tool === "polygon") return this.addToSketch();
    if (tool === "move") return this.pan(() => editor.select(this.hovered));
    editor.select(null); // or the next class key would relabel it
    return this.#stroke(tool === "eraser" || altKey, shiftKey && this.#last.labels === editor.labels ? this.#last.end : null);
  }

  rightClick() {
    const classId = this.hovered?.class;
    if (this.editor.classes.list.some((each) => each.id === classId)) this.editor.classes.use(classId);
  }

  #stroke(erases, from) {
    const { editor } = this;
    const before = editor.map;
    const rule = editor.rule(erases);
    const paintedId = erases ? null : editor.classes.currentId;
    const gesture = { slack: 0, map: before, erases };
    const paintTo = (at) => {
      const to = this.#centre(at);
      gesture.map = gesture.map.painted(strokeShape(from ?? to, to, this.diameter / 2), rule);
      from = to;
    };
    // A frame's events are all followed, so that a quick curve stays round.
    gesture.move = (event) => {
      for (const { clientX, clientY } of event.getCoalescedEvents?.() ?? []) paintTo([this.at[0] + clientX - event.clientX, this.at[1] + clientY - event.clientY]);
      paintTo(this.at);
    };
    gesture.end = () => {
      this.#last = { labels: editor.labels, end: from };
      editor.keep(editor.map === before ? gesture.map : editor.map.withChanges(before, gesture.map), paintedId);
    };
    paintTo(this.at);
    return gesture;
  }

  // Returns the cursor.
  paint(painter, isHidden) {
    const { editor, gesture, tool } = this;
    const { classes } = editor;
    const { colour } = classes.of(classes.currentId);
    const map = gesture?.map ?? editor.map;
    this.layer.draw(map, classes, editor.pending.map((each) => each.class), editor.selected?.class, isHidden && !gesture?.map);
    this.paintSketch(painter, colour);
    $("brush-pixels").textContent = `${this.diameter} px`;
    if (this.isPanning || tool === "move") return "grab";
    if (tool === "polygon" || !this.at) return "crosshair";
    const [centre, radius] = [this.#centre(this.at), (this.diameter * this.view.scale) / 2];
    painter.dot(centre, radius + 1.25, "#0000", "#000a");
    painter.dot(centre, radius, tool === "eraser" || gesture?.erases ? "#0000" : `${colour}66`, "#fff");
    return radius > 4 ? "none" : "crosshair";
  }
}
