"""Generated images whose classes differ by side."""

import numpy as np
from PIL import Image, ImageDraw

ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.6), (1, 0), (0.2, 0.6), (0.2, 0.2), (-1, 0.2)])


def noise(generator, side):
    return Image.fromarray(generator.normal(generator.uniform(60, 110), 12, (side, side, 3)).clip(0, 255).astype("u1"))


def arrow_points(generator, direction, centre, radius):
    """`direction` is an angle in degrees, from which the arrow strays a little."""
    angle = np.radians(direction + generator.uniform(-15, 15))
    turned = ARROW @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    return [tuple(point) for point in turned * radius + centre]


def arrow(generator, direction, side=48):
    image = noise(generator, side)
    points = arrow_points(
        generator, direction, generator.uniform(0.3, 0.7, 2) * side, generator.uniform(0.2, 0.3) * side
    )
    ImageDraw.Draw(image).polygon(points, tuple(generator.integers(170, 256, 3)))
    return image


def write_arrows(root, directions, count=24):
    """Class folders, from a direction for each name."""
    generator = np.random.default_rng(0)
    for name, direction in directions.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            arrow(generator, direction).save(root / name / f"{number}.png")
    return root


def lungs(generator, labels, side=64):
    """Two ellipses that look alike, and their mask with the values of `labels`, left first."""
    image, mask = noise(generator, side), Image.new("L", (side, side))
    shift, grey = generator.uniform(-0.05, 0.05, 2), int(generator.integers(170, 230))
    for x, label in zip((0.28, 0.72), labels, strict=True):
        centre, radii = np.add(shift, (x, 0.5)), generator.uniform((0.11, 0.25), (0.16, 0.35))
        box = (np.concatenate([centre - radii, centre + radii]) * side).tolist()
        ImageDraw.Draw(image).ellipse(box, (grey,) * 3)
        ImageDraw.Draw(mask).ellipse(box, label)
    return image, mask


def arrow_pair(generator, labels, side=64):
    """A left and a right arrow, one above the other in either order, and their mask."""
    image, mask = noise(generator, side), Image.new("L", (side, side))
    radius, colour = generator.uniform(0.2, 0.28) * side, tuple(generator.integers(170, 256, 3))
    for direction, y, label in zip((180, 0), generator.permutation([0.25, 0.75]), labels, strict=True):
        points = arrow_points(generator, direction, np.array([generator.uniform(0.3, 0.7), y]) * side, radius)
        ImageDraw.Draw(image).polygon(points, colour)
        ImageDraw.Draw(mask).polygon(points, label)
    return image, mask


def write_masks(root, draw, labels, count=30):
    generator = np.random.default_rng(0)
    for number in range(count):
        for kind, picture in zip(("images", "masks"), draw(generator, labels), strict=True):
            (root / kind).mkdir(parents=True, exist_ok=True)
            picture.save(root / kind / f"{number}.png")
    (root / "classes.txt").write_text("".join(f"{name}\n" for name in ["ground", "one", "two"][: max(labels) + 1]))
    return root
