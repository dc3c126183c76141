// The page's entry point: it opens images, and connects keys and buttons to the other modules.

import { Classes } from "./classes.js";
import { $, bindKeys, counted, element, isForThePage, toast } from "./dom.js";
import { Editor } from "./editor.js";
import { LabelStore } from "./labels.js";
import { Learning } from "./learning.js";
import { ImageList } from "./list.js";
import { Pointer } from "./pointer.js";
import { connection, isTransient, request } from "./server.js";
import { Painter, View } from "./view.js";

addEventListener("unhandledrejection", (event) => toast(event.reason.message));

const project = await request("GET", "project");
connection.project = project.id;
const store = new LabelStore(project.id);
await store.recover();
const list = new ImageList(await request("GET", "images"), (name) => perform(open, name));
const editor = new Editor();
const classes = new Classes(project.classes, editor);
const view = new View($("photo"));
const pointer = new Pointer($("shapes"), view, editor);
const painter = new Painter($("shapes"), view, editor, pointer, (id) => classes.of(id));
const learning = new Learning(() => toast("Your model is ready. Press B and drag a box.", 15));
const PLACE = `foveal-place/${project.id}`;

// While an image is opening, keys and buttons wait for it: they are meant for the one that the list highlights.
let opening = null;
const queued = [];

function perform(action, ...given) {
  const canOvertake = !queued.length && [open, browse].includes(action); // paging need not load each image
  if (opening && !canOvertake) queued.push(() => action(...given));
  else action(...given);
}

async function open(name) {
  if (name === undefined) return;
  pointer.finishSketch();
  list.goTo(name);
  $("stage").ariaBusy = true;
  const loading = (opening = Promise.all([store.open(name), View.preview(name)]));
  const [{ value: [labels, preview] = [], reason: error }] = await Promise.allSettled([loading]);
  if (opening !== loading) return;
  opening = null;
  $("stage").ariaBusy = false;
  if (error && isTransient(error) && !(error instanceof DOMException)) { // which is a picture that cannot be decoded
    queued.length = 0;
    list.goTo(view.name);
    return toast("Another image cannot be opened until the server is back.");
  }
  show(name, labels, preview, error?.message);
  if (labels?.labelledAt) toast(`This image was ${labels.labelledAt.join("×")} when it was labelled. Check its objects.`, 20);
  while (queued.length && !opening) queued.shift()();
  if (labels && !opening) await request("PUT", "place", { name });
}

function show(name, labels, preview, problem) {
  document.title = `${name} – foveal`;
  Object.assign($("placard"), { hidden: !problem, textContent: problem ?? "" });
  list.markBroken(name, problem);
  pointer.cancel();
  editor.open(labels);
  view.show(name, labels?.size ?? [1, 1], preview);
}

function hint() {
  if (!editor.labels) return "";
  if (editor.waiting.length) return learning.status.proposer === "sam" ? "SAM is reading the image…" : "Outlining…";
  if (pointer.sketch.length) return "Click the first vertex, or press Enter, to close the polygon.";
  if (editor.selected) return "Drag vertices. Click an edge to add one.";
  return { box: "Drag a box around an object.", polygon: "Click around an object.", move: "Click an object to edit it." }[pointer.tool];
}

function render() {
  const { labels, selected } = editor;
  const enabled = {
    undo: labels?.past.length || editor.waiting.length, redo: labels?.future.length, done: labels, redraw: selected, accept: selected && !selected.accepted,
  };
  for (const [id, isEnabled] of Object.entries(enabled)) $(id).disabled = !isEnabled;
  $("done").ariaPressed = Boolean(labels?.isDone);
  $("done").firstChild.textContent = labels?.isDone ? "Done " : "Mark done ";
  $("accept-all").hidden = !editor.pending.length;
  classes.render();
  renderSaving();
  renderPointer();
}

function renderPointer() {
  for (const tool of ["box", "polygon", "move"]) $(`tool-${tool}`).ariaPressed = pointer.tool === tool;
  $("hint").textContent = hint();
  $("fit").textContent = `${Math.round(view.scale * 100)}%`;
  painter.paintSoon();
}

function renderSaving() {
  const { unsaved } = store;
  const failure = unsaved.find((each) => each.failure)?.failure;
  const state = failure ? "failed" : unsaved.length ? "saving" : "saved";
  $("saving").dataset.state = state;
  $("saving").textContent = { failed: "Not saved", saving: "Saving…", saved: "Saved" }[state];
  const cause = connection.problem ?? failure?.message;
  $("offline").hidden = !cause;
  $("give-up").hidden = !unsaved.some((each) => each.isRefused);
  $("offline-text").textContent = `${cause} Your edits are kept in this browser, and are sent as soon as they can be.`;
}

async function exportLabels() {
  $("export-go").disabled = true;
  $("export-result").textContent = "Exporting…";
  try {
    if (store.unsaved.some((each) => !each.isRefused)) throw new Error("Some edits are not saved yet. Try again when they are.");
    const fields = { format: $("format").value, unfinished: $("unfinished").checked };
    const { folder, images, notes } = await request("POST", "export", fields, 3600);
    const unsaved = store.unsaved.map(({ name }) => `The last edits of ${name} could not be saved, and are not in it.`);
    $("export-result").textContent = [`Wrote ${counted(images, "image")} to ${folder}`, ...notes, ...unsaved].join("\n");
  } catch (error) {
    $("export-result").textContent = error.message;
  }
  $("export-go").disabled = false;
}

