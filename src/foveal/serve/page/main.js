// Sends an image to /predict and shows the answer. The server draws it, so formats that no browser opens show too.
// Users' text enters the page only as a text node, never as markup.

const byId = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const MOST_ROWS = 200;

let file = null;
let request = new AbortController();

function node(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function withSwatch(name, colour) {
  const swatch = node("i");
  swatch.style.background = colour;
  return node("span", swatch, name);
}

// The header and the rows of the table that sums up an answer.
function summary({ probabilities, areas, legend, objects, width, height }) {
  const largestFirst = (values) => Object.entries(values).sort((one, other) => other[1] - one[1]);
  if (probabilities) {
    return [["class", "probability"], ...largestFirst(probabilities).map(([name, share]) => [name, percent(share)])];
  }
  if (areas) {
    const share = (pixels) => percent(pixels / width / height);
    const row = ([name, pixels]) => [withSwatch(name, legend[name]), pixels.toLocaleString("en"), share(pixels)];
    return [["class", "pixels", "share"], ...largestFirst(areas).filter(([, pixels]) => pixels).map(row)];
  }
  if (!objects.length) return [["No object was found."]];
  if (objects[0].vertices) return [["box", "vertices"], ...objects.map((each, at) => [at + 1, each.vertices.length])];
  const row = ({ label, score, bbox }) => [label, score.toFixed(2), bbox.map(Math.round).join(", ")];
  return [["class", "score", "x, y, width, height"], ...objects.map(row)];
}

// With no answer, it clears the last one.
function show(answer, picture) {
  const canvas = byId("overlay");
  canvas.hidden = byId("raw").hidden = !answer;
  byId("invitation").hidden = Boolean(answer);
  const rows = answer ? summary(answer).slice(0, MOST_ROWS + 1) : [];
  const cells = (row, at) => row.map((cell) => node(at ? "td" : "th", cell));
  byId("result").replaceChildren(...rows.map((row, at) => node("tr", ...cells(row, at))));
  if (!answer) return;
  byId("json").textContent = JSON.stringify(answer, null, 1);
  [canvas.width, canvas.height] = [picture.width, picture.height];
  canvas.getContext("2d").drawImage(picture, 0, 0);
}

function query() {
  const parameters = new URLSearchParams({ draw: true });
  for (const { name, value } of byId("options").querySelectorAll("input")) {
    for (const each of value.split(";")) if (each.trim()) parameters.append(name, each.trim());
  }
  return parameters;
}

async function predict(chosen) {
  if (!chosen) return;
  file = chosen;
  request.abort();
  const { signal } = (request = new AbortController());
  const start = performance.now();
  document.body.ariaBusy = "true";
  let [answer, picture, problem] = [null, null, ""];
  try {
    const response = await fetch(`/predict?${query()}`, { method: "POST", body: file, signal });
    const { error, overlay, ...result } = await response.json();
    problem = error ?? result.warnings?.join(" ") ?? "";
    if (result.unfamiliar) problem = `This image is unlike those that the model learnt from. ${problem}`;
    if (response.ok) {
      picture = await createImageBitmap(new Blob([Uint8Array.from(atob(overlay), (letter) => letter.charCodeAt(0))]));
      answer = result;
    }
  } catch (error) {
    problem = `The server did not answer: ${error.message}`;
  }
  if (signal.aborted) return;
  show(answer, picture);
  const count = answer?.objects ? `, ${answer.objects.length} found` : "";
  byId("status").textContent = `${file.name}: ${Math.round(performance.now() - start)} ms${count}`;
  byId("problem").textContent = problem;
  document.body.ariaBusy = "false";
}

function field({ name, description, schema }) {
  const input = Object.assign(node("input"), { name, value: schema.default ?? "", onchange: () => predict(file) });
  if (schema.type === "array") input.placeholder = "x,y,width,height; …";
  else Object.assign(input, { type: "number", min: schema.minimum ?? "", max: schema.maximum ?? "" });
  if (schema.type === "number") input.step = 0.05;
  return Object.assign(node("label", name, input), { title: description });
}

byId("file").onchange = ({ target }) => {
  predict(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
addEventListener("paste", (event) => predict(event.clipboardData.files[0]));
for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") predict(event.dataTransfer.files[0]);
  });
}

const [health, api] = await Promise.all(["/health", "/openapi.json"].map(async (url) => (await fetch(url)).json()));
const classes = health.classes.length;
byId("model").textContent = health.task + (classes ? `, ${classes} ${classes === 1 ? "class" : "classes"}` : "");
byId("options").append(...api.paths["/predict"].post.parameters.filter(({ name }) => name !== "draw").map(field));
document.body.dataset.ready = "";
