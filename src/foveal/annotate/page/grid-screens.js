// Which images the grid shows. A screen's images are fixed once it is made, so no tile moves when labels or guesses change.

import { announce } from "./dom.js";
import { recall, remember } from "./preferences.js";
import { address, connection, request } from "./server.js";

const QUEUE_POLL_MS = 2000;
const MOST_SAVING_MS = 3000; // how long the next screen waits for the last one's labels to reach the server
const EARLY_SCREENS = 10; // until so many are done, one screen's labels change the best choice of the next too much to read ahead

// A series of screens, and the one of them that is shown. `view` is the name of what they list.
export class Screens {
  constructor(view, names = [], perScreen = 1, first = 0) {
    const screens = Array.from({ length: Math.ceil(names.length / perScreen) }, (_, at) => names.slice(at * perScreen, (at + 1) * perScreen));
    Object.assign(this, { view, screens, at: Math.min(Math.floor(first / perScreen), Math.max(0, screens.length - 1)) });
  }

  get names() { return this.screens[this.at] ?? []; }

  get isAtEnd() { return this.at >= this.screens.length - 1; }

  // How many images the earlier screens hold.
  get first() { return this.screens.slice(0, this.at).flat().length; }
}

// The images that are still to label, as the server ranks them. It fires "change" when the server tells more.
export class Queue extends EventTarget {
  isReady = true; // until then, images come in random order
  #skipped = new Set(recall("skipped"));
  #ahead = null;

  constructor(store) {
    super();
    this.store = store;
  }

  isSkipped(name) { return this.#skipped.has(name) && !this.store.marks.get(name)?.done; }

  isOpen(name) { return !this.store.marks.get(name)?.done && !this.#skipped.has(name) && !this.store.broken.has(name); }

  setSkipped(names, isSkipped) {
    for (const name of names) this.#skipped[isSkipped ? "add" : "delete"](name);
    remember("skipped", [...this.#skipped]);
  }

  // Gives the next screen. What is left open of the screen `shown` comes again.
  async next(count, shown) {
    const ahead = this.#ahead;
    this.#ahead = null;
    const fits = ahead?.names?.length === count && ahead.names.every((name) => this.isOpen(name));
    if (fits && !shown.some((name) => this.isOpen(name))) return ahead.names;
    await this.#saving();
    return this.#ask(count, []);
  }

  // Waits for the saves under way, so that the server chooses from all labels so far.
  #saving() {
    const { store } = this;
    const signal = AbortSignal.timeout(MOST_SAVING_MS);
    return new Promise((resolve) => {
      const check = () => (connection.problem || store.unsaved.every((each) => each.failure)) && resolve();
      store.addEventListener("change", check, { signal });
      signal.onabort = resolve;
      check();
    });
  }

  // Waits until the server has ranked the images, and then fetches the screen after `shown` with its pictures.
  // A failure here shows as the lost connection.
  async readAhead(count, shown, side) {
    const ahead = (this.#ahead = {});
    while (!this.isReady) {
      await new Promise((resolve) => setTimeout(resolve, QUEUE_POLL_MS));
      if (this.#ahead !== ahead) return;
      await Promise.allSettled([this.#ask(1, shown)]);
    }
    const done = [...this.store.marks.values()].filter((mark) => mark.done).length;
    if (this.#ahead !== ahead || done < EARLY_SCREENS * count) return;
    const [{ value: names = [] }] = await Promise.allSettled([this.#ask(count, shown)]);
    ahead.pictures = names.map((name) => Object.assign(new Image(), { fetchPriority: "low", src: address("image", { name, side }) }));
    ahead.names = names;
    await Promise.allSettled([this.store.read(names)]);
  }

  async #ask(count, shown) {
    const doneHere = this.store.unsaved.filter(({ content }) => content.done).map(({ name }) => name); // the server may not know yet
    const without = [...this.#skipped, ...this.store.broken.keys(), ...doneHere, ...shown];
    const { names, ready } = await request("POST", "queue", { count, alike: true, without });
    this.isReady = ready;
    announce(this);
    return names;
  }
}
