// The panel that shows how the model is doing. Its polling also notices when the server comes and goes.

import { $, counted, element, toast } from "./dom.js";
import { request } from "./server.js";

const POLL_MS = 1500;
const WINDOW = 20;

export class Learning {
  constructor(onReady) {
    this.onReady = onReady;
    $("pause").onclick = () => this.#steer({ paused: !this.status.paused });
    $("versions").onchange = async ({ target }) => {
      const version = Number(target.value);
      target.value = "";
      target.blur();
      await this.#steer({ version });
      toast("Rolled back. Learning is paused until you resume it.");
    };
  }

  async start() {
    this.#show(await request("GET", "learning"));
    setInterval(async () => {
      const [answer] = await Promise.allSettled([request("GET", "learning", {}, 10)]); // a failure shows as the lost connection
      if (answer.value) this.#show(answer.value);
    }, POLL_MS);
  }

  async #steer(fields) { this.#show(await request("POST", "learning", fields)); }

  #show(status) {
    if (this.status && this.status.proposer !== "model" && status.proposer === "model") this.onReady();
    this.status = status;
    $("learned").textContent = `${counted(status.objects, "object")} learned`;
    $("proposer").textContent = summary(status);
    $("pause").textContent = status.paused ? "Resume" : "Pause";
    plot("iou", status.history.map((each) => each.iou).filter((each) => each !== null), 2);
    plot("edits", status.history.map((each) => each.edits ?? 0), 1);
    if (document.activeElement === $("versions")) return;
    const others = status.versions.filter((each) => each.version !== status.version).reverse();
    const label = ({ version, objects }) => (version ? `to ${counted(objects, "object")} (v${version})` : "to the start");
    $("versions").replaceChildren(
      element("option", { value: "", textContent: "Roll back…", hidden: true }),
      ...others.map((each) => element("option", { value: each.version, textContent: label(each) })),
    );
    $("versions").disabled = !others.length;
  }
}

function summary({ error, paused, busy, proposer, trial, held_back: isHeldBack }) {
  if (error) return `Learning has stopped; your labels are still saved. ${error}`;
  const idle = isHeldBack ? "Its newest weights did worse, and are not used." : "Up to date.";
  const state = paused ? "Paused." : busy ? "Learning now." : idle;
  if (proposer === "model") return `Your model proposes the polygons. ${state}`;
  const who = proposer === "sam" ? "SAM proposes until your model does as well." : "Draw by hand until your model is ready.";
  const isTried = trial && trial.objects === trial.of;
  return `${who} ${isTried ? `It is at IoU ${trial.own.toFixed(2)} of ${trial.needed.toFixed(2)}.` : ""} ${state}`;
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
