// Each image's labels, their undo history, and their way to the disk.
// An edit stays in localStorage until the server has acknowledged it, and so does a box until it has its polygon.

import { newId, toast } from "./dom.js";
import { MOST_FIXED } from "./geometry.js";
import { isTransient, Refused, request } from "./server.js";

const RETRY_MS = 1000;
const MOST_UNDO = 200;
const FORMAT = 2; // the version of what is kept in localStorage; version 1 has no boxes
const contentOf = ({ objects, done }) => ({ objects, done });
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

class ImageLabels {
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

  #sayNotDone() { toast(`${this.name} is no longer done: it has an object to accept.`); }

  // Marks the image done, and deletes what is not accepted.
  finish() {
    this.boxes = this.boxes.filter((each) => each.accepted);
    this.isFinishing = this.boxes.length > 0;
    this.change({ objects: this.content.objects.filter((each) => each.accepted), done: !this.isFinishing });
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

  undo() {
    if (this.boxes.length) this.#endBox(this.boxes.at(-1));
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
    if (!own) {
      const { content, clashes } = merge(this.base, this.content, theirs);
      const rebased = (each) => rebase(this.base, each, theirs); // so that undo spares the other tab's work
      [this.past, this.future] = clashes ? [[], []] : [this.past.map(rebased), this.future.map(rebased)];
      this.content = content;
      const outcome = clashes ? "Both changed the same object, and every version is kept." : "Its changes are merged in.";
      toast(`${this.name} was edited in another tab. ${outcome}`, clashes ? 20 : 6);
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
    return pause(RETRY_MS);
  }

  async #send() {
    if (this.isSending) return;
    this.isSending = true;
    while (this.content !== this.base || this.unanswered.length) {
      const { name, revision, content } = this;
      if (!this.unanswered.includes(content)) this.unanswered = [...this.unanswered.slice(0, 3), content];
      this.#persist();
      try {
        const saved = await request("PUT", "labels", { name, revision, ...content }, 15);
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

export class LabelStore extends EventTarget {
  #open = new Map();
  #adopted = [];

  constructor(project) {
    super();
    this.prefix = `foveal/${project}/`;
  }

  // Takes over what other tabs have not sent. One that is still open stores its own again.
  async recover() {
    for (const key of Object.keys(localStorage).filter((each) => each.startsWith(this.prefix))) {
      const left = JSON.parse(localStorage.getItem(key));
      if (!(left?.format <= FORMAT)) continue;
      const labels = new ImageLabels(this, left.name, { revision: left.revision, ...left.base });
      if (this.#open.has(left.name)) this.#adopted.push(labels);
      else this.#open.set(left.name, labels);
      labels.resume(left);
      if (labels.isSaved || localStorage.getItem(labels.key)) localStorage.removeItem(key);
    }
    const sent = new Promise((resolve) => this.addEventListener("change", () => this.unsaved.length || resolve()));
    if (this.unsaved.length) await Promise.race([sent, pause(2 * RETRY_MS)]);
  }

  async open(name) {
    const saved = await request("GET", "labels", { name });
    if (!this.#open.has(name)) this.#open.set(name, new ImageLabels(this, name, saved));
    const labels = this.#open.get(name);
    if (!labels.isSending && saved.revision > labels.revision) labels.follow(saved);
    return Object.assign(labels, { size: [saved.width, saved.height], labelledAt: saved.labelled_at });
  }

  get unsaved() { return [...this.#open.values(), ...this.#adopted].filter((labels) => !labels.isSaved); }

  changed(labels) { this.dispatchEvent(new CustomEvent("change", { detail: labels })); }
}

// Merging two sets of changes to one image's labels. Objects are never changed in place, and have lasting ids.

const canonical = (value) => JSON.stringify(value, (_, each) =>
  each?.constructor === Object ? Object.fromEntries(Object.entries(each).sort(([a], [b]) => (a < b ? -1 : 1))) : each);

const same = (a, b) => a === b || canonical(a) === canonical(b);

const CLASH = Symbol("both sides changed it, and differently");

const pick = (before, a, b) => (same(a, before) || same(a, b) ? b : same(b, before) ? a : CLASH);

// An image with an object that is not accepted is not done, since that object would train as background.
const notDoneIfPending = ({ objects, done }) => ({ objects, done: done && objects.every((each) => each.accepted) });

// Each side may have moved other vertices.
function mergeShapes(before, a, b) {
  const whole = pick(before, a, b);
  const counts = ({ parts }) => parts.map((ring) => ring.length);
  if (whole !== CLASH || !same(counts(before), counts(a)) || !same(counts(before), counts(b))) return whole;
  const parts = before.parts.map((ring, part) => ring.map((vertex, at) => pick(vertex, a.parts[part][at], b.parts[part][at])));
  if (parts.flat().includes(CLASH)) return CLASH;
  const placed = new Set([...(a.fixed ?? []), ...(b.fixed ?? [])].map(String));
  const { mask, ...rest } = b;
  return { ...rest, parts, fixed: parts.flat().filter((vertex) => placed.has(String(vertex))).slice(-MOST_FIXED) };
}

// An object's class, its acceptance and its shape are merged each by itself. `resolve` is given each outcome, and theirs.
function mergeObject(before, a, b, resolve) {
  const whole = pick(before, a, b);
  if (whole !== CLASH || !(before && a && b)) return resolve(whole, b);
  const shapes = [before, a, b].map(({ class: _, accepted, ...shape }) => shape);
  const shape = resolve(mergeShapes(...shapes), shapes[2]);
  const [classId, accepted] = ["class", "accepted"].map((key) => resolve(pick(before[key], a[key], b[key]), b[key]));
  return shape === CLASH || classId === CLASH ? CLASH : { ...shape, class: classId, accepted };
}

// Where both sides changed the same thing, both versions of the object stay, and this side's waits to be accepted.
function merge(base, mine, theirs, resolve = (outcome) => outcome) {
  const [was, own, other] = [base, mine, theirs].map((side) => new Map(side.objects.map((each) => [each.id, each])));
  const objects = [];
  let clashes = 0;
  for (const id of new Set([...other.keys(), ...own.keys()])) {
    const [a, b] = [own.get(id), other.get(id)];
    const merged = mergeObject(was.get(id), a, b, resolve);
    if (merged !== CLASH) objects.push(merged);
    else {
      clashes += 1;
      objects.push(b, a && b ? { ...a, id: newId(), accepted: false } : a);
    }
  }
  const content = { objects: objects.filter(Boolean), done: pick(base.done, mine.done, theirs.done) };
  return { content: same(content, theirs) ? theirs : notDoneIfPending(content), clashes };
}

// Puts the other side's work into a state of the undo history. What they changed since cannot be undone from here.
const rebase = (base, state, theirs) => merge(base, state, theirs, (outcome, own) => (outcome === CLASH ? own : outcome)).content;
