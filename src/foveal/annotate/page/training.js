// The panel with the Train button: a round's progress, the newest score, and the plot of score against labels.

import { counted, element } from "./dom.js";
import { request } from "./server.js";

const POLL_MS = 1000;
const METRICS = { top1: "Accuracy", map: "mAP", box_ap: "Box AP", keypoint_ap: "Keypoint AP", mask_ap: "Mask AP", miou: "mIoU" };
const PLOT = { width: 224, height: 84, left: 26, right: 12, top: 6, bottom: 16 };

export function mountTraining(section) {
  const panel = new Panel(section);
  const poll = async () => {
    await Promise.allSettled([panel.ask("GET")]); // a failure shows as the lost connection
    setTimeout(poll, POLL_MS);
  };
  poll();
}

class Panel {
  #asked = 0;
  #shown = new Map();

  constructor(section) {
    const part = (tag, id, properties) => (this[id] = element(tag, { id: `train-${id}`, ...properties }));
    this.section = section;
    this.button = element("button", { id: "train", type: "submit", className: "primary", textContent: "Train" });
    part("input", "minutes", { type: "number", min: 0.1, max: 1440, step: "any", ariaLabel: "Minutes to train for" });
    this.budget = element("label", {}, "for", this.minutes, "min");
    const form = element("form", { className: "row" }, this.button, this.budget, part("span", "state"));
    section.append(
      element("h2", {}, "Model", part("span", "round")),
      form,
      part("progress", "progress"),
      part("p", "error", { role: "alert" }),
      part("p", "score"),
      part("div", "plot"),
      part("p", "advice"),
      part("p", "work"),
      part("details", "warnings"),
      part("p", "run"),
    );
    this.minutes.oninput = () => (this.hasOwnMinutes = this.minutes.value !== "");
    form.onsubmit = (event) => {
      event.preventDefault();
      document.activeElement.blur(); // so that the next key labels, and does not press Stop
      this.#command();
    };
  }

  async #command() {
    const minutes = this.hasOwnMinutes ? { minutes: this.minutes.valueAsNumber } : {};
    this.refusal = null;
    this.button.disabled = true;
    try {
      await this.ask("POST", this.status.running ? { stop: true } : { start: true, ...minutes });
    } catch (error) {
      this.refusal = { text: error.message, labels: this.status.labels };
      this.#show(this.status);
    }
    this.button.disabled = false;
  }

  async ask(method, fields) {
    const number = ++this.#asked;
    const status = await request(method, "training", fields);
    if (number === this.#asked || method === "POST") this.#show(status); // a poll may be older than a command
  }

  #show(status) {
    const { running, rounds } = (this.status = status);
    const newest = rounds.at(-1);
    if (this.refusal?.labels !== status.labels) this.refusal = null;
    this.section.hidden = false;
    this.section.dataset.state = running ? "training" : "idle";
    this.button.textContent = running ? "Stop" : "Train";
    this.button.classList.toggle("primary", !running);
    this.budget.hidden = Boolean(running || status.budget);
    if (!this.hasOwnMinutes && document.activeElement !== this.minutes) this.minutes.value = status.minutes;
    this.progress.hidden = !running;
    this.progress.value = running?.progress ?? 0;
    this.#fill(this.state, running ? stateOf(running) : status.budget && `for ${status.budget}`);
    this.#fill(this.round, newest && `round ${newest.number}, on ${counted(newest.labels, "image")}`);
    this.#fill(this.error, this.refusal?.text ?? (status.error && `Training failed. ${status.error}`));
    this.#fill(this.score, newest, scoreOf);
    const scored = rounds.filter(hasScore);
    this.#fill(this.plot, scored.length && scored.filter(({ metric }) => metric === scored.at(-1).metric), plotOf);
    const firstAdvice = status.given ? "The run of --run suggests until you train." : "Label a few images, then train to get suggestions.";
    this.#fill(this.advice, newest || running || this.refusal ? status.advice : firstAdvice);
    this.#fill(this.work, workOf(status));
    const warnings = [status.suggesting.error, status.embedding?.error, ...((running ?? newest)?.warnings ?? [])].filter(Boolean);
    this.#fill(this.warnings, warnings.length && warnings, listOf);
    this.#fill(this.run, newest?.run, (run) => ["Run: ", element("code", { title: "foveal predict, eval and export take it" }, run)]);
  }

  // Redraws only what has changed, so that a selection of text stays. Without a value, the part is hidden.
  #fill(part, value, childrenOf = (text) => [text]) {
    const key = JSON.stringify(value || null);
    if (this.#shown.get(part) === key) return;
    this.#shown.set(part, key);
    part.hidden = !value;
    part.replaceChildren(...(value ? childrenOf(value) : []));
  }
}

