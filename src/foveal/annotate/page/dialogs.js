// The dialogs that concern the whole project: its task, and exports.

import { $, counted, element } from "./dom.js";
import { request } from "./server.js";

const SHOWN_FOLDERS = 6;
const TASK_NAMES = { classify: "Image classes", detect: "Boxes", keypoints: "Keypoints", instances: "Polygons", segment: "Masks" };

// The page is built for one task, so it starts again when the task changes, here or in another tab.
// In a new project it resolves once the user has kept the task that the page was opened with.
export async function mountTaskDialog({ task, is_new: isNew, folder_classes: folders = [] }, store) {
  $("folders").hidden = !folders.length;
  $("folder-names").textContent = folders.slice(0, SHOWN_FOLDERS).join(", ") + (folders.length > SHOWN_FOLDERS ? ", …" : "");
  $("task-open").firstChild.textContent = `${TASK_NAMES[task]} `;
  $("task-open").onclick = () => {
    $("task-error").textContent = "";
    $("tasks").showModal();
  };
  for (const card of $("task-cards").children) {
    card.ariaPressed = !isNew && card.value === task;
    card.onclick = async () => {
      try {
        if (store.unsaved.length) throw new Error("Some edits are not saved yet. Try again when they are.");
        const takesFolders = card.value === "classify" && folders.length > 0 && $("take-folders").checked;
        await request("PUT", "task", { task: card.value, import_folders: takesFolders }, 3600);
        if (card.value !== task) return location.reload();
        card.ariaPressed = true;
        $("tasks").close();
      } catch (error) {
        $("task-error").textContent = error.message;
      }
    };
  }
  store.addEventListener("polled", ({ detail }) => detail.task !== task && !store.unsaved.length && location.reload());
  if (!isNew) return;
  $("tasks").showModal();
  await new Promise((resolve) => ($("tasks").onclose = resolve));
}

export function mountExportDialog({ task, labels, formats }, store) {
  $("format").replaceChildren(...formats.map(({ id, name }) => element("option", { value: id }, name)));
  $("train-command").textContent = `foveal train ${task} '${labels.replaceAll("'", "'\\''")}' --out RUN`;
  $("export-open").onclick = () => {
    if (!$("export-go").disabled) $("export-result").textContent = "";
    $("export").showModal();
  };
  $("export-go").onclick = async () => {
    $("export-go").disabled = true;
    $("export-result").textContent = "Exporting…";
    try {
      if (store.unsaved.some((each) => !each.isRefused)) throw new Error("Some edits are not saved yet. Try again when they are.");
      const fields = { format: $("format").value, unfinished: $("unfinished").checked };
      const { folder, images, notes } = await request("POST", "export", fields, 3600);
      const unsaved = store.unsaved.map(({ name }) => `The last edits of ${name} could not be saved, and are not in it.`);
      $("export-result").textContent = [`Wrote ${counted(images, "image")} to ${folder}`, ...notes, ...unsaved].join("\n");
    } catch (error) {
      $("export-result").textContent = error.message;
    }
    $("export-go").disabled = false;
  };
}
