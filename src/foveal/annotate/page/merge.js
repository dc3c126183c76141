// Joining two sets of changes to one image's labels. Objects are never changed in place, and have lasting ids.

import { newId } from "./dom.js";

const canonical = (value) => JSON.stringify(value, (_, each) =>
  each?.constructor === Object ? Object.fromEntries(Object.entries(each).sort(([a], [b]) => (a < b ? -1 : 1))) : each);

export const same = (a, b) => a === b || canonical(a) === canonical(b);

// Where both sides changed an object, both versions stay, and this side's waits to be accepted.
export function merge(base, mine, theirs) {
  const [was, own, other] = [base, mine, theirs].map((side) => new Map(side.objects.map((each) => [each.id, each])));
  const objects = [];
  let clashes = 0;
  for (const id of new Set([...other.keys(), ...own.keys()])) {
    const [before, a, b] = [was.get(id), own.get(id), other.get(id)];
    if (same(a, before) || same(a, b)) objects.push(b);
    else if (same(b, before)) objects.push(a);
    else {
      clashes += 1;
      objects.push(b, a && b ? { ...a, id: newId(), accepted: false } : a);
    }
  }
  const done = mine.done === base.done ? theirs.done : mine.done;
  return { content: { objects: objects.filter(Boolean), done }, clashes };
}
