// Each image's labels, their undo history, and their way to the disk.
// An edit stays in localStorage until the server has acknowledged it, and so does a box until it has its polygon.

import { newId, toast } from "./dom.js";
import { merge, rebase, same, settled } from "./merge.js";
import { isPassing, Refused, request } from "./server.js";

const RETRY_MS = 1000;
const MOST_UNDO = 200;
const FORMAT = 2; // of what is kept in localStorage; 1 has no boxes
const contentOf = ({ objects, done }) => ({ objects, done });
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));

class Sheet {
  past = [];
  future = [];
  unanswered = []; // what was sent without an answer, and may have been saved all the same
  failure = null;
  boxes = []; // those that wait for their polygons, oldest first
  isFinishing = false; // whether it is done once they have them

  constructor(owner, name, saved) {
    Object.assign(this, { owner, name, key: `${owner.prefix}${newId()}`, revision: saved.revision, base: contentOf(saved) });
    this.content = this.base;
  }

  get isSaved() { return this.content === this.base && !this.unanswered.length && !this.boxes.length; }

  get isDone() { return this.content.done || this.isFinishing; }

  get isRefused() { return this.failure instanceof Refused && this.failure.status < 500; }

  // Returns the edits that are dropped.
  giveUp() {
    const dropped = { name: this.name, ...this.content, boxes: this.boxes };
    Object.assign(this, { unanswered: [], failure: null, boxes: [], isFinishing: false });
    this.change(this.base);
    this.#take(this.base);
    return dropped;
  }

  change(changes) {
    const wanted = { ...this.content, ...changes };
    if (same(wanted, this.content)) return this.#take(this.content);
    const content = settled(wanted);
    if (wanted.done && !content.done) this.#sayNotDone();
    this.past = [...this.past.slice(-MOST_UNDO), this.content];
    this.future = [];
    this.#take(content);
  }

  #sayNotDone() { toast(`${this.name} is no longer done: it has an object to accept.`); }

  // Mark it done, without what is not accepted.
  finish() {
    this.boxes = this.boxes.filter((each) => each.accepted);
    this.isFinishing = this.boxes.length > 0;
    this.change({ objects: this.content.objects.filter((each) => each.accepted), done: !this.isFinishing });
  }

  reopen() {
    this.isFinishing = false;
    this.change({ done: false });
  }

  addBox(order) {
    if (this.isDone) this.#sayNotDone();
    this.boxes = [...this.boxes, order];
    this.reopen();
  }

  acceptBoxes() {
    for (const order of this.boxes) order.accepted = true;
    this.#stash();
  }

