// One image's labels, their undo history, and their way to the disk.
// An edit stays in localStorage until the server has acknowledged it, and so does a box until it has its polygon.

import { newId, toast } from "./dom.js";
import { merge, notDoneIfPending, same } from "./merge.js";
import { isTransient, Refused, request } from "./server.js";

export const MOST_UNDO = 200;
export const FORMAT = 2; // the version of what is kept in localStorage; version 1 has no boxes
const contentOf = ({ objects, done }) => ({ objects, done });

export class ImageLabels {
  past = [];
  future = [];
  unanswered = []; // what was sent without an answer, and may have been saved all the same
  failure = null;
  boxes = []; // the box prompts that wait for their polygons, oldest first
  isFinishing = false; // whether the image is done once they have them

  constructor(owner, name, saved) {
    Object.assign(this, { owner, name, key: `${owner.prefix}${newId()}`, revision: saved.revision, base: contentOf(saved) });
    this.content = this.base;
  }

  get isSaved() { return this.content === this.base && !this.unanswered.length && !this.boxes.length; }

  get isDone() { return this.content.done || this.isFinishing; }

  get isRefused() { return this.failure instanceof Refused && this.failure.status < 500; }

  // Drops the edits that are not saved, and returns them.
  giveUp() {
    const dropped = { name: this.name, ...this.content, boxes: this.boxes };
    Object.assign(this, { unanswered: [], failure: null, boxes: [], isFinishing: false });
    this.change(this.base);
    this.#setContent(this.base);
    return dropped;
  }

  change(changes) {
    const wanted = { ...this.content, ...changes };
    if (same(wanted, this.content)) return this.#setContent(this.content);
    const content = notDoneIfPending(wanted);
    if (wanted.done && !content.done) this.#sayNotDone();
    this.past = [...this.past.slice(-MOST_UNDO), this.content];
    this.future = [];
    this.#setContent(content);
  }

  // Makes the last two changes one step of undo.
  joinSteps() { this.past.pop(); }

  #sayNotDone() { toast(`${this.name} is no longer done: it has an object to accept.`); }

  // Marks the image done with `objects`, less those that are not accepted.
  finish(objects) {
    this.boxes = this.boxes.filter((each) => each.accepted);
    this.isFinishing = this.boxes.length > 0;
    this.change({ objects: objects.filter((each) => each.accepted), done: !this.isFinishing });
  }

  reopen() {
    this.isFinishing = false;
    this.change({ done: false });
  }

  addBox(boxPrompt) {
    if (this.isDone) this.#sayNotDone();
    this.boxes = [...this.boxes, boxPrompt];
    this.reopen();
  }

  acceptBoxes() {
    for (const boxPrompt of this.boxes) boxPrompt.accepted = true;
    this.#persist();
  }

  // Replaces a waiting box by the `objects` that it gave, if any.
  #endBox(boxPrompt, objects = []) {
    if (!this.boxes.includes(boxPrompt)) return;
    this.boxes = this.boxes.filter((each) => each !== boxPrompt);
    const done = this.isFinishing && !this.boxes.length;
    if (done) this.isFinishing = false;
    const fresh = objects.filter(({ id }) => !this.content.objects.some((each) => each.id === id)); // another tab may have sent it
    this.change({ objects: [...this.content.objects, ...fresh], done });
  }

  cancelBox() { this.#endBox(this.boxes.at(-1)); }

  undo() {
    if (this.boxes.length) this.cancelBox();
    else this.#stepThroughHistory(this.past, this.future);
  }

  redo() { this.#stepThroughHistory(this.future, this.past); }

  #stepThroughHistory(from, to) {
    if (!from.length) return;
    to.push(this.content);
    this.#setContent(from.pop());
  }

  #setContent(content) {
    this.content = content;
    this.#persist();
    this.owner.changed(this);
    this.#send();
    this.#outline();
  }

  // Goes on with what a closed or reloaded tab left.
  resume({ content, unanswered, boxes = [], isFinishing = false }) {
    Object.assign(this, { unanswered, boxes, isFinishing });
    this.#setContent(same(content, this.base) ? this.base : content);
  }

  #persist() {
    const { name, revision, base, content, unanswered, boxes, isFinishing } = this;
    if (this.isSaved) return localStorage.removeItem(this.key);
    try {
      localStorage.setItem(this.key, JSON.stringify({ format: FORMAT, name, revision, base, content, unanswered, boxes, isFinishing }));
    } catch (error) {
      if (this.failure) toast(`The browser cannot keep these edits (${error.name}), so leave this tab open.`);
    }
  }

  // Takes in what the server holds now.
  follow(saved) {
    if (saved.revision === this.revision) return;
    const theirs = contentOf(saved);
    const own = [this.content, ...this.unanswered].find((each) => same(each, theirs));
    const isEdited = this.content !== this.base || this.boxes.length > 0;
    if (!own && saved.untouched) { // a model's suggestions, which give way to any work of the user's
      if (!isEdited) Object.assign(this, { content: theirs, past: [], future: [] });
    } else if (!own) {
      const { task } = this.owner;
      const { content, clash } = merge(task, this.base, this.content, theirs);
      const rebased = (each) => merge(task, this.base, each, theirs, true).content; // so that undo spares the other tab's work
      [this.past, this.future] = clash ? [[], []] : [this.past.map(rebased), this.future.map(rebased)];
      this.content = content;
      if (isEdited || this === this.owner.shown) toast(`${this.name} was edited in another tab. ${clash ?? "Its changes are merged in."}`, clash ? 20 : 6);
    }
    Object.assign(this, { revision: saved.revision, base: own ?? theirs, unanswered: [] });
    this.#persist();
    this.owner.changed(this);
  }

  async #outline() {
    if (this.isOutlining) return;
    this.isOutlining = true;
    while (this.boxes.length) {
      const [boxPrompt] = this.boxes;
      try {
        const { polygon, source } = await request("POST", "outline", { name: this.name, box: boxPrompt.box, detail: boxPrompt.detail });
        const { detail, ...fields } = boxPrompt;
        this.failure = null;
        this.#endBox(boxPrompt, [{ ...fields, edits: 0, parts: [polygon], source, ...(source === "hand" ? {} : { first: polygon }) }]);
      } catch (error) {
        if (isTransient(error)) await this.#retryAfter(error);
        else {
          toast(`A box in ${this.name} got no polygon. ${error.message}`, 20);
          this.isFinishing = false;
          this.#endBox(boxPrompt);
        }
      }
    }
    this.isOutlining = false;
  }

  #retryAfter(failure) {
    this.failure = failure;
    this.#persist();
    this.owner.changed(this);
    return this.owner.outbox.nextTry();
  }

  async #send() {
    if (this.isSending) return;
    this.isSending = true;
    while (this.content !== this.base || this.unanswered.length) {
      const { name, revision, content } = this;
      if (!this.unanswered.includes(content)) this.unanswered = [...this.unanswered.slice(0, 3), content];
      this.#persist();
      try {
        const saved = await this.owner.outbox.put({ name, revision, ...content });
        Object.assign(this, { revision: saved.revision, base: content, unanswered: [], failure: null });
        this.#persist();
      } catch (error) {
        if (error instanceof Refused && error.status === 409) {
          this.failure = null;
          this.follow(error.body);
        } else await this.#retryAfter(error);
      }
    }
    this.isSending = false;
    this.owner.changed(this);
  }
}
