"""Rotated rectangles, and their IoU by clipping in plain loops, which shares no code with foveal's."""

import math

import numpy as np

AWKWARD_DEGREES = [0, 45, -45, 44.9, 45.1, 90, -90, 89.9, -89.9, 90.1, 180]
"""Where one way or another to write an angle has a seam."""


def rectangle(x, y, width, height, degrees):
    """Its corners [4, 2], clockwise on the screen."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(a * width / 2, b * height / 2) for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return np.array([(x + a * cos - b * sin, y + a * sin + b * cos) for a, b in offsets])


def random_rows(generator, count, spread):
    """[count, 5] of arguments for `rectangle`. A third are squares, and half lie at an awkward angle."""
    sides = np.exp(generator.uniform(2, 5, (count, 2)))
    sides[::3, 1] = sides[::3, 0]
    awkward, plain = generator.choice(AWKWARD_DEGREES, count), generator.uniform(-180, 180, count)
    degrees = np.where(generator.random(count) < 0.5, awkward, plain)
    return np.column_stack([200 + generator.uniform(0, spread, (count, 2)), sides, degrees])


def as_turned(rows):
    """Those arguments as the network writes a box."""
    return np.column_stack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2, np.radians(rows[:, 4])])


def edges(polygon):
    return zip(polygon, [*polygon[1:], *polygon[:1]], strict=True)


def area(polygon):
    """It is positive if the polygon runs clockwise on the screen."""
    return sum(a[0] * b[1] - a[1] * b[0] for a, b in edges(polygon)) / 2


def shared(one, other):
    """The vertices of what two convex polygons share, by Sutherland and Hodgman's clipping."""
    polygon = list(one)
    for start, end in edges(other if area(other) > 0 else other[::-1]):
        depths, kept = [area([start, end, point]) for point in polygon], []
        for (a, here), (b, there) in edges(list(zip(polygon, depths, strict=True))):
            kept += [a] * bool(here >= 0)
            if here * there < 0:
                kept.append(a + (b - a) * here / (here - there))
        polygon = kept
    return polygon


def iou(one, other, is_crowd=False):
    both = abs(area(shared(one, other)))
    return both / (abs(area(one)) + (0 if is_crowd else abs(area(other)) - both))


def assert_tidy(corners, tolerance=0.03):
    """True rectangles, clockwise from the corner that is the top left once they are turned back by up to 45°."""
    for each in corners:
        (x, y), diagonals = each[1] - each[0], np.linalg.norm(each[:2] - each[2:], axis=1)
        assert np.abs(each[0] + each[2] - each[1] - each[3]).max() < tolerance > abs(diagonals[0] - diagonals[1])
        assert area(each) > 0 and abs(y) <= x + tolerance
