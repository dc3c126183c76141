// The project's labels as this tab knows them. It follows what other tabs and training rounds save.
// Events: "change" for each image whose labels changed, "marks" for news from elsewhere, and "polled".

import { announce } from "./dom.js";
import { FORMAT, ImageLabels, MOST_UNDO } from "./labels.js";
import { Outbox, RETRY_MS } from "./outbox.js";
import { request } from "./server.js";

const POLL_MS = 1500;
const MOST_READ = 200; // images in one request

export class LabelStore extends EventTarget {
  outbox = new Outbox();
  shown = null; // the labels that are open for drawing
  isBusy = () => false; // given what was saved elsewhere, whether `shown` must not take it in just now
  #open = new Map();
  #unsaved = new Set();
  #stale = new Set(); // the names of open images that were saved elsewhere
  #past = [];
  #future = [];

  constructor({ id, task }, { marks, broken, version }) {
    super();
    Object.assign(this, { prefix: `foveal/${id}/`, task, version });
    this.marks = new Map(Object.entries(marks));
    this.broken = new Map(Object.entries(broken));
  }

  // Takes over what other tabs have not sent. One that is still open stores its own again.
  async recover() {
    for (const key of Object.keys(localStorage).filter((each) => each.startsWith(this.prefix))) {
      const left = JSON.parse(localStorage.getItem(key));
      if (!(left?.format <= FORMAT)) continue;
      const labels = new ImageLabels(this, left.name, { revision: left.revision, ...left.base });
      if (!this.#open.has(left.name)) this.#open.set(left.name, labels);
      labels.resume(left);
      if (labels.isSaved || localStorage.getItem(labels.key)) localStorage.removeItem(key);
    }
    if (!this.unsaved.length) return;
    await new Promise((resolve) => {
      this.addEventListener("change", () => this.#unsaved.size || resolve());
      setTimeout(resolve, 2 * RETRY_MS);
    });
  }

  peek(name) { return this.#open.get(name); }

  async open(name) { return this.#takeIn(name, await request("GET", "labels", { name })); }

  // Gives the labels of those images that can be read.
  async read(names) {
    await this.#fetch(names.filter((name) => !this.peek(name)?.size));
    return names.map((name) => this.peek(name)).filter(Boolean);
  }

  async #fetch(names) {
    for (let at = 0; at < names.length; at += MOST_READ) {
      const { labels, broken = {} } = await request("POST", "labels/read", { names: names.slice(at, at + MOST_READ) });
      for (const [name, saved] of Object.entries(labels)) this.#takeIn(name, saved);
      for (const [name, cause] of Object.entries(broken)) {
        this.broken.set(name, cause);
        this.#stale.delete(name);
      }
    }
  }

  #takeIn(name, saved) {
    if (!this.#open.has(name)) this.#open.set(name, new ImageLabels(this, name, saved));
    const labels = Object.assign(this.peek(name), { size: [saved.width, saved.height], labelledAt: saved.labelled_at });
    if (saved.revision > labels.revision) {
      if (labels.isSending || (labels === this.shown && this.isBusy(saved))) return labels; // a later poll tries again
      labels.follow(saved);
    }
    this.#stale.delete(name);
    return labels;
  }

  get unsaved() { return [...this.#unsaved]; }

  changed(labels) {
    this.#unsaved[labels.isSaved ? "delete" : "add"](labels);
    const { objects, done } = labels.content;
    const accepted = objects.filter((each) => each.accepted);
    const classes = [...new Set(accepted.map((each) => each.class))];
    this.marks.set(labels.name, { done, accepted: accepted.length, pending: objects.length - accepted.length, classes });
    announce(this, "change", labels);
  }

  // Changes many images as one step of undo. `changesOf` is given each image's content and labels.
  edit(images, changesOf) {
    const changed = images.filter((labels) => {
      const { content } = labels;
      labels.change(changesOf(content, labels));
      return labels.content !== content;
    });
    if (!changed.length) return;
    this.#past = [...this.#past.slice(-MOST_UNDO), changed];
    this.#future = [];
  }

  undo() { return this.#stepThroughHistory(this.#past, this.#future, "undo"); }

  redo() { return this.#stepThroughHistory(this.#future, this.#past, "redo"); }

  #stepThroughHistory(from, to, direction) {
    if (!from.length) return [];
    const images = from.pop();
    to.push(images);
    for (const labels of images) labels[direction]();
    return images;
  }

  // Polls for as long as the page is open, and also whenever the tab comes to the front.
  watch() {
    const poll = () => (this.polling ??= Promise.allSettled([this.#poll()]).then(() => (this.polling = null)));
    setInterval(poll, POLL_MS); // a failure shows as the lost connection
    addEventListener("focus", poll);
  }

  async #poll() {
    const asked = performance.now();
    const { version, marks, classes, task } = await request("GET", "changes", { since: this.version }, 10);
    this.version = version;
    announce(this, "polled", { asked, classes, task });
    const news = Object.keys(marks).filter((name) => marks[name].revision > (this.peek(name)?.revision ?? 0));
    for (const name of news) {
      if (this.#open.has(name)) this.#stale.add(name);
      else this.marks.set(name, marks[name]);
    }
    await this.#fetch([...this.#stale]);
    if (news.length) announce(this, "marks", news);
  }
}
