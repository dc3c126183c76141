// What can be done to the objects of the open image, whatever their shape. Each action is one step of undo.

import { announce, counted, newId } from "./dom.js";

// An object that a model or an import brought, and that the user did not ask for with a box.
const isSuggestion = (object) => "score" in object || object.source === "import";

export class Editor extends EventTarget {
  labels = null;
  selectedId = null;
  minScore = 0; // weaker suggestions are hidden, and are deleted when the image is done

  constructor(classes) {
    super();
    this.classes = classes;
  }

  get all() { return this.labels?.content.objects ?? []; }

  get objects() { return this.all.filter((each) => !this.hasScore(each) || each.score >= this.minScore); }

  get selected() { return this.objects.find((each) => each.id === this.selectedId); }

  get pending() { return this.objects.filter((each) => !each.accepted); }

  get waiting() { return this.labels?.boxes ?? []; }

  // Whether the object is a suggestion that is still as the model scored it.
  hasScore(object) { return !object.accepted && "score" in object && !object.edits; }

  changed() { announce(this); }

  open(labels) {
    Object.assign(this, { labels, selectedId: null });
    this.changed();
  }

  select(object) {
    this.selectedId = object?.id ?? null;
    this.changed();
  }

  selectNext(step) {
    const { objects } = this;
    const at = objects.indexOf(this.selected);
    this.select(objects.at((at < 0 ? Math.min(step, 0) : at + step) % objects.length));
  }

  replace(old, object, labels = this.labels) {
    labels.change({ objects: labels.content.objects.flatMap((each) => (each.id === old.id ? object ?? [] : each)) });
  }

  add(fields) {
    this.selectedId = null; // an accepted object is let go, or the next click or class key would change it
    this.labels.change({ objects: [...this.all, { id: newId(), class: this.classes.currentId, accepted: true, ...fields }] });
  }

  // The object to accept that follows this one, if this one is a suggestion.
  #nextToAccept(object) {
    const { objects } = this;
    const at = objects.indexOf(object);
    return isSuggestion(object) ? [...objects.slice(at + 1), ...objects.slice(0, at)].find((each) => !each.accepted) : null;
  }

  remove(object = this.selected) {
    if (!object) return;
    const next = object === this.selected ? !object.accepted && this.#nextToAccept(object) : this.selected;
    this.replace(object, null);
    this.select(next || null);
  }

  // Chooses the class of the next object, and gives it to the selected one.
  relabel(classId) {
    const { selected } = this;
    if (selected && selected.class !== classId) this.reclassify(selected, classId);
    this.classes.use(classId);
  }

  reclassify(object, classId) { this.replace(object, { ...object, class: classId }); }

  // With nothing selected, it accepts the boxes that wait for their polygons, or else selects the first object to accept.
  accept() {
    const object = this.selected;
    if (!object) return this.waiting.length ? this.#acceptWaiting() : this.select(this.pending[0]);
    const next = this.#nextToAccept(object);
    this.replace(object, { ...object, accepted: true });
    this.select(next);
  }

  #acceptWaiting() {
    if (this.waiting.some((each) => each.id === this.selectedId)) this.selectedId = null;
    this.labels?.acceptBoxes();
  }

  #allAccepted() {
    this.#acceptWaiting();
    const pending = new Set(this.pending);
    return this.all.map((each) => (pending.has(each) ? { ...each, accepted: true } : each));
  }

  acceptAll() { this.labels?.change({ objects: this.#allAccepted() }); }

  acceptAllAndFinish() { this.labels?.finish(this.#allAccepted()); }

  // Returns whether the image was marked.
  markDone(done) {
    const left = [...this.pending, ...this.waiting.filter((each) => !each.accepted)].length;
    const question = `This image has ${counted(left, "object")} not accepted. Delete what is not accepted, and mark it done?`;
    if (!this.labels || (done && left && !confirm(question))) return false;
    if (done) this.labels.finish(this.all);
    else this.labels.reopen();
    return true;
  }
}