  // A box waits no longer. `objects` has what became of it.
  #endBox(order, objects = []) {
    if (!this.boxes.includes(order)) return;
    this.boxes = this.boxes.filter((each) => each !== order);
    const done = this.isFinishing && !this.boxes.length;
    if (done) this.isFinishing = false;
    const fresh = objects.filter(({ id }) => !this.content.objects.some((each) => each.id === id)); // another tab may have sent it
    this.change({ objects: [...this.content.objects, ...fresh], done });
  }

  undo() {
    if (this.boxes.length) this.#endBox(this.boxes.at(-1));
    else this.#travel(this.past, this.future);
  }

  redo() { this.#travel(this.future, this.past); }

  #travel(from, to) {
    if (!from.length) return;
    to.push(this.content);
    this.#take(from.pop());
  }

  #take(content) {
    this.content = content;
    this.#stash();
    this.owner.changed(this);
    this.#send();
    this.#outline();
  }

  // Go on with what a closed or reloaded tab left.
  resume({ content, unanswered, boxes = [], isFinishing = false }) {
    Object.assign(this, { unanswered, boxes, isFinishing });
    this.#take(same(content, this.base) ? this.base : content);
  }

  #stash() {
    const { name, revision, base, content, unanswered, boxes, isFinishing } = this;
    if (this.isSaved) return localStorage.removeItem(this.key);
    try {
      localStorage.setItem(this.key, JSON.stringify({ format: FORMAT, name, revision, base, content, unanswered, boxes, isFinishing }));
    } catch (error) {
      if (this.failure) toast(`The browser cannot keep these edits (${error.name}), so leave this tab open.`);
    }
  }

  // Take in what the server holds now.
  follow(saved) {
    if (saved.revision === this.revision) return;
    const theirs = contentOf(saved);
    const own = [this.content, ...this.unanswered].find((each) => same(each, theirs));
    if (!own) {
      const { content, clashes } = merge(this.base, this.content, theirs);
      const rebased = (each) => rebase(this.base, each, theirs); // so that undo spares the other tab's work
      [this.past, this.future] = clashes ? [[], []] : [this.past.map(rebased), this.future.map(rebased)];
      this.content = content;
      const outcome = clashes ? "Both changed the same object, and every version is kept." : "Its changes are merged in.";
      toast(`${this.name} was edited in another tab. ${outcome}`, clashes ? 20 : 6);
    }
    Object.assign(this, { revision: saved.revision, base: own ?? theirs, unanswered: [] });
    this.#stash();
    this.owner.changed(this);
  }

  async #outline() {
    if (this.isOutlining) return;
    this.isOutlining = true;
    while (this.boxes.length) {
      const [order] = this.boxes;
      try {
        const { polygon, source } = await request("POST", "outline", { name: this.name, box: order.box, detail: order.detail });
        const { detail, ...fields } = order;
        this.failure = null;
        this.#endBox(order, [{ ...fields, edits: 0, parts: [polygon], source, ...(source === "hand" ? {} : { first: polygon }) }]);
      } catch (error) {
        if (isPassing(error)) await this.#retryAfter(error);
        else {
          toast(`A box in ${this.name} got no polygon. ${error.message}`, 20);
          this.isFinishing = false;
          this.#endBox(order);
        }
      }
    }
    this.isOutlining = false;
  }

  #retryAfter(failure) {
    this.failure = failure;
    this.#stash();
    this.owner.changed(this);
    return pause(RETRY_MS);
  }

  async #send() {
    if (this.isSending) return;
    this.isSending = true;
    while (this.content !== this.base || this.unanswered.length) {
      const { name, revision, content } = this;
      if (!this.unanswered.includes(content)) this.unanswered = [...this.unanswered.slice(0, 3), content];
      this.#stash();
      try {
        const saved = await request("PUT", "labels", { name, revision, ...content }, 15);
        Object.assign(this, { revision: saved.revision, base: content, unanswered: [], failure: null });
        this.#stash();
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

export class Sheets extends EventTarget {
  #open = new Map();
  #adopted = [];

  constructor(project) {
    super();
    this.prefix = `foveal/${project}/`;
  }

  // Take over what other tabs have not sent. One that is still open stores its own again.
  async recover() {
    for (const key of Object.keys(localStorage).filter((each) => each.startsWith(this.prefix))) {
      const left = JSON.parse(localStorage.getItem(key));
      if (!(left?.format <= FORMAT)) continue;
      const sheet = new Sheet(this, left.name, { revision: left.revision, ...left.base });
      if (this.#open.has(left.name)) this.#adopted.push(sheet);
      else this.#open.set(left.name, sheet);
      sheet.resume(left);
      if (sheet.isSaved || localStorage.getItem(sheet.key)) localStorage.removeItem(key);
    }
    const sent = new Promise((resume) => this.addEventListener("change", () => this.unsaved.length || resume()));
    if (this.unsaved.length) await Promise.race([sent, pause(2 * RETRY_MS)]);
  }

  async open(name) {
    const saved = await request("GET", "labels", { name });
    if (!this.#open.has(name)) this.#open.set(name, new Sheet(this, name, saved));
    const sheet = this.#open.get(name);
    if (!sheet.isSending && saved.revision > sheet.revision) sheet.follow(saved);
    return Object.assign(sheet, { size: [saved.width, saved.height], labelledAt: saved.labelled_at });
  }

  get unsaved() { return [...this.#open.values(), ...this.#adopted].filter((sheet) => !sheet.isSaved); }

  changed(sheet) { this.dispatchEvent(new CustomEvent("change", { detail: sheet })); }
}
