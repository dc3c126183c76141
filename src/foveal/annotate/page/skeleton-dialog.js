// The dialog that edits a class's skeleton. A point keeps its id, so its name and its place in the order are free to change.

import { $, element } from "./dom.js";
import { plus } from "./geometry.js";
import { colourOfPoint } from "./point-panel.js";

const LEAST_RADIUS = 110;
const SPACING = 26; // the least arc, in CSS pixels, between two points of the diagram
const MARGIN = 24;
const BODY = ["eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"];
const PERSON = {
  points: ["nose", ...BODY.flatMap((part) => [`left_${part}`, `right_${part}`])].map((name) => ({ name })),
  edges: [[15, 13], [13, 11], [16, 14], [14, 12], [11, 12], [5, 11], [6, 12], [5, 6], [5, 7], [6, 8], [7, 9], [8, 10],
    [1, 2], [0, 1], [0, 2], [1, 3], [2, 4], [3, 5], [4, 6]],
};

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export class SkeletonDialog {
  #points = []; // each {name}, with its `id` if it is stored
  #edges = []; // pairs of those
  #picked = null; // the point from which the next line starts

  constructor(editor) {
    this.editor = editor;
    $("point-form").onsubmit = (event) => {
      event.preventDefault();
      this.#addTyped();
    };
    $("skeleton-source").onchange = ({ target }) => {
      this.#takeOver(this.sources[target.value][1]);
      target.value = "";
    };
    $("skeleton-save").onclick = () => this.#save();
  }

  open() {
    const { editor, editor: { classes } } = this;
    this.classId = editor.classId;
    const { points, edges, revision } = editor.skeletonOf(this.classId);
    this.revision = revision;
    this.#points = points.map((each) => ({ ...each }));
    this.#edges = edges.map((ends) => ends.map((each) => this.#points[each]));
    this.#picked = null;
    const others = classes.list.filter((each) => each.id !== this.classId && each.skeleton?.points.length);
    this.sources = [...others.map((each) => [each.name, each.skeleton]), ["COCO's person", PERSON]];
    const options = this.sources.map(([name], value) => element("option", { value }, name));
    $("skeleton-source").replaceChildren(element("option", { value: "" }, "Add the points of…"), ...options);
    $("skeleton-class").textContent = classes.of(this.classId).name;
    $("skeleton-error").textContent = $("point-name").value = "";
    this.#render();
    $("skeleton").showModal();
  }

  // The point of this name, which is added if there is none.
  #named(name) {
    if (!this.#points.some((each) => each.name === name)) this.#points.push({ name });
    return this.#points.find((each) => each.name === name);
  }

  #addTyped() {
    for (const name of $("point-name").value.split(",")) if (name.trim()) this.#named(name.trim());
    $("point-name").value = "";
    this.#render();
    $("point-rows").lastChild?.scrollIntoView({ block: "nearest" });
  }

  #takeOver({ points, edges }) {
    const own = points.map(({ name }) => this.#named(name));
    for (const [a, b] of edges) if (!this.#edgeOf(own[a], own[b])) this.#edges.push([own[a], own[b]]);
    this.#render();
  }

  #edgeOf(a, b) { return this.#edges.find((ends) => ends.includes(a) && ends.includes(b)); }

  #pick(point) {
    const from = this.#picked;
    this.#picked = from ? null : point;
    if (from && from !== point) {
      const edge = this.#edgeOf(from, point);
      this.#edges = edge ? this.#edges.filter((each) => each !== edge) : [...this.#edges, [from, point]];
    }
    this.#render();
  }

  async #save() {
    this.#addTyped();
    const edges = this.#edges.map((ends) => ends.map((each) => this.#points.indexOf(each)));
    try {
      await this.editor.classes.put({ id: this.classId, skeleton: { points: this.#points, edges, revision: this.revision } });
      $("skeleton").close();
    } catch (error) {
      $("skeleton-error").textContent = error.message;
    }
  }

  #render() {
    $("point-rows").replaceChildren(...this.#points.map((each, position) => this.#row(each, position)));
    const radius = Math.max(LEAST_RADIUS, (this.#points.length * SPACING) / (2 * Math.PI));
    const spotOf = (point) => [Math.sin, (turn) => -Math.cos(turn)].map((each) => radius * each((2 * Math.PI * this.#points.indexOf(point)) / this.#points.length));
    const bent = ([a, b]) => `M${a} Q${plus(a, b).map((each) => each / 4)} ${b}`; // towards the centre, clear of the points between
    const lines = this.#edges.map((ends) => drawn("path", { d: bent(ends.map(spotOf)) }));
    const nodes = this.#points.map((point, position) => {
      const attributes = { transform: `translate(${spotOf(point)})`, class: point === this.#picked ? "picked" : "" };
      const disc = drawn("circle", { r: 11, fill: colourOfPoint(position) });
      return Object.assign(drawn("g", attributes, drawn("title", {}, point.name), disc, drawn("text", {}, position + 1)), { onclick: () => this.#pick(point) });
    });
    const half = radius + MARGIN;
    $("diagram").replaceChildren(drawn("svg", { width: 2 * half, height: 2 * half, viewBox: [-half, -half, 2 * half, 2 * half] }, ...lines, ...nodes));
  }

  #row(point, position) {
    const points = this.#points;
    const button = (text, title, act, disabled = false) => element("button", { className: "link", title, ariaLabel: title, disabled, onclick: act }, text);
    const moveBy = (step) => () => {
      this.#points = points.toSpliced(position, 1).toSpliced(position + step, 0, point);
      this.#render();
    };
    const remove = () => {
      this.#points = points.toSpliced(position, 1);
      this.#edges = this.#edges.filter((ends) => !ends.includes(point));
      this.#picked = null;
      this.#render();
    };
    const number = element("button", { className: "number", title: "Join to another point", ariaPressed: point === this.#picked }, position + 1);
    number.onclick = () => this.#pick(point);
    number.style.background = colourOfPoint(position);
    const name = element("input", { value: point.name, maxLength: 100, ariaLabel: `The name of point ${position + 1}` });
    name.oninput = () => (point.name = name.value);
    return element(
      "li",
      {},
      number,
      name,
      button("↑", "Earlier", moveBy(-1), position === 0),
      button("↓", "Later", moveBy(1), position === points.length - 1),
      button("×", "Remove", remove),
    );
  }
}
