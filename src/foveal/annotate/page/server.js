// Requests to the server, and whether it is there.

const OTHER_PROJECT = 412;

export class Refused extends Error {
  constructor(status, body) {
    super(body.error);
    Object.assign(this, { status, body });
  }
}

// Every request names the `project`, so a server that has come to keep other labels refuses it.
// `problem` says why the project cannot be reached, while it cannot.
export const connection = Object.assign(new EventTarget(), { project: null, problem: null });

function noteConnection(problem) {
  if (connection.problem === problem) return;
  connection.problem = problem;
  connection.dispatchEvent(new Event("change"));
}

// Whether the same request may be taken later: once the server is back, or its disk is.
export const isTransient = (error) => !(error instanceof Refused) || [401, OTHER_PROJECT, 503].includes(error.status);

export const address = (route, query) => `/api/${route}?${new URLSearchParams({ ...query, ...(connection.project && { project: connection.project }) })}`;

export async function request(method, route, fields = {}, seconds = 120) {
  const options = { method, signal: AbortSignal.timeout(seconds * 1000) };
  if (method !== "GET") {
    Object.assign(options, { body: JSON.stringify(fields), headers: { "Content-Type": "application/json" } });
  }
  let response, text;
  try {
    response = await fetch(address(route, method === "GET" ? fields : {}), options);
    text = await response.text();
  } catch (cause) {
    noteConnection("The server is not answering.");
    throw new Error(connection.problem, { cause });
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  const body = isJson ? JSON.parse(text) : { error: `The server failed: ${text}` };
  noteConnection(response.status === OTHER_PROJECT ? body.error : null);
  if (!response.ok) throw new Refused(response.status, body);
  return body;
}
