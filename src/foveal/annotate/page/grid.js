// The grid in which images get their classes: what its keys do to the selection, and how one screen follows another.

import { $, announce, coalesced, counted, newId, toast } from "./dom.js";
import { Bars } from "./grid-bars.js";
import { ClassFinder } from "./grid-finder.js";
import { Queue, Screens } from "./grid-screens.js";
import { Tiles } from "./grid-tiles.js";
import { MOST_UNDO } from "./labels.js";
import { recall, remember } from "./preferences.js";

const TILE_WIDTHS = [84, 108, 140, 186, 280, 372]; // in CSS pixels; 1366 of them leave room for 13 to 3 tiles a row
const USUAL_SIZE = 2;
const CAPTION = 22;
const MOST_TILES = 200;
const SEEING_MS = 700; // a guess that has shown for less than this was not what Enter meant
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const labelled = (objects) => ({ objects: objects.map((each) => ({ ...each, accepted: true })), done: objects.length > 0 });
const objectOf = (classId, objects) => objects.find((each) => each.class === classId) ?? { id: newId(), class: classId };

export class Grid extends EventTarget {
  justLabelled = []; // the images that Shift and a class's key act on, until the selection changes
  isLoading = true;
  #toLabel = new Screens("open");
  #size = recall("tile-size") ?? USUAL_SIZE;
  #aspect = 1;
  #isRanked = true; // whether the server had ranked the images when it chose the newest screen
  #guesses = new Map(); // for each image on the screen, the classes guessed, since when they show, and whether they replaced others
  #past = [];
  #future = [];

  mouse = [
    ["click, drag", "Select an image, or all that the drag touches"],
    ["Ctrl+click", "Add to the selection, or take out of it"],
    ["Shift+click", "Select up to there"],
    ["double-click", "Enlarge"],
  ];

