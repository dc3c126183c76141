// A class for each pixel, kept as runs down each column, as COCO's RLE is. Painting, saving and merging then cost
// as much as the masks have edges, however many pixels the image has.

import { newId } from "./dom.js";

export const BACKGROUND = -Infinity; // no class has this id

// A column is [end, class, end, class, ...], where `end` is the row after a run. It is never changed in place.
function extend(column, end, value) {
  if (end <= (column.at(-2) ?? 0)) return;
  if (column.at(-1) === value) column[column.length - 2] = end;
  else column.push(end, value);
}

// Gives the column in which each row has `rule(its class in each of the columns)`.
function combine(columns, rule) {
  const places = columns.map(() => 0);
  const combined = [];
  while (places[0] < columns[0].length) {
    const end = Math.min(...columns.map((column, which) => column[places[which]]));
    extend(combined, end, rule(...columns.map((column, which) => column[places[which] + 1])));
    columns.forEach((column, which) => column[places[which]] === end && (places[which] += 2));
  }
  return combined;
}

export class ClassMap {
  constructor(columns, height) { Object.assign(this, { columns, height }); }

  // Reads the objects' masks, of which the later cover the earlier.
  // One of another size than the image is cut, or leaves the rest as background.
  static of(objects, [width, height]) {
    const spans = Array.from({ length: width }, () => []);
    for (const { mask, class: value } of objects) {
      const [rows] = mask.size;
      let position = 0;
      decodeRuns(mask.counts).forEach((length, at) => {
        const end = position + length;
        for (let x = Math.floor(position / rows); at % 2 && x * rows < end; x++) {
          spans[x]?.push([position - x * rows, Math.min(rows, end - x * rows), value]);
        }
        position = end;
      });
    }
    return new ClassMap(spans.map((each) => layered(each, height)), height);
  }

  classAt([x, y]) {
    const column = this.columns[Math.floor(x)] ?? [];
    const run = column.findIndex((end, at) => at % 2 === 0 && end > y);
    return y < 0 || run < 0 ? BACKGROUND : column[run + 1];
  }

  // Gives each pixel whose centre is in `shape` the class `rule(its class)`. A shape has a `left`, a `right`,
  // and `spansAt(x)`: each [top, bottom] in which it meets that vertical line, from the top down.
  painted(shape, rule) {
    const columns = [...this.columns];
    const firstFrom = (edge) => Math.max(0, Math.ceil(edge - 0.5));
    for (let x = firstFrom(shape.left); x < columns.length && x + 0.5 <= shape.right; x++) {
      const cover = columnOf(shape.spansAt(x + 0.5).map((span) => [...span.map(firstFrom), true]), this.height);
      columns[x] = combine([columns[x], cover], (value, covered) => (covered === true ? rule(value) : value));
    }
    return new ClassMap(columns, this.height);
  }

  mapped(rule) { return new ClassMap(this.columns.map((column) => combine([column], rule)), this.height); }

  // Takes over the pixels that changed from `before` to `after`.
  withChanges(before, after) {
    const rule = (own, was, now) => (now === was ? own : now);
    return new ClassMap(this.columns.map((column, x) => combine([column, before.columns[x], after.columns[x]], rule)), this.height);
  }

  // Gives an object for each class that has pixels. One in `known` keeps its place and its other keys.
  toObjects(known) {
    const { columns, height } = this;
    const edges = new Map(known.map((each) => [each.class, []]));
    columns.forEach((column, x) => {
      for (let at = 0; at < column.length; at += 2) {
        const value = column[at + 1];
        if (value === BACKGROUND) continue;
        const own = edges.get(value) ?? edges.set(value, []).get(value);
        const start = x * height + (at ? column[at - 2] : 0);
        if (own.at(-1) === start) own.pop(); // the run goes on from the foot of the column before
        else own.push(start);
        own.push(x * height + column[at]);
      }
    });
    return [...edges].filter(([, own]) => own.length).map(([value, own]) => {
      if (own.at(-1) < columns.length * height) own.push(columns.length * height);
      const mask = { size: [height, columns.length], counts: encodeRuns(own.map((edge, at) => edge - (own[at - 1] ?? 0))) };
      return { ...(known.find((each) => each.class === value) ?? { id: newId(), class: value, accepted: true }), mask };
    });
  }
}

function columnOf(spans, height) {
  const column = [];
  for (const [top, bottom, value] of spans) {
    extend(column, Math.min(top, height), BACKGROUND);
    extend(column, Math.min(bottom, height), value);
  }
  extend(column, height, BACKGROUND);
  return column;
}

function layered(spans, height) {
  const sorted = spans.toSorted((a, b) => a[0] - b[0]);
  if (sorted.every(([top], at) => !at || top >= sorted[at - 1][1])) return columnOf(sorted, height);
  const over = (below, above) => (above === BACKGROUND ? below : above);
  return spans.map((span) => columnOf([span], height)).reduce((below, above) => combine([below, above], over));
}

export const maskArea = (mask) => decodeRuns(mask.counts).reduce((sum, length, at) => sum + (at % 2) * length, 0);

// COCO writes a run's length as signed groups of five bits, lowest first, in which a sixth bit says that more follow.
// From the fourth run on, it writes the difference from the run two places before.
const ZERO = "0".charCodeAt(0);

function decodeRuns(text) {
  const runs = [];
  let [value, place] = [0, 1];
  for (let at = 0; at < text.length; at++) {
    const code = text.charCodeAt(at) - ZERO;
    value += (code & 31) * place;
    place *= 32;
    if (code & 32) continue;
    runs.push(value - (code & 16 ? place : 0) + (runs.length > 2 ? runs.at(-2) : 0));
    [value, place] = [0, 1];
  }
  return runs;
}

function encodeRuns(runs) {
  let text = "";
  runs.forEach((length, at) => {
    for (let rest = length - (at > 2 ? runs[at - 2] : 0), hasMore = true; hasMore; ) {
      const group = rest & 31;
      rest >>= 5;
      hasMore = rest !== (group & 16 ? -1 : 0);
      text += String.fromCharCode(ZERO + group + (hasMore ? 32 : 0));
    }
  });
  return text;
}
