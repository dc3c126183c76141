// What the review shows around the image: the list, the question with its buttons, the mark, and images to compare with.

import { $, counted, element } from "./dom.js";
import { namesIn, sentenceOf } from "./review-fixes.js";
import { address } from "./server.js";

const EXAMPLES = 6; // of each class
const LEAST_MARK = 120; // the view zooms in on a box whose long side would have fewer CSS pixels
const MOST_ZOOM = 6; // beyond it, a tiny object is a blur with no surroundings
const MARGIN = 24; // in CSS pixels, so that a mark at the image's edge is seen whole
const PREDICTED = ["missing object", "misplaced object"]; // the reasons whose box is the model's, and not a label's

const hide = ({ target }) => (target.style.visibility = "hidden");
const picture = (name, side, more = {}) => element("img", { alt: "", loading: "lazy", onerror: hide, ...more, src: address("image", { name, side }) });
const button = (id, key, className = "") => element("button", { id, className }, element("span"), " ", element("kbd", {}, key));

export class Panels {
  constructor(root, review, { project, store, classes, stage, names, perform }) {
    Object.assign(this, { review, task: project.task, store, classes, stage, names });
    this.rows = review.suspects.map((suspect, at) => this.#row(suspect, () => perform(() => review.show(at))));
    this.tally = element("span", { id: "review-tally" });
    this.progress = element("progress", { max: review.suspects.length });
    const list = element("div", { id: "suspects" });
    for (const row of this.rows) list.append(row);
    root.append(element("div", { className: "review-head" }, element("h2", {}, "Review", this.tally), this.progress), list,
      element("a", { id: "leave-review", href: "/?labelling" }, "Leave the review, and label"));

    this.sentence = element("div", { id: "review-sentence" });
    this.advice = element("small", { id: "review-advice" });
    this.take = button("take", "Y", "primary");
    this.keep = button("keep", "K");
    this.beside = element("div", { id: "beside", hidden: true });
    const question = element("div", { id: "review-bar" }, element("div", {}, this.sentence, this.advice), this.take, this.keep);
    document.querySelector("main").prepend(question, this.beside);

    this.mark = element("div", { id: "mark", hidden: true });
    if (stage) $("shapes").after(this.mark);
    stage?.view.addEventListener("move", () => this.#placeMark());
  }

  #row({ name, reason, label, suggestion }, onclick) {
    const classes = [label, reason === "near copy" ? "" : suggestion].filter(Boolean).map((cell) => namesIn(cell).join(" + "));
    const text = element("div", {}, element("span", {}, reason), element("small", {}, [...new Set(classes)].join(" → ") || name));
    return element("div", { className: "suspect", title: name, onclick }, picture(name, 128), text);
  }

  #chips(names) {
    return (names.length ? names : ["no class"]).map((name) => {
      const chip = element("b", { className: "chip" }, name);
      chip.style.setProperty("--class", this.classes.list.find((each) => each.name === name)?.colour ?? "var(--faint)");
      return chip;
    });
  }

