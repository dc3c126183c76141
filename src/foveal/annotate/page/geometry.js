// Points are [x, y] in the image's pixels, and a ring is a list of them.

export const MOST_FIXED = 100; // the most vertices placed by hand that a redraw goes through

export const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

export const plus = (a, b) => [a[0] + b[0], a[1] + b[1]];

export const minus = (a, b) => [a[0] - b[0], a[1] - b[1]];

export const rounded = (numbers) => numbers.map((each) => Math.round(each * 100) / 100);

export const equal = (a, b) => a[0] === b[0] && a[1] === b[1];

export function boxAround(points) {
  const [low, high] = [Math.min, Math.max].map((pick) => points.reduce((a, b) => [pick(a[0], b[0]), pick(a[1], b[1])]));
  return [...low, high[0] - low[0], high[1] - low[1]];
}

export const cornersOf = ([x, y, width, height]) => [[x, y], [x + width, y], [x + width, y + height], [x, y + height]];

// Returns as much of the move `by` as takes no point past the edge of an image of `size`.
export function shiftWithin(points, by, size) {
  const box = boxAround(points);
  const room = (axis) => [Math.min(0, -box[axis]), Math.max(0, size[axis] - box[axis] - box[axis + 2])];
  return by.map((each, axis) => Math.min(room(axis)[1], Math.max(room(axis)[0], each)));
}

const edgesOf = (ring) => ring.map((start, at) => [start, ring[(at + 1) % ring.length]]);

export const area = (ring) => Math.abs(edgesOf(ring).reduce((sum, [a, b]) => sum + a[0] * b[1] - a[1] * b[0], 0)) / 2;

export function contains(ring, [x, y]) {
  const crosses = ([a, b]) => a[1] > y !== b[1] > y && x < a[0] + ((y - a[1]) * (b[0] - a[0])) / (b[1] - a[1]);
  return edgesOf(ring).filter(crosses).length % 2 === 1;
}

function nearestOn([a, b], point) {
  const along = [b[0] - a[0], b[1] - a[1]];
  const share = ((point[0] - a[0]) * along[0] + (point[1] - a[1]) * along[1]) / (along[0] ** 2 + along[1] ** 2 || 1);
  return [0, 1].map((axis) => a[axis] + Math.min(1, Math.max(0, share)) * along[axis]);
}

// Finds the vertex within `reach` of a point, or else the place on an edge that is: {part, at, point, isEdge}.
export function handleNear(parts, point, reach) {
  for (const isEdge of [false, true]) {
    let best = null;
    parts.forEach((ring, part) => edgesOf(ring).forEach((edge, at) => {
      const spot = isEdge ? nearestOn(edge, point) : edge[0];
      const gap = distance(spot, point);
      if (gap < (best?.gap ?? reach * (isEdge ? 0.7 : 1))) best = { part, at, point: spot, isEdge, gap };
    }));
    if (best) return best;
  }
  return null;
}

// The shapes that a class map is painted with. See `ClassMap.painted`.

// Where the ring's edges cross the vertical line at `x`, from the top down.
function crossings(ring, x) {
  const crossing = edgesOf(ring).filter(([a, b]) => a[0] > x !== b[0] > x);
  return crossing.map(([a, b]) => a[1] + ((x - a[0]) * (b[1] - a[1])) / (b[0] - a[0])).sort((a, b) => a - b);
}

export function polygonShape(ring) {
  const [left, , width] = boxAround(ring);
  const spansAt = (x) => crossings(ring, x).flatMap((top, at, all) => (at % 2 ? [] : [[top, all[at + 1]]]));
  return { left, right: left + width, spansAt };
}

// The points within `radius` of the line from `a` to `b`: a disc at each end, and the band between them.
export function strokeShape(a, b, radius) {
  const across = [b[1] - a[1], a[0] - b[0]].map((each) => (each * radius) / (distance(a, b) || 1));
  const band = [[a, 1], [b, 1], [b, -1], [a, -1]].map(([end, side]) => end.map((each, axis) => each + side * across[axis]));
  function spansAt(x) {
    const chord = ([u, v]) => (Math.abs(x - u) > radius ? [] : [-1, 1].map((side) => v + side * Math.sqrt(radius ** 2 - (x - u) ** 2)));
    const ends = [...chord(a), ...chord(b), ...crossings(band, x)];
    return ends.length ? [[Math.min(...ends), Math.max(...ends)]] : [];
  }
  return { left: Math.min(a[0], b[0]) - radius, right: Math.max(a[0], b[0]) + radius, spansAt };
}
