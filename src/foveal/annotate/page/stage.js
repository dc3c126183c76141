// The view of one image at a time, for the tasks that draw on it. It opens images, and connects their keys and buttons.

import { BrushTools } from "./brush.js";
import { $, announce, element, isForThePage, toast } from "./dom.js";
import { KeypointTools } from "./keypoints.js";
import { ImageList } from "./list.js";
import { ObjectPanel } from "./objects.js";
import { Painter } from "./painter.js";
import { PolygonTools } from "./polygons.js";
import { isTransient, request } from "./server.js";
import { TurningTools } from "./turning.js";
import { View } from "./view.js";

const TOOLS = { detect: TurningTools, keypoints: KeypointTools, segment: BrushTools, instances: PolygonTools };
const FIRST_QUEUE_MS = 1500; // how long the first image waits to be chosen

export class Stage extends EventTarget {
  route = null; // {neighbour(step)}, which A, D and G follow in place of the list
  #opening = null;
  #queued = [];
  #isHidden = false;

  constructor({ project, store, classes }, names) {
    super();
    const Tools = TOOLS[project.task];
    Object.assign(this, { project, store, classes, editor: new Tools.Editor(classes), view: new View($("photo")) });
    const { editor, view } = this;
    const pointer = (this.pointer = new Tools($("shapes"), view, editor));
    this.list = new ImageList(names, store, project.task === "segment" ? "mask" : "object", (name) => this.perform(this.open, name));
    this.panel = new ObjectPanel(editor, classes);
    this.keys = this.#keys();
    this.mouse = [...pointer.mouse, ["wheel", "Zoom"], ["Space+drag", "Pan (or drag with the right or middle button)"]];

    $("tools").replaceChildren(...pointer.tools.map(([name, [key], label, title]) =>
      element("button", { id: `tool-${name}`, title }, `${label} `, element("kbd", {}, key))));
    $("accept").onclick = () => this.perform(() => editor.accept());
    $("previous").onclick = () => this.perform(this.#browse, 0);
    $("next").onclick = () => this.perform(this.#browse, 1);
    classes.highlighted = () => editor.selected?.class ?? classes.currentId;
    // New suggestions also wait while one of the old is selected.
    store.isBusy = (saved) => pointer.isBusy || Boolean(saved.untouched && editor.selected);
    store.addEventListener("change", ({ detail }) => detail === editor.labels && editor.changed());
    classes.addEventListener("change", () => editor.changed());
    editor.addEventListener("change", () => this.#render());
    pointer.addEventListener("change", () => this.#renderPointer());
    view.addEventListener("move", () => this.#renderPointer());
    addEventListener("beforeunload", (event) => pointer.sketch.length && event.preventDefault());
    for (const kind of ["keydown", "keyup", "blur"]) {
      addEventListener(kind, (event) => {
        if (kind !== "blur" && (event.key !== " " || isForThePage(event))) return;
        event.preventDefault();
        pointer.isSpaceDown = kind === "keydown";
        pointer.changed();
      });
    }
  }

  // Opens the image where the work stopped, or else the first to do.
  async start() {
    const { list, view, project } = this;
    const key = `foveal-place/${project.id}`;
    const place = JSON.parse(sessionStorage.getItem(key)) ?? {};
    addEventListener("pagehide", () => {
      sessionStorage.setItem(key, JSON.stringify({ name: list.current, zoomed: view.isFitted ? null : [view.scale, view.origin] }));
    });
    await this.pointer.start();
    const last = [place.name, project.place].find((name) => list.names.includes(name));
    const asking = list.order.refresh();
    if (!last) await Promise.race([asking, new Promise((resolve) => setTimeout(resolve, FIRST_QUEUE_MS))]);
    await this.open(last ?? list.nextToDo());
    if (place.zoomed && place.name === list.current) view.lookAt(...place.zoomed);
  }

  // While an image is opening, keys and buttons wait for it: they are meant for the one that the list highlights.
  perform = (action, ...given) => {
    const canOvertake = !this.#queued.length && [this.open, this.#browse].includes(action); // paging need not load each image
    if (this.#opening && !canOvertake) this.#queued.push(() => action(...given));
    else action(...given);
  };

  open = async (name) => {
    if (name === undefined) return;
    const { list, view } = this;
    this.pointer.finishSketch();
    this.pointer.cancel();
    list.goTo(name);
    $("stage").ariaBusy = true;
    const loading = (this.#opening = Promise.all([this.store.open(name), view.preview(name)]));
    const [{ value: [labels, preview] = [], reason: error }] = await Promise.allSettled([loading]);
    if (this.#opening !== loading) return;
    this.#opening = null;
    $("stage").ariaBusy = false;
    if (error && isTransient(error) && !(error instanceof DOMException)) { // which is a picture that cannot be decoded
      this.#queued = [];
      if (view.name) list.goTo(view.name);
      return toast("Another image cannot be opened until the server is back.");
    }
    this.#show(name, labels, preview, error?.message);
    if (labels?.labelledAt) toast(`This image was ${labels.labelledAt.join("×")} when it was labelled. Check its objects.`, 20);
    while (this.#queued.length && !this.#opening) this.#queued.shift()();
    if (!labels || this.#opening) return;
    const next = [1, 2].map((step) => list.neighbour(step)).filter(Boolean); // which SAM reads ahead
    await request("PUT", "place", { name, next });
    if (!this.#opening) view.readAhead(this.#next());
  };

  #show(name, labels, preview, problem) {
    document.title = `${name} – foveal`;
    Object.assign($("placard"), { hidden: !problem, textContent: problem ?? "" });
    this.list.markBroken(name, problem);
    this.#isHidden = false;
    this.store.shown = labels;
    this.pointer.cancel();
    this.editor.open(labels);
    this.view.show(name, labels?.size ?? [1, 1], preview);
  }

  choose(classId) { this.editor.relabel(classId); }

  get canUndo() { return Boolean(this.editor.labels?.past.length || this.editor.waiting.length); }

  get canRedo() { return Boolean(this.editor.labels?.future.length); }

  undo() { this.pointer.undo(); }

  redo() { this.editor.labels?.redo(); }

  #browse = (isForward) => this.open((this.route ?? this.list).neighbour(isForward ? 1 : -1));

  #next() { return this.route ? this.route.neighbour(1) : this.list.nextToDo(); }

  #goOn() {
    const next = this.#next();
    if (next === undefined) toast("That was the last image of the list.");
    return this.open(next);
  }

  #markDone(done) {
    this.pointer.finishSketch();
    return this.editor.markDone(done);
  }

  #acceptAllAndGoOn(event) {
    if (event.repeat) return; // a key that is held down would accept images that nobody has seen
    this.pointer.finishSketch();
    this.editor.acceptAllAndFinish();
    this.#goOn();
  }

  #escape() {
    const { pointer, editor } = this;
    if (pointer.isBusy) pointer.cancel();
    else if (editor.waiting.some((each) => !each.accepted)) editor.labels.cancelBox();
    else editor.select(null);
  }

  #toggleHidden() {
    this.#isHidden = !this.#isHidden;
    this.#renderPointer();
  }

  #keys() {
    const { editor, pointer, view } = this;
    return [
      [["G"], "Accept all, mark the image done, and go on", (_, event) => this.#acceptAllAndGoOn(event), "go-on"],
      [["A", "D"], "Previous and next image", this.#browse],
      [["M"], "Mark the image done, or not", () => this.#markDone(!editor.labels?.isDone), "done"],
      [["Ctrl+Enter"], "Mark it done and go on", () => this.#markDone(true) && this.#goOn()],
      ...pointer.tools.map(([name, keys, label, meaning]) => [keys, `${label}: ${meaning.toLowerCase()}`, () => pointer.use(name), `tool-${name}`]),
      ...pointer.keys,
      [["Enter"], "Accept the object, and select the next", () => (pointer.sketch.length ? pointer.finishSketch() : editor.accept())],
      [["Shift+Enter"], "Accept all objects", () => editor.acceptAll(), "accept-all"],
      [["Delete", "Backspace"], "Delete the object", () => (pointer.sketch.length ? this.undo() : editor.remove())],
      [["Escape"], "Cancel, or deselect", () => this.#escape()],
      [["Q", "E"], "Previous and next object", (at) => editor.selectNext(at ? 1 : -1)],
      [["Tab"], "Next object; Shift+Tab leads to the controls", () => editor.selectNext(1)],
      [["F"], "Fit the image to the window", () => view.fit(), "fit"],
      [["-", "+", "="], "Zoom", (at) => view.zoom(at ? 1.5 : 1 / 1.5)],
      [["H"], "Hide and show the labels", () => this.#toggleHidden(), "hidden"],
    ];
  }

  #render() {
    const { labels, selected, pending } = this.editor;
    $("done").disabled = !labels;
    $("done").ariaPressed = Boolean(labels?.isDone);
    $("done").firstChild.textContent = labels?.isDone ? "Done " : "Mark done ";
    $("accept").hidden = selected?.accepted !== false;
    $("go-on").firstChild.textContent = pending.length ? `Accept ${pending.length} and go on ` : "Done, and go on ";
    this.classes.render();
    this.panel.render();
    this.#renderPointer();
    announce(this);
  }

  #renderPointer() {
    const { pointer, editor } = this;
    for (const button of $("tools").children) button.ariaPressed = button.id === `tool-${pointer.tool}`;
    const hint = pointer.sketch.length ? pointer.sketchHint : editor.labels && pointer.hint;
    $("hint").textContent = $("hint").title = hint ?? "";
    $("hidden").hidden = !this.#isHidden;
    $("fit").textContent = `${Math.round(this.view.scale * 100)}%`;
    this.frame ||= requestAnimationFrame(() => this.#paint());
  }

  #paint() {
    this.frame = 0;
    const painter = new Painter($("shapes"), this.view);
    $("masks").hidden = !this.editor.labels;
    if (!this.editor.labels) return;
    $("shapes").style.cursor = this.pointer.paint(painter, this.#isHidden);
  }
}