  // Draws what stays the same for as long as this suspect is shown.
  async show(suspect, at) {
    this.box = suspect.box;
    this.mark.classList.toggle("predicted", PREDICTED.includes(suspect.reason));
    this.sentence.replaceChildren(...sentenceOf(suspect).flatMap((part) => (part.names ? this.#chips(part.names) : part)));
    this.sentence.title = this.sentence.textContent;
    this.current?.classList.remove("current");
    this.current = this.rows[at];
    this.current.classList.add("current");
    this.current.scrollIntoView({ block: "nearest" });
    const other = suspect.reason === "near copy" ? suspect.suggestion : null;
    const labelsOfOther = element("h2");
    this.beside.dataset.kind = other ? "copy" : "examples";
    this.beside.replaceChildren(...(other ? [labelsOfOther, picture(other, 1024), element("small", {}, other)] : this.#examples(suspect)));
    this.beside.hidden = !this.beside.children.length;
    this.#zoomToMark();
    this.#placeMark();
    if (other) labelsOfOther.append("Its near copy", ...this.#summary((await this.store.read([other]))[0]));
  }

  #summary(labels) {
    const names = labels?.content.objects.filter((each) => each.accepted).map((each) => this.classes.of(each.class).name) ?? [];
    if (!names.length) return [element("span", {}, "has no labels")];
    const counts = ["detect", "instances"].includes(this.task);
    return [element("span", {}, counts ? `has ${counted(names.length, "object")}` : "is labelled"), ...this.#chips([...new Set(names)])];
  }

  // Other images of the classes in question, spread over the folder. None of them is a suspect itself.
  #examples({ label, suggestion }) {
    if (this.task !== "classify") return [];
    const suspects = new Set(this.review.suspects.map(({ name }) => name));
    return [...new Set([...namesIn(label), ...namesIn(suggestion)])].flatMap((className) => {
      const id = this.classes.list.find((each) => each.name === className)?.id;
      const all = this.names.filter((name) => !suspects.has(name) && this.store.marks.get(name)?.classes.includes(id));
      const some = all.filter((_, at) => at % Math.max(1, Math.floor(all.length / EXAMPLES)) === 0).slice(0, EXAMPLES);
      const pictures = element("div", {}, ...some.map((name) => picture(name, 256, { title: name })));
      return some.length ? [element("h2", {}, element("span", {}, "Others labelled"), ...this.#chips([className])), pictures] : [];
    });
  }

  #zoomToMark() {
    const { box, stage } = this;
    if (!box || !stage) return;
    const { view } = stage;
    const scale = Math.min(MOST_ZOOM, LEAST_MARK / Math.max(box[2], box[3]));
    if (scale <= view.scale) return;
    // The box comes as near to the middle as it can while the image fills the stage.
    const origin = [$("stage").clientWidth, $("stage").clientHeight].map((room, axis) => {
      const spare = room - view.size[axis] * scale;
      const centred = room / 2 - (box[axis] + box[axis + 2] / 2) * scale;
      return spare > 0 ? spare / 2 : Math.min(MARGIN, Math.max(spare - MARGIN, centred));
    });
    view.lookAt(scale, origin);
  }

  #placeMark() {
    const { box, stage } = this;
    this.mark.hidden = !box || !stage;
    if (this.mark.hidden) return;
    const [left, top] = stage.view.toScreen(box.slice(0, 2));
    const [width, height] = box.slice(2).map((side) => side * stage.view.scale);
    Object.assign(this.mark.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
  }

  render() {
    const { suspects, suspect, fix, isEdited } = this.review;
    const reviewed = suspects.filter((each) => each.reviewed).length;
    suspects.forEach((each, at) => this.rows[at].classList.toggle("reviewed", each.reviewed));
    this.progress.value = reviewed;
    this.tally.textContent = `${reviewed.toLocaleString("en")} of ${suspects.length.toLocaleString("en")} reviewed`;
    $("review-bar").ariaBusy = this.review.isBusy;
    if (!suspect) return;
    this.take.hidden = !fix.words;
    this.take.firstChild.textContent = fix.words ?? "";
    this.keep.firstChild.textContent = isEdited ? "Keep my changes" : "Keep as it is";
    this.advice.textContent = this.advice.title = reviewed === suspects.length ? "Every suspect is reviewed." : this.#advice(suspect, fix, isEdited);
  }

  #advice({ name, reason, score, reviewed }, fix, isEdited) {
    const leaveOut = `${this.stage ? "M" : "Delete"} leaves it out of training.`;
    const byHand = { "near copy": leaveOut, outlier: leaveOut, "wrong mask": "If so, correct it by hand." }[reason];
    const withoutFix = byHand ?? (fix.object ? "If so, correct it by hand." : "The labels have changed since the audit.");
    const advice = this.store.broken.has(name) ? "It cannot be read." : reviewed ? "You have reviewed this." : isEdited || fix.words ? "" : withoutFix;
    return [advice, score === null ? "" : `Score ${score.toFixed(2)}`, name].filter(Boolean).join("  ·  ");
  }
}
