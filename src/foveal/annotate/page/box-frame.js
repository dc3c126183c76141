// A box's own frame. A place is {box, angle}: [x, y, width, height], turned clockwise about its centre by so many degrees.
// A grip says, for the box's own x and y, whether it holds the low edge (0), the high edge (1), or neither (null).

import { boxAround, cornersOf, minus, plus, shiftWithin } from "./geometry.js";

export const INSIDE = [null, null];
const CURSORS = ["ew-resize", "nwse-resize", "ns-resize", "nesw-resize"];

export const isCorner = (grip) => !grip.includes(null);

export function turned([x, y], degrees = 0) {
  const [cos, sin] = [Math.cos, Math.sin].map((each) => each((degrees * Math.PI) / 180));
  return [x * cos - y * sin, x * sin + y * cos];
}

export const directionOf = ([x, y]) => (Math.atan2(y, x) * 180) / Math.PI;

// The same angle, above -180 and up to 180.
export const wrapped = (degrees) => degrees - 360 * Math.ceil((degrees - 180) / 360);

export const centreOf = ([x, y, width, height]) => [x + width / 2, y + height / 2];

const centred = ([x, y], [width, height]) => [x - width / 2, y - height / 2, width, height];

const about = (centre, point, degrees) => (degrees ? plus(centre, turned(minus(point, centre), degrees)) : point);

// The point of the image that is at these shares of the box's width and height.
export const spotOf = ({ box, angle }, shares) => about(centreOf(box), shares.map((each, axis) => box[axis] + each * box[axis + 2]), angle);

export const ringOf = (place) => cornersOf([0, 0, 1, 1]).map((shares) => spotOf(place, shares));

// Finds how a point holds a box, if it does. A small box keeps its middle for moving.
export function gripOn({ box, angle = 0 }, point, reach) {
  const offsets = minus(about(centreOf(box), point, -angle), box);
  if (offsets.some((each, axis) => each < -reach || each > box[axis + 2] + reach)) return null;
  return offsets.map((each, axis) => {
    const inward = Math.min(reach, box[axis + 2] / 3);
    return each < inward ? 0 : each > box[axis + 2] - inward ? 1 : null;
  });
}

export function cursorFor(grip, angle = 0) {
  if (grip.every((each) => each === null)) return "move";
  const outward = directionOf(grip.map((each) => (each ?? 0.5) - 0.5)) + angle;
  return CURSORS.at(Math.round(outward / 45) % CURSORS.length);
}

// An upright box stays in an image of `size`. Of a turned one the centre does, since its object may touch the edge.
export function moved({ box, angle }, by, size) {
  return [...plus(box.slice(0, 2), shiftWithin(angle ? [centreOf(box)] : cornersOf(box), by, size)), ...box.slice(2)];
}

// The edges that the grip does not hold stay where they are in the image.
export function resized({ box, angle = 0 }, grip, by, size) {
  const [low, , high] = cornersOf(box);
  const own = turned(by, -angle);
  const within = (value, axis) => (angle ? value : Math.min(size[axis], Math.max(0, value)));
  const dragged = (corner, side) => corner.map((each, axis) => (grip[axis] === side ? within(each + own[axis], axis) : each));
  const upright = boxAround([low, high].map(dragged));
  return centred(about(centreOf(box), centreOf(upright), angle), upright.slice(2));
}

// The place that has one side from `start` to `end`, and the opposite side through `far`.
export function alongSide(start, end, far) {
  const angle = directionOf(minus(end, start));
  const [[length], [, width]] = [end, far].map((each) => turned(minus(each, start), -angle));
  return { box: centred(plus(start, turned([length / 2, width / 2], angle)), [length, Math.abs(width)]), angle };
}
