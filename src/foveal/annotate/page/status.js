// The header's word on how many images are done and whether all is saved, and the banner that says why not.

import { $, coalesced, counted, element } from "./dom.js";
import { connection } from "./server.js";

export function mountStatus(store, names) {
  function renderSaving() {
    const { unsaved } = store;
    const failure = unsaved.find((each) => each.failure)?.failure;
    const state = failure ? "failed" : unsaved.length ? "saving" : "saved";
    $("saving").dataset.state = state;
    $("saving").textContent = { failed: "Not saved", saving: "Saving…", saved: "Saved" }[state];
    const cause = connection.problem ?? failure?.message;
    $("offline").hidden = !cause;
    $("give-up").hidden = !unsaved.some((each) => each.isRefused);
    $("offline-text").textContent = `${cause} Your edits are kept in this browser, and are sent as soon as they can be.`;
  }

  function renderTally() {
    const done = names.reduce((sum, name) => sum + Boolean(store.marks.get(name)?.done), 0);
    $("progress").value = done / names.length;
    $("tally").textContent = `${done.toLocaleString("en")} of ${counted(names.length, "image")} done`;
  }

  // Edits that the server will never take, as when their image was deleted, leave as a file.
  $("give-up").onclick = () => {
    const edits = store.unsaved.filter((each) => each.isRefused).map((each) => each.giveUp());
    const href = URL.createObjectURL(new Blob([JSON.stringify(edits)], { type: "application/json" }));
    element("a", { href, download: "unsaved-edits.json" }).click();
  };

  const render = coalesced(() => [renderSaving(), renderTally()]);
  for (const kind of ["change", "marks"]) store.addEventListener(kind, render);
  connection.addEventListener("change", render);
  addEventListener("beforeunload", (event) => store.unsaved.length && event.preventDefault());
  render();
}