// Edits that the server will never take, as when their image was deleted, leave as a file.
function giveUp() {
  const edits = store.unsaved.filter((each) => each.isRefused).map((each) => each.giveUp());
  const href = URL.createObjectURL(new Blob([JSON.stringify(edits)], { type: "application/json" }));
  element("a", { href, download: "unsaved-edits.json" }).click();
}

const step = (by) => open(list.neighbour(by));
const browse = (isForward) => step(isForward ? 1 : -1);
const undo = () => (pointer.sketch.pop() ? pointer.changed() : editor.labels?.undo());
const remove = () => (pointer.sketch.length ? undo() : editor.remove());
const escape = () => (pointer.sketch.length || pointer.gesture ? pointer.cancel() : editor.select(null));

function markDone(done) {
  pointer.finishSketch();
  return editor.markDone(done);
}

const toggleDone = () => markDone(!editor.labels?.isDone);
const finishImage = () => markDone(true) && step(1);

function toggleObjects() {
  painter.isHidden = !painter.isHidden;
  painter.paintSoon();
}

bindKeys([
  [["B"], "Box: drag one, and get a polygon", () => pointer.use("box"), "tool-box"],
  [["P", "N"], "Polygon: draw one by hand", () => pointer.use("polygon"), "tool-polygon"],
  [["V"], "Move: select, drag an object, and pan", () => pointer.use("move"), "tool-move"],
  [["Enter"], "Accept the object, or close the polygon", () => (pointer.sketch.length ? pointer.finishSketch() : editor.accept())],
  [["Shift+Enter"], "Accept all objects", () => editor.acceptAll(), "accept-all"],
  [["R"], "Redraw around the vertices that you placed", () => editor.redraw(), "redraw"],
  [["Delete", "Backspace"], "Delete the object", remove],
  [["Escape"], "Cancel, or deselect", escape],
  [["Q", "E"], "Previous and next object", (at) => editor.selectNext(at ? 1 : -1)],
  [[..."1234567890"], "Choose a class, and give it to the object", (at) => classes.choose(at)],
  [["Ctrl+Z"], "Undo", undo, "undo"],
  [["Ctrl+Shift+Z", "Ctrl+Y"], "Redo", () => editor.labels?.redo(), "redo"],
  [["A", "D"], "Previous and next image", browse],
  [["M"], "Mark the image done, or not", toggleDone, "done"],
  [["Ctrl+Enter"], "Mark it done and go to the next", finishImage],
  [["F"], "Fit the image to the window", () => view.fit(), "fit"],
  [["-", "+", "="], "Zoom", (at) => view.zoom(at ? 1.5 : 1 / 1.5)],
  [["H"], "Hide and show the other objects", toggleObjects],
  [["Ctrl+S"], "Nothing: every edit is saved as you make it", () => toast("Every edit is saved as you make it.")],
  [["?"], "This list", () => $("keys").showModal(), "keys-open"],
], perform);

$("accept").onclick = () => perform(() => editor.accept());
$("export-open").onclick = () => perform(() => $("export").showModal());
$("export-go").onclick = () => perform(exportLabels);
$("give-up").onclick = () => perform(giveUp);
$("previous").onclick = () => perform(browse, false);
$("next").onclick = () => perform(browse, true);
// A button that kept the focus after a click would take the next Enter.
addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
$("detail").oninput = () => (editor.detail = Number($("detail").value));
$("detail").onchange = () => editor.selected?.accepted === false && editor.redraw();
$("train-command").textContent = `foveal train instances '${project.labels.replaceAll("'", "'\\''")}' --out RUN`;

for (const kind of ["keydown", "keyup", "blur"]) {
  addEventListener(kind, (event) => {
    if (kind !== "blur" && (event.key !== " " || isForThePage(event))) return;
    event.preventDefault();
    pointer.isSpaceDown = kind === "keydown";
    pointer.changed();
  });
}
addEventListener("focus", () => !connection.problem && editor.labels && Promise.all([classes.refresh(), store.open(editor.labels.name)]));
addEventListener("beforeunload", (event) => (store.unsaved.length || pointer.sketch.length) && event.preventDefault());
addEventListener("pagehide", () => {
  const zoomed = view.isFitted ? null : [view.scale, view.origin];
  sessionStorage.setItem(PLACE, JSON.stringify({ name: list.current, zoomed, classId: editor.classId, detail: editor.detail }));
});
store.addEventListener("change", (event) => {
  list.follow(event.detail);
  classes.follow(event.detail);
  render();
});
editor.addEventListener("change", render);
connection.addEventListener("change", renderSaving);
pointer.addEventListener("change", renderPointer);
view.addEventListener("move", renderPointer);

await learning.start();
pointer.use(learning.status.proposer === "hand" ? "polygon" : "box");
const place = JSON.parse(sessionStorage.getItem(PLACE)) ?? {};
Object.assign(editor, { classId: place.classId ?? editor.classId, detail: place.detail ?? editor.detail });
$("detail").value = editor.detail;
await open([place.name, project.place].find((name) => list.names.includes(name)) ?? list.names[0]);
if (place.zoomed && place.name === list.current) view.lookAt(...place.zoomed);
document.body.dataset.ready = "true";
