// The page's entry point. It builds the page for the project's task, and binds the keys that all tasks share.

import { Classes } from "./classes.js";
import { mountExportDialog, mountTaskDialog } from "./dialogs.js";
import { $, bindKeys, coalesced, toast } from "./dom.js";
import { Grid } from "./grid.js";
import { mountReview } from "./review.js";
import { connection, request } from "./server.js";
import { Stage } from "./stage.js";
import { mountStatus } from "./status.js";
import { LabelStore } from "./store.js";
import { mountTraining } from "./training.js";

const DIGITS = [..."1234567890"];

addEventListener("unhandledrejection", (event) => toast(event.reason.message));
// A control that kept the focus after it was used would take the keys that follow.
addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
addEventListener("change", ({ target }) => target.matches("select") && !target.closest("dialog") && target.blur());
addEventListener("pointerup", ({ target }) => target.matches("input[type=range]") && target.blur());

const project = await request("GET", "project");
connection.project = project.id;
document.body.dataset.task = project.task;
for (const each of document.querySelectorAll("[data-tasks]")) each.hidden ||= !each.dataset.tasks.includes(project.task);

const images = await request("GET", "images");
const store = new LabelStore(project, images);
const classes = new Classes(project.classes, store.marks);
store.addEventListener("polled", ({ detail }) => classes.follow(detail.classes, detail.asked));
mountStatus(store, images.names);
mountExportDialog(project, store);
await store.recover();
classes.render();
store.watch();
await mountTaskDialog(project, store);

const stage = project.task === "classify" ? null : new Stage({ project, store, classes }, images.names);
const perform = stage?.perform ?? ((action, ...given) => action(...given));
const workspace = stage ?? new Grid($("grid"), { store, classes }, images.names);
mountTraining($("training"));
await stage?.start();
const review = await mountReview($("review"), { project, store, classes, stage, workspace, perform, names: images.names });
if (stage) stage.route = review;
else if (!review) await workspace.start();

const history = review ?? workspace;
const renderHistory = coalesced(() => {
  $("undo").disabled = !history.canUndo;
  $("redo").disabled = !history.canRedo;
});
for (const source of [store, history]) source.addEventListener("change", renderHistory);
renderHistory();

const choose = (position, event) => classes.list[position] && workspace.choose(classes.list[position].id, event);
classes.onChoose = (id, event) => perform(() => workspace.choose(id, event));
const reviewKeys = review?.keys ?? [];
bindKeys([
  ...reviewKeys,
  [DIGITS, "Choose a class, and give it to what is selected", (at, event) => choose(at, { shiftKey: false, repeat: event.repeat })],
  [DIGITS.map((each) => `Shift+${each}`), stage ? "" : "Add or remove a class beside the others", choose],
  ...workspace.keys.filter(([[key]]) => !reviewKeys.some(([keys]) => keys.includes(key))),
  [["Ctrl+Z"], "Undo", () => history.undo(), "undo"],
  [["Ctrl+Shift+Z", "Ctrl+Y"], "Redo", () => history.redo(), "redo"],
  [["Ctrl+S"], "", () => toast("Every edit is saved as you make it.")],
  [["?"], "This list", () => $("keys").showModal(), "keys-open"],
], workspace.mouse, perform);

document.body.dataset.ready = "true";
