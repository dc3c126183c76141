// Each image's labels, their undo history, and their way to the disk.
// An edit stays in localStorage until the server has acknowledged it.

import { newId, toast } from "./dom.js";
import { merge, same } from "./merge.js";
import { Refused, request } from "./server.js";

const RETRY_MS = 1000;
const MOST_UNDO = 200;
const contentOf = ({ objects, done }) => ({ objects, done });

class Sheet {
  past = [];
  future = [];
  unanswered = []; // what was sent without an answer, and may have been saved all the same
  failure = null;

  constructor(owner, name, saved, key = `${owner.prefix}${newId()}`) {
    Object.assign(this, { owner, name, key, revision: saved.revision, base: contentOf(saved) });
    this.content = this.base;
  }

  get isSaved() { return this.content === this.base; }

  get isRefused() { return this.failure instanceof Refused && this.failure.status < 500; }

  // Returns the edits that are dropped.
  giveUp() {
    const dropped = { name: this.name, ...this.content };
    Object.assign(this, { unanswered: [], failure: null });
    this.change(this.base);
    this.content = this.base;
    this.#stash();
    return dropped;
  }

  change(changes) {
    const content = { ...this.content, ...changes };
    if (same(content, this.content)) return;
    this.past = [...this.past.slice(-MOST_UNDO), this.content];
    this.future = [];
    this.#take(content);
  }

  undo() { this.#travel(this.past, this.future); }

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
    this.send();
  }

  #stash() {
    const { name, revision, base, content, unanswered } = this;
    if (this.isSaved) return localStorage.removeItem(this.key);
    try {
      localStorage.setItem(this.key, JSON.stringify({ format: 1, name, revision, base, content, unanswered }));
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
      const rebased = (each) => merge(this.base, each, theirs).content; // so that undo spares the other tab's work
      [this.past, this.future] = clashes ? [[], []] : [this.past.map(rebased), this.future.map(rebased)];
      this.content = same(content, theirs) ? theirs : content;
      const outcome = clashes ? "Both changed the same object, and every version is kept." : "Its changes are merged in.";
      toast(`${this.name} was edited in another tab. ${outcome}`, clashes ? 20 : 6);
    }
    Object.assign(this, { revision: saved.revision, base: own ?? theirs, unanswered: [] });
    this.#stash();
    this.owner.changed(this);
  }

  async send() {
    if (this.isSending) return;
    this.isSending = true;
    while (!this.isSaved || this.unanswered.length) {
      const { name, revision, content } = this;
      if (!this.unanswered.includes(content)) this.unanswered = [...this.unanswered.slice(0, 3), content];
      this.#stash();
      try {
        const saved = await request("PUT", "labels", { project: this.owner.project, name, revision, ...content }, 15);
        Object.assign(this, { revision: saved.revision, base: content, unanswered: [], failure: null });
        this.#stash();
      } catch (error) {
        const isClash = error instanceof Refused && error.status === 409;
        this.failure = isClash ? null : error;
        if (isClash) this.follow(error.body);
        this.owner.changed(this);
        if (!isClash) await new Promise((resume) => setTimeout(resume, RETRY_MS));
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
    Object.assign(this, { project, prefix: `foveal/${project}/` });
  }

  // Send what a closed or reloaded tab left unsent.
  async recover() {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(this.prefix));
    for (const key of keys) {
      const { format, name, revision, base, content, unanswered } = JSON.parse(localStorage.getItem(key)) ?? {};
      if (format !== 1) continue;
      this.#adopted.push(Object.assign(new Sheet(this, name, { revision, ...base }, key), { content, unanswered }));
    }
    const sent = Promise.all(this.#adopted.map((sheet) => sheet.send()));
    await Promise.race([sent, new Promise((resume) => setTimeout(resume, 2 * RETRY_MS))]);
  }

  async open(name) {
    const saved = await request("GET", "labels", { name });
    if (!this.#open.has(name)) this.#open.set(name, new Sheet(this, name, saved));
    const sheet = this.#open.get(name);
    if (!sheet.isSending && saved.revision > sheet.revision) sheet.follow(saved);
    return Object.assign(sheet, { size: [saved.width, saved.height], labelledAt: saved.labelled_at });
  }

  get unsaved() { return [...this.#open.values(), ...this.#adopted].filter((sheet) => sheet.isSending); }

  changed(sheet) { this.dispatchEvent(new CustomEvent("change", { detail: sheet })); }
}
