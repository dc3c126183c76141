// The order of the images: by name, or as the server's queue says. The queue changes while the user works, so what
// this tab has seen keeps its place: first the images done before, then those seen, then the queue, then the rest.

import { $ } from "./dom.js";
import { bindControl } from "./preferences.js";
import { connection, request } from "./server.js";

const AHEAD = 12; // a screen of rows; the images after those are chosen later, from more labels
const WAIT_MS = 3000; // between two questions while the queue is being prepared

export class Order {
  queue = [];
  #seen;
  #key = `foveal-seen/${connection.project}`;

  constructor(names, store, onChange) {
    Object.assign(this, { names, store, onChange });
    const known = new Set(names);
    this.#seen = new Set((JSON.parse(sessionStorage.getItem(this.#key)) ?? []).filter((name) => known.has(name)));
    addEventListener("pagehide", () => sessionStorage.setItem(this.#key, JSON.stringify([...this.#seen])));
    bindControl("order", (value) => (this.isByName = value === "name"));
    $("order").onchange = () => {
      $("order-note").textContent = "";
      onChange();
      this.refresh();
    };
    store.addEventListener("marks", () => this.queue.some((name) => this.#isDone(name)) && this.refresh());
  }

  #isDone(name) { return Boolean(this.store.marks.get(name)?.done); }

  arranged() {
    if (this.isByName) return this.names;
    if (this.current && !this.#isDone(this.current)) this.#seen.add(this.current);
    const earlier = this.names.filter((name) => this.#isDone(name) && !this.#seen.has(name));
    return [...new Set([...earlier, ...this.#seen, ...this.queue, ...this.names])];
  }

  see(name) {
    this.current = name;
    if (!this.#seen.has(name) && !this.#isDone(name)) this.refresh();
  }

  // Asks one question at a time. Nothing waits for the answer: until it comes, the last one holds.
  async refresh() {
    this.isDue = true;
    if (this.isAsking) return;
    this.isAsking = true;
    while (this.isDue && !this.isByName) {
      this.isDue = false;
      const without = [...this.#seen, this.current].filter((name) => name && !this.#isDone(name));
      const [{ value: answer }] = await Promise.allSettled([request("POST", "queue", { count: AHEAD, without })]); // a failure shows as the lost connection
      if (answer) this.#take(answer);
      clearTimeout(this.timer);
      if (!answer?.ready) this.timer = setTimeout(() => this.refresh(), WAIT_MS);
    }
    this.isAsking = false;
  }

  #take({ names, ready, progress, note }) {
    if (this.isByName) return;
    this.queue = names;
    $("order-note").textContent = note ?? (ready ? "" : `At random, until the images are compared (${Math.round(100 * progress)}%).`);
    this.onChange();
  }
}
