// Requests to the server, and whether it is there.

export class Refused extends Error {
  constructor(status, body) {
    super(body.error);
    Object.assign(this, { status, body });
  }
}

export const link = Object.assign(new EventTarget(), { isUp: true });

function noteLink(isUp) {
  if (link.isUp === isUp) return;
  link.isUp = isUp;
  link.dispatchEvent(new Event("change"));
}

export const address = (route, query) => `/api/${route}?${new URLSearchParams(query)}`;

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
    noteLink(false);
    throw new Error("The server is not answering.", { cause });
  }
  noteLink(true);
  const isJson = response.headers.get("Content-Type") === "application/json";
  const body = isJson ? JSON.parse(text) : { error: `The server failed: ${text}` };
  if (!response.ok) throw new Refused(response.status, body);
  return body;
}
