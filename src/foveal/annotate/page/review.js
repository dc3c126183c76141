// The review of an audit's suspects, one at a time. A label changes only when the user takes a suggestion or edits it.

import { $, announce, coalesced, element, newId, toast } from "./dom.js";
import { fixOf } from "./review-fixes.js";
import { Panels } from "./review-panels.js";
import { request } from "./server.js";

// Gives the review, or null if there are no suspects or the user has left it.
export async function mountReview(root, app) {
  if (!app.project.suspects) return null;
  if (new URLSearchParams(location.search).has("labelling")) {
    $("export-open").before(element("a", { id: "enter-review", href: "/" }, "Review"));
    return null;
  }
  document.body.dataset.reviewing = "true";
  const review = new Review(root, app, (await request("GET", "suspects")).suspects);
  await review.show(Math.max(0, review.suspects.findIndex((each) => !each.reviewed)));
  return review;
}

class Review extends EventTarget {
  at = null;
  isBusy = true; // while the next suspect is on its way, a key cannot be meant for it
  #wanted = 0;
  #opened = null; // the image's content, and the length of its undo history, when the suspect came up
  #outlineId = null;
  #decisions = [];

  constructor(root, app, suspects) {
    super();
    Object.assign(this, { app, suspects });
    this.panels = new Panels(root, this, app);
    this.render = coalesced(() => {
      this.panels.render();
      announce(this);
    });
    app.store.addEventListener("change", this.render);
    const once = (action) => (_, event) => event.repeat || this.isBusy || action();
    this.keys = [
      [["Y"], "Take the suggestion, and go on", once(() => this.#take()), "take"],
      [["K", "G", "Ctrl+Enter"], "Keep the labels as they are, and go on", once(() => this.#decide()), "keep"],
      [["A", "D"], "Previous and next suspect", (at) => this.show(this.#wanted + (at ? 1 : -1))],
    ];
  }

  get suspect() { return this.suspects[this.at]; }

  get labels() { return this.app.store.peek(this.suspect?.name); }

  get isEdited() { return Boolean(this.labels) && this.labels.past.length > this.#opened.steps; }

  get fix() {
    const { labels, app: { project, classes } } = this;
    if (!labels || labels.boxes.length) return {};
    const { objects } = labels.content;
    const outlined = objects.find((each) => each.id === this.#outlineId && !each.accepted);
    if (!outlined) return fixOf(this.suspect, project.task, objects, classes.list);
    return { words: "Accept the outline", objects: objects.map((each) => (each === outlined ? { ...each, accepted: true } : each)) };
  }

  // The image that the stage reads ahead.
  neighbour(step) { return this.suspects[this.at + step]?.name; }

  async show(at) {
    const { app } = this;
    const suspect = this.suspects[at];
    if (!suspect) return;
    this.#wanted = at;
    await this.#whileBusy(async () => {
      await app.workspace.open(suspect.name);
      if (this.#wanted !== at || (app.stage && app.stage.view.name !== suspect.name)) return; // it was overtaken, or the server is gone
      this.at = at;
      this.#opened = { content: this.labels?.content, steps: this.labels?.past.length };
      this.#outlineId = null;
      app.stage?.editor.select(this.fix.object);
      const suggested = app.classes.list.find(({ name }) => name === suspect.suggestion);
      if (suggested) app.classes.use(suggested.id); // for what the user draws by hand
      await this.panels.show(suspect, at);
    });
  }

  async #whileBusy(work) {
    const ticket = (this.ticket = newId());
    this.isBusy = true;
    this.render();
    try {
      await work();
    } finally {
      if (this.ticket === ticket) {
        this.isBusy = false;
        this.#wanted = this.at;
      }
      this.render();
    }
  }

  // An outline is new to the user, so it waits to be looked at and accepted.
  #take() {
    const { labels, fix: { objects, outline }, app: { stage } } = this;
    if (objects) return this.#decide(objects);
    if (!outline) return toast("There is no suggestion to take here. Correct the labels by hand, or press K.");
    this.#outlineId = stage.editor.selectedId = newId();
    labels.addBox({ id: this.#outlineId, accepted: false, ...outline, detail: stage.editor.detail });
  }

  async #decide(objects) {
    const { at, labels, suspect, suspects } = this;
    const decision = { at, opened: this.#opened, steps: labels?.past.length, wasReviewed: suspect.reviewed };
    if (objects) labels.change({ objects });
    if (labels && !this.#stayDone()) return toast("Accept or delete the objects that wait, or this image would be left out of training.");
    await this.#whileBusy(async () => {
      await this.#mark(at, true);
      this.#decisions.push(decision);
      const next = [...suspects.slice(at + 1), ...suspects.slice(0, at)].find((each) => !each.reviewed);
      if (next) await this.show(suspects.indexOf(next));
      else toast("That was the last suspect. The corrected labels are ready to train on.");
    });
  }

  // An image stops being done when it gains an object to accept. Returns false if it still has one.
  #stayDone() {
    const { labels } = this;
    const { objects, done } = labels.content;
    const before = this.#opened.content;
    const wasOutlined = objects.some(({ id, parts }) => parts && !before.objects.some((each) => each.id === id));
    if (done || !before.done) return true;
    if (labels.boxes.length || objects.some((each) => !each.accepted)) return false;
    if (wasOutlined || this.#outlineId) labels.change({ done: true }); // otherwise the user took the mark off
    return true;
  }

  async #mark(row, reviewed) {
    const suspect = this.suspects[row];
    await request("PUT", "suspects", { name: suspect.name, row, reviewed });
    suspect.reviewed = reviewed;
  }

  get #hasEdits() { return this.isEdited || Boolean(this.labels?.boxes.length); }

  get canUndo() { return this.#hasEdits || this.#decisions.length > 0; }

  get canRedo() { return Boolean(this.labels?.future.length); }

  // It takes back the edits of this suspect, and then the last decision, whose suspect comes up again.
  async undo() {
    if (this.isBusy) return;
    if (this.#hasEdits || this.app.stage?.pointer.sketch.length) return (this.app.stage ?? this.labels).undo();
    if (!this.#decisions.length) return;
    const { at, opened, steps, wasReviewed } = this.#decisions.at(-1);
    await this.#whileBusy(async () => {
      await this.#mark(at, wasReviewed);
      this.#decisions.pop();
      const labels = this.app.store.peek(this.suspects[at].name);
      while (labels?.past.length > steps) labels.undo();
      await this.show(at);
      if (this.at === at) this.#opened = opened;
    });
  }

  redo() { this.labels?.redo(); }
}