const hasScore = (round) => round.score !== null;
const intervalOf = ({ interval }) => (interval ? `${interval[0].toFixed(2)} to ${interval[1].toFixed(2)}` : "no interval");

function stateOf({ progress, minutes }) {
  if (progress === null) return "Starting…";
  const seconds = Math.ceil(60 * minutes * (1 - progress));
  const left = seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  return `${Math.floor(100 * progress)}%${minutes ? `, ${left} left` : ""}`;
}

function scoreOf(round) {
  if (!hasScore(round)) return ["No score: the validation images have nothing to find."];
  const title = `The 95% interval, on ${counted(round.validated, "validation image")}`;
  return [`${METRICS[round.metric]} `, element("b", {}, round.score.toFixed(2)), " ", element("small", { title }, `(${intervalOf(round)})`)];
}

function workOf({ suggesting, embedding }) {
  const isEmbedding = embedding && !embedding.error && embedding.progress < 1;
  return [
    suggesting.left && !suggesting.error && `Suggesting: ${counted(suggesting.left, "image")} to go.`,
    isEmbedding && `Comparing images for the order: ${Math.floor(100 * embedding.progress)}%.`,
  ].filter(Boolean).join(" ");
}

const listOf = (warnings) => [
  element("summary", {}, counted(warnings.length, "warning")),
  ...warnings.map((each) => element("p", {}, each)),
];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// One point for each round, with its interval. A round that was not scored on random images is hollow and off the line.
function plotOf(rounds) {
  const { width, height, left, right, top, bottom } = PLOT;
  const most = Math.max(...rounds.map((each) => each.labels));
  const ends = rounds.flatMap((each) => each.interval ?? [each.score]);
  const low = Math.min(Math.floor(10 * Math.min(...ends)), 9) / 10;
  const high = Math.max(Math.ceil(10 * Math.max(...ends)) / 10, low + 0.1);
  const x = (labels) => left + ((width - left - right) * labels) / most;
  const y = (score) => top + ((height - top - bottom) * (high - score)) / (high - low);
  const text = (at, words, anchor) => shape("text", { x: at[0], y: at[1], "text-anchor": anchor }, words);
  const point = (round) => {
    const [from, to] = round.interval ?? [round.score, round.score];
    const title = `Round ${round.number}: ${round.score.toFixed(2)} (${intervalOf(round)}) with ${counted(round.labels, "image")}`;
    return shape(
      "g",
      { class: round.fair ? "round" : "round unfair" },
      shape("title", {}, title),
      shape("path", { d: `M${x(round.labels)},${y(from)}V${y(to)}` }),
      shape("circle", { cx: x(round.labels), cy: y(round.score), r: 3 }),
    );
  };
  const line = rounds.filter((each) => each.fair).map((each) => `${x(each.labels)},${y(each.score)}`);
  return [
    shape(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The score against the number of labelled images" },
      ...[low, high].flatMap((score) => [
        shape("path", { class: "rule", d: `M${left},${y(score)}H${width}` }),
        text([left - 5, y(score) + 3], score.toFixed(1), "end"),
      ]),
      text([left, height - 2], "0", "middle"),
      text([(left + width) / 2, height - 2], "labelled images", "middle"),
      text([x(most) + right / 2, height - 2], most.toLocaleString("en"), "end"),
      shape("polyline", { points: line.join(" ") }),
      ...rounds.map(point),
    ),
  ];
}
