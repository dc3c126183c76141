// The panel that shows how the outline model is doing. It tells only what the server has reported.

import { $, counted, element, toast } from "./dom.js";
import { request } from "./server.js";

const POLL_MS = 1500;
const WINDOW = 20;

export class Learning {
  wanted = null; // the version that this tab asked to roll back to, until the learner has answered
  #steers = 0; // it rises as each request to steer begins and ends, which outdates the polls under way

  constructor(onReady) {
    this.onReady = onReady;
    $("pause").onclick = () => this.#steer({ paused: !(this.status.paused || this.status.error) });
    $("versions").onchange = ({ target }) => {
      const version = Number(target.value);
      target.value = "";
      target.blur();
      return this.#steer({ version });
    };
  }

  async start() {
    this.#show(await request("GET", "learning"));
    this.#poll();
  }

  async #poll() {
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      const steers = this.#steers;
      const [{ value: status }] = await Promise.allSettled([request("GET", "learning", {}, 10)]);
      if (steers !== this.#steers) continue;
      if (status) this.#show(status);
      else $("proposer").textContent = "Nothing is known of learning while the server does not answer.";
    }
  }

  async #steer(fields) {
    this.#steers += 1;
    const status = await request("POST", "learning", fields).finally(() => (this.#steers += 1));
    this.wanted = fields.version ?? this.wanted;
    this.#show(status);
  }

  #show(status) {
    const before = this.status?.proposer ?? status.proposer;
    this.status = status;
    if (this.wanted !== null && status.going_back === null) {
      toast(rollbackOutcome(status, this.wanted), 12);
      this.wanted = null;
    } else if (before !== status.proposer) {
      if (status.proposer === "model") this.onReady();
      else toast(whoProposes(status), 12);
    }
    $("learned").textContent = `${counted(status.objects, "object")} learned`;
    $("proposer").textContent = [whoProposes(status), trialResult(status), state(status)].filter(Boolean).join(" ");
    $("pause").textContent = status.error ? "Restart" : status.paused ? "Resume" : "Pause";
    $("pause").disabled = status.going_back !== null;
    plot("iou", status.history.map((each) => each.iou).filter((each) => each !== null), 2);
    plot("edits", status.history.map((each) => each.edits ?? 0), 1);
    if (document.activeElement === $("versions")) return;
    const others = status.versions.filter((each) => each.version !== status.version).reverse();
    $("versions").replaceChildren(
      element("option", { value: "", textContent: "Roll back…", hidden: true }),
      ...others.map((each) => element("option", { value: each.version, textContent: versionName(each) })),
    );
    $("versions").disabled = !others.length || status.going_back !== null;
  }
}

function versionName({ version, objects, ready }) {
  return (version ? `to ${counted(objects, "object")} (v${version})` : "to the start") + (ready ? "" : ", cannot propose");
}

function rollbackOutcome(status, wanted) {
  if (status.version !== wanted) return `The model was not rolled back. ${status.error ?? status.went_back?.failure ?? ""}`;
  const who = status.proposer === "model" ? "" : ` That version cannot propose polygons. ${whoProposes(status)}`;
  return `Rolled back.${who} Learning is paused until you resume it.`;
}

function whoProposes({ proposer, sam }) {
  if (proposer === "model") return "Your model proposes the polygons.";
  if (proposer === "sam") return `SAM ${sam === "loading" ? "is loading, and will propose" : "proposes"} until your model does as well.`;
  return `${sam === "failed" ? "SAM could not be loaded. " : ""}Draw by hand until your model is ready.`;
}

function trialResult({ proposer, trial }) {
  if (proposer === "model" || !trial?.objects) return "";
  if (trial.objects < trial.of) return `It has been tried on ${trial.objects} of ${trial.of} objects.`;
  const needed = Math.round(100 * trial.needed);
  const own = Math.min(Math.round(100 * trial.own), needed - 1); // rounding must not make it look good enough
  return `It is at IoU ${(own / 100).toFixed(2)}, and needs ${(needed / 100).toFixed(2)}.`;
}

function state(status) {
  if (status.error) return `Learning has stopped; your labels are still saved. ${status.error}`;
  if (status.going_back !== null) return "Rolling back…";
  if (status.paused) return "Paused.";
  if (status.starting) return "Learning is starting…";
  if (status.busy) return "Learning now.";
  if (status.needs_objects) return "It needs more accepted objects.";
  return status.held_back ? "Its newest weights did worse, and are not used." : "Up to date.";
}

// Plots the running mean over the accepted objects.
function plot(name, values, digits) {
  const means = values.map((_, end) => {
    const last = values.slice(Math.max(0, end + 1 - WINDOW), end + 1);
    return last.reduce((a, b) => a + b) / last.length;
  });
  const [low, high] = [Math.min(...means), Math.max(...means)];
  const y = (value) => (high - low > 1e-9 ? 35 - (30 * (value - low)) / (high - low) : 20);
  $(`${name}-now`).textContent = means.at(-1)?.toFixed(digits) ?? "–";
  $(`${name}-line`).setAttribute("points", means.map((each, at) => `${(200 * at) / (means.length - 1 || 1)},${y(each)}`).join(" "));
}