  constructor(root, { store, classes }, names) {
    super();
    Object.assign(this, { root, store, classes, names, queue: new Queue(store), shown: this.#toLabel });
    this.tiles = new Tiles({ store, classes }, (name) => this.queue.isSkipped(name));
    this.finder = new ClassFinder(classes, (option, event) => this.#chooseTyped(option, event));
    this.bars = new Bars(this, this.finder);
    this.tiles.element.append(this.bars.placard);
    root.append(this.bars.top, this.tiles.element, this.bars.bottom);

    this.render = coalesced(() => this.#render());
    this.tiles.addEventListener("change", () => (this.justLabelled = []));
    for (const source of [this.tiles, this.queue, store, classes]) source.addEventListener("change", this.render);
    store.addEventListener("marks", this.render);
    // While the classes are being typed, no key or click can be meant for a tile.
    this.queue.addEventListener("change", () => {
      const isTyping = document.activeElement === $("class-name");
      if (this.canRank && isTyping && !this.tiles.selected.size && !this.#past.length) this.showRanked();
    });
  }

  async start() {
    const sample = await this.store.read(this.names.slice(0, 9));
    const aspects = sample.filter(({ size }) => size).map(({ size: [width, height] }) => width / height).sort((a, b) => a - b);
    this.#aspect = Math.min(2, Math.max(0.75, aspects[aspects.length >> 1] ?? 1));
    await this.list(this.names.every((name) => this.viewOf(name) === "done") ? "done" : "open");
  }

  // Shows one image alone.
  async open(name) {
    await this.#load(() => [new Screens("single", [name])]);
  }

  get keys() {
    const { tiles } = this;
    const once = (action) => (_, event) => event.repeat || action(); // a key that is held down would pass images that nobody has seen
    const move = (extend) => (at) => tiles.move(...Object.values(ARROWS)[at], extend);
    const labelling = [
      [["T", "/"], "Type a class's name, or a new one", () => this.finder.field.focus()],
      [["N"], "Label as showing none of the classes", () => this.#labelAsNone()],
      [["Delete", "Backspace"], "Take the labels away", () => this.#edit(tiles.targets, () => labelled([]))],
    ];
    return this.shown.view === "single" ? labelling : [
      [["Enter", "G"], "Accept the screen's guesses, and go on", once(() => this.#acceptAndGoOn()), "accept-screen"],
      [["Y"], "Accept the guesses of the selection", once(() => this.#accept(tiles.targets) && this.#advance(tiles.targets))],
      ...labelling,
      [["S"], "Skip the selection, or bring it back", () => this.#toggleSkipped(), "skip"],
      [["A"], "Previous screen", () => this.turn(-1)],
      [["D"], "Next screen, skipping what is not labelled", once(() => this.turn(1))],
      [Object.keys(ARROWS), "", move(false)],
      [Object.keys(ARROWS).map((key) => `Shift+${key}`), "", move(true)],
      [["← ↑ → ↓"], "Move; with Shift, select on the way"],
      [["Ctrl+A"], "Select all", () => tiles.select(tiles.names)],
      [["R"], "Select the rest: all that is not labelled", () => tiles.select(tiles.names.filter((name) => this.queue.isOpen(name)))],
      [["Space"], "Enlarge the image, or go back", once(() => tiles.enlarge(!tiles.isEnlarged))],
      [["Escape"], "Deselect", () => (tiles.isEnlarged ? tiles.enlarge(false) : tiles.select([]))],
      [["-", "+", "="], "Smaller and larger tiles", (at) => this.resize(at ? 1 : -1)],
    ];
  }

  // Labelling

  // Gives the selection this class. With Shift it is added to their others, or removed if all have it.
  choose(classId, { shiftKey, repeat }, names = this.#targets(shiftKey)) {
    if (this.isLoading || repeat || !names.length) return;
    const has = (name) => this.store.peek(name).content.objects.some((each) => each.class === classId && each.accepted);
    const removes = shiftKey && names.every(has);
    this.#edit(names, ({ objects }) => {
      const others = shiftKey ? objects.filter((each) => each.class !== classId) : [];
      return labelled(removes ? others : [...others, objectOf(classId, objects)]);
    });
    if (!shiftKey) this.#advance(names);
  }

  #targets(isFurtherClass) { return isFurtherClass && this.justLabelled.length && !this.tiles.isEnlarged ? this.justLabelled : this.tiles.targets; }

  async #chooseTyped({ id, name }, event) {
    const [names, screen] = [this.#targets(event.shiftKey), this.tiles.names];
    const classId = id ?? (await this.classes.add(name));
    if (screen === this.tiles.names) this.choose(classId, event, names);
  }

  // One image without a class would make a set of several labels an image out of any other.
  #labelAsNone() {
    if (![...this.store.marks.values()].some(({ done, classes }) => done && classes.length !== 1)) {
      return toast("An image can have no class once another has several. Press S to skip it.");
    }
    const names = this.tiles.targets;
    this.#edit(names, () => ({ objects: [], done: true }));
    this.#advance(names);
  }

  // The images in sight that have a guess to accept.
  get guessed() {
    const inSight = this.tiles.isEnlarged ? this.tiles.targets : this.tiles.names;
    return inSight.filter((name) => this.#guessOf(name) && (this.shown.view !== "open" || !this.queue.isSkipped(name)));
  }

  #guessOf(name) {
    const { objects = [], done } = this.store.peek(name)?.content ?? {};
    return done || this.store.broken.has(name) ? "" : objects.map((each) => each.class).join();
  }

  // Returns false if a guess may not be the one that the user has looked at.
  #accept(names) {
    const guessed = names.filter((name) => this.#guessOf(name));
    const replaced = guessed.filter((name) => this.#guesses.get(name).isReplaced);
    if (replaced.length) {
      for (const name of replaced) this.#guesses.get(name).isReplaced = false;
      this.tiles.select(replaced, replaced[0]);
      toast("A newer model has changed the selected guesses. Look at them, then accept.");
      return false;
    }
    const isUnseen = (name) => !this.tiles.isSeen(name) || performance.now() - this.#guesses.get(name).since < SEEING_MS;
    if (guessed.some(isUnseen)) {
      toast("These guesses have only just come. Look at them, then accept.", 3);
      return false;
    }
    this.#edit(guessed, ({ objects }) => labelled(objects));
    return true;
  }

  #acceptAndGoOn() {
    const { tiles, queue, shown } = this;
    if (this.isLoading || !this.#accept(this.guessed)) return;
    if (tiles.isEnlarged) return this.#advance([tiles.cursor]);
    if (shown.view !== "open" || !shown.isAtEnd) return this.turn(1);
    if (!tiles.names.length || !tiles.names.every((name) => queue.isOpen(name))) return this.#nextToLabel();
    toast("There are no guesses yet. Label some of these images, or press D to skip them all.");
  }

  // The cursor goes to the next image that needs a label.
  #advance(names) {
    const { tiles, shown } = this;
    if (shown.view === "single" || this.isLoading || !names.length) return;
    const after = tiles.names.indexOf(names.at(-1)) + 1;
    const [later, earlier] = [tiles.names.slice(after), tiles.names.slice(0, after)];
    tiles.select([], shown.view === "open" ? [...later, ...earlier].find((name) => this.queue.isOpen(name)) ?? null : later[0] ?? null);
    this.justLabelled = names.filter((name) => this.viewOf(name) === "done");
  }

  #toggleSkipped() {
    const { targets } = this.tiles;
    const open = targets.filter((name) => this.queue.isOpen(name));
    this.#skip(open.length ? open : targets.filter((name) => this.queue.isSkipped(name)), open.length > 0);
    if (open.length) this.#advance(targets);
  }

  // Undo

  #edit(names, changesOf) {
    if (this.isLoading) return;
    const images = names.map((name) => this.store.peek(name));
    const before = images.map(({ content }) => content);
    this.store.edit(images, changesOf);
    const changed = names.filter((_, at) => images[at].content !== before[at]);
    this.#record(changed, () => this.store.undo(), () => this.store.redo());
  }

  #skip(names, isSkipped) {
    if (this.isLoading) return;
    this.queue.setSkipped(names, isSkipped);
    this.#record(names, () => this.queue.setSkipped(names, !isSkipped), () => this.queue.setSkipped(names, isSkipped));
  }

  #record(names, undo, redo) {
    if (!names.length) return;
    this.#past = [...this.#past.slice(-MOST_UNDO), { names, undo, redo, screens: this.shown, at: this.shown.at }];
    this.#future = [];
    this.render();
  }

  get canUndo() { return this.#past.length > 0; }

  get canRedo() { return this.#future.length > 0; }

  undo() { this.#stepThroughHistory(this.#past, this.#future, "undo"); }

  redo() { this.#stepThroughHistory(this.#future, this.#past, "redo"); }

  // The step's screen comes back with its images selected, so that what changes is seen.
  #stepThroughHistory(from, to, direction) {
    if (!from.length) return;
    const step = from.pop();
    to.push(step);
    step[direction]();
    step.screens.at = step.at;
    this.#show(step.screens);
    this.tiles.select(step.names, step.names[0]);
  }

  // Screens

  viewOf(name) {
    if (this.store.broken.has(name)) return "broken";
    return this.store.marks.get(name)?.done ? "done" : this.queue.isSkipped(name) ? "skipped" : "open";
  }

  list(view, first = 0) {
    if (view !== "found") this.bars.search.value = "";
    if (view !== "open") return this.#load(() => [new Screens(view, this.#listed(view), this.#layout().count, first)]);
    return this.#toLabel.names.some((name) => this.queue.isOpen(name)) ? this.#show(this.#toLabel) : this.#nextToLabel();
  }

  #listed(view) {
    const { classId, search } = this.bars;
    if (view === "found") return this.names.filter((name) => name.toLowerCase().includes(search.value.toLowerCase()));
    const names = this.names.filter((name) => this.viewOf(name) === view);
    if (view !== "done") return names;
    const classesOf = (name) => this.store.marks.get(name).classes;
    const firstClass = (name) => classesOf(name)[0] ?? 0;
    return names.filter((name) => classId === null || classesOf(name).includes(classId)).sort((a, b) => firstClass(a) - firstClass(b));
  }

  turn(step) {
    const { shown } = this;
    const at = shown.at + step;
    if (this.isLoading) return;
    if (shown.screens[at]) return this.#load(() => [shown, at]);
    if (step < 0 || shown.view !== "open") return;
    const open = shown.names.filter((name) => this.queue.isOpen(name));
    this.#skip(open, true);
    if (open.length) toast(`Skipped ${counted(open.length, "image")}.`, 2);
    return this.#nextToLabel();
  }

  resize(step) {
    if (!TILE_WIDTHS[this.#size + step]) return;
    remember("tile-size", (this.#size += step));
    return this.shown.view === "open" ? this.#nextToLabel() : this.list(this.shown.view, this.shown.first);
  }

  // Whether the screen is in random order, and the server can now do better.
  get canRank() { return this.shown.view === "open" && !this.#isRanked && this.queue.isReady && !this.isLoading; }

  showRanked() { return this.#nextToLabel(); }

  async #nextToLabel() {
    const toLabel = this.#toLabel;
    const { count, side } = this.#layout();
    const isShown = await this.#load(async () => {
      const names = await this.queue.next(count, toLabel.screens.at(-1) ?? []);
      await this.store.read(names);
      this.#isRanked = this.queue.isReady;
      if (toLabel.screens.at(-1)?.length === 0) toLabel.screens.pop();
      return [toLabel, toLabel.screens.push(this.#byGuess(names)) - 1];
    });
    if (isShown) this.queue.readAhead(count, toLabel.names, side);
  }

  // Among equal guesses, a wrong one stands out. Each group keeps its order of likeness.
  #byGuess(names) {
    const groups = Map.groupBy(names, (name) => this.#guessOf(name));
    return groups.has("") ? names : [...groups.values()].flat();
  }

  // `make` gives a series of screens, and the position of the one to show. Returns false if a later screen came first.
  // Keys do nothing meanwhile, since they cannot be meant for it.
  async #load(make) {
    const ticket = (this.ticket = newId());
    this.isLoading = true;
    this.render();
    try {
      const [screens, at = screens.at] = await make();
      await this.store.read(screens.screens[at] ?? []);
      if (this.ticket !== ticket) return false;
      screens.at = at;
      this.#show(screens);
      return true;
    } finally {
      if (this.ticket === ticket) this.isLoading = false;
      this.render();
    }
  }

  #show(screens) {
    Object.assign(this, { shown: screens, ticket: null, isLoading: false });
    if (this.tiles.names !== screens.names) {
      this.#guesses = new Map(screens.names.map((name) => [name, { guess: this.#guessOf(name), since: -Infinity }]));
      this.tiles.isEnlarged = screens.view === "single";
      this.tiles.show(screens.names, this.#layout());
    }
    this.render();
  }

  // As many tiles as fit without scrolling. Their pictures are fetched at a power of two, which the caches share.
  #layout() {
    const { clientWidth, clientHeight } = this.tiles.element;
    const columns = Math.max(1, Math.round(clientWidth / TILE_WIDTHS[this.#size]));
    const width = clientWidth / columns;
    const rows = Math.max(1, Math.min(Math.round(clientHeight / (width / this.#aspect + CAPTION)), Math.floor(MOST_TILES / columns)));
    return { columns, rows, count: columns * rows, side: 2 ** Math.ceil(Math.log2(Math.max(1, width) * devicePixelRatio)) };
  }

  #render() {
    for (const [name, known] of this.#guesses) {
      const guess = this.#guessOf(name);
      if (guess && guess !== known.guess) Object.assign(known, { guess, since: performance.now(), isReplaced: Boolean(known.guess) });
    }
    this.root.ariaBusy = this.isLoading;
    this.tiles.render();
    this.bars.render();
    announce(this);
  }
}
