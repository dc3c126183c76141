// Requests to the server, and whether it is there.

const OTHER_PROJECT = 412;

export class Refused extends Error {
  constructor(status, body) {
    super(body.error);
    Object.assign(this, { status, body });
  }
}

// Every request names the `project`, so a server that has come to keep other labels refuses it.
// `fault` says why the project cannot be reached, while it cannot.
export const link = Object.assign(new EventTarget(), { project: null, fault: null });

function noteLink(fault) {
  if (link.fault === fault) return;
  link.fault = fault;
  link.dispatchEvent(new Event("change"));
}

// Whether the same request may be taken later: once the server is back, or its disk is.
export const isPassing = (error) => !(error instanceof Refused) || [401, OTHER_PROJECT, 503].includes(error.status);

export const address = (route, query) => `/api/${route}?${new URLSearchParams({ ...query, ...(link.project && { project: link.project }) })}`;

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
    noteLink("The server is not answering.");
    throw new Error(link.fault, { cause });
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  const body = isJson ? JSON.parse(text) : { error: `The server failed: ${text}` };
  noteLink(response.status === OTHER_PROJECT ? body.error : null);
  if (!response.ok) throw new Refused(response.status, body);
  return body;
}
