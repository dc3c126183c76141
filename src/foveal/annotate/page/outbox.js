// The way from edits to the server. Saves that are made in the same moment travel in one request.

import { isTransient, Refused, request } from "./server.js";

export const RETRY_MS = 1000;
const MOST_SAVES = 200; // in one request, which holds the store's lock while it is written
const SECONDS = 15;

export class Outbox {
  #letters = [];
  #nextTry = null;

  // Resolves to the new `revision`, and fails as PUT /api/labels does.
  put(save) {
    return new Promise((resolve, reject) => {
      if (this.#letters.push({ save, resolve, reject }) === 1) setTimeout(() => this.#post());
    });
  }

  // All who wait to try again do so together, and so share a request again.
  nextTry() {
    return (this.#nextTry ??= new Promise((resolve) => setTimeout(resolve, RETRY_MS)).then(() => (this.#nextTry = null)));
  }

  #post() {
    let batch = new Map();
    for (const letter of this.#letters.splice(0)) {
      if (batch.size === MOST_SAVES || batch.has(letter.save.name)) { // closed tabs may have left two saves of an image
        sendTogether([...batch.values()]);
        batch = new Map();
      }
      batch.set(letter.save.name, letter);
    }
    sendTogether([...batch.values()]);
  }
}

const sendAlone = ({ save, resolve, reject }) => request("PUT", "labels", save, SECONDS).then(resolve, reject);

async function sendTogether(letters) {
  if (letters.length === 1) return sendAlone(letters[0]);
  try {
    const { results } = await request("PUT", "labels/many", { saves: letters.map((each) => each.save) }, SECONDS);
    for (const { save, resolve, reject } of letters) {
      const result = results[save.name];
      if (result.conflict) reject(new Refused(409, result.conflict));
      else if (result.error) reject(new Refused(400, result));
      else resolve(result);
    }
  } catch (error) { // one save that is refused must not hold back the others
    letters.forEach(isTransient(error) ? ({ reject }) => reject(error) : sendAlone);
  }
}
