"""Generated scenes of plain shapes, for demos and tests that download nothing."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageDraw

from foveal.base.files import replacing
from foveal.datasets.export import Entry
from foveal.datasets.formats.coco_writer import annotation_of, write_coco
from foveal.labels import masks, polygons
from foveal.labels.labels import Object

SHAPES = ("circle", "triangle", "square", "star")
# The distance of each corner from the centre, at even angles.
_CORNERS = {"circle": [0.85] * 32, "triangle": [1.1] * 3, "square": [1.0] * 4, "star": [1.1, 0.5] * 5}
VESSELS = ("ship", "barge", "raft")
# Each one's length over its width, and the share of that length which its bow takes.
_HULLS = {"ship": (3.6, 0.25), "barge": (2.6, 0.0), "raft": (1.0, 0.0)}
_MOORINGS = 5
"""So many groups of vessels are tried in a harbour. Those that would touch another are left out."""

Scene = tuple[Image.Image, list[Object]]


def draw_scene(
    generator: np.random.Generator, side: int, shapes: Sequence[str], radii: tuple[float, float]
) -> tuple[Image.Image, list[np.ndarray]]:
    """An image, and the visible mask [side, side] of each shape. `radii` are shares of the side."""
    image = _ground(generator, side)
    owners = Image.new("L", (side, side))
    for number, shape in enumerate(shapes, start=1):
        radius = generator.uniform(*radii) * side
        centre = generator.uniform(radius, side - radius, 2)
        reaches = np.array(_CORNERS[shape]) * radius
        angles = np.linspace(0, 2 * np.pi, len(reaches), endpoint=False) + generator.uniform(0, 2 * np.pi)
        corners = (centre + reaches[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)).ravel().tolist()
        ImageDraw.Draw(image).polygon(corners, fill=tuple(generator.integers(110, 256, 3).tolist()))
        ImageDraw.Draw(owners).polygon(corners, fill=number)
    visible = [np.asarray(owners) == number for number in range(1, len(shapes) + 1)]
    return _noisy(generator, image), visible


def _ground(generator: np.random.Generator, side: int) -> Image.Image:
    blotches = Image.fromarray(generator.integers(0, 110, (4, 4, 3), dtype=np.uint8))
    return blotches.resize((side, side), Image.Resampling.BICUBIC)


def _noisy(generator: np.random.Generator, image: Image.Image) -> Image.Image:
    noisy = np.asarray(image) + generator.normal(0, 6, (image.height, image.width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def write_scenes(folder: Path, images: int = 400, side: int = 96) -> None:
    """Write scenes of two to four shapes with COCO labels. About an eighth of them are the val split."""
    write_drawn(folder, images, side, _categories(SHAPES), _shapes)


def write_harbours(folder: Path, images: int = 400, side: int = 96) -> None:
    """As `write_scenes`, but with vessels that lie side by side at any angle, and their rotated boxes."""
    write_drawn(folder, images, side, _categories(VESSELS), _harbour)


def _shapes(generator: np.random.Generator, side: int) -> Scene:
    kinds = generator.integers(len(SHAPES), size=generator.integers(2, 5)).tolist()
    image, visible = draw_scene(generator, side, [SHAPES[kind] for kind in kinds], radii=(0.13, 0.24))
    shown = [Object.of_rle(kind, masks.encode(mask)) for kind, mask in zip(kinds, visible, strict=True)]
    return image, [each for each in shown if masks.area(each.rle)]


def _harbour(generator: np.random.Generator, side: int) -> Scene:
    image, objects = _ground(generator, side), list[Object]()
    for _ in range(_MOORINGS):
        centre, angle = generator.uniform(0.25, 0.75, 2) * side, generator.uniform(0, 2 * np.pi)
        kind = int(generator.integers(len(VESSELS)))
        elongation, bow = _HULLS[VESSELS[kind]]
        x, y = generator.uniform(0.09, 0.13) * side * elongation ** np.array([0.5, -0.5])
        shoulder = x * (1 - 2 * bow)
        hull = np.array([(-x, -y), (shoulder, -y), (x, 0), (shoulder, y), (-x, y)])
        for berth in range(generator.integers(1, 4)):
            outline, corners = (
                polygons.turned(each + np.array([0, 2.5 * y * berth]), angle) + centre
                for each in (hull, polygons.rectangle(hull[0], -hull[0]))
            )
            is_free = not any(shapely.intersects(*shapely.polygons([corners, each.corners])) for each in objects)
            if is_free and np.array_equal(corners, corners.clip(0, side)):
                colour = tuple(generator.integers(110, 256, 3).tolist())
                ImageDraw.Draw(image).polygon(outline.ravel().tolist(), fill=colour)
                objects.append(Object(kind, polygons.extent(corners).ravel(), corners))
    return _noisy(generator, image), objects


def _categories(names: Sequence[str]) -> list[Entry]:
    return [{"id": number, "name": name} for number, name in enumerate(names, start=1)]


def write_drawn(
    folder: Path,
    images: int,
    side: int,
    categories: list[Entry],
    draw: Callable[[np.random.Generator, int], Scene],
    kind: str = "instances",
) -> None:
    """Write the scenes that `draw` gives, with COCO files of this `kind`. The categories' ids count from 1."""
    generator = np.random.default_rng(0)
    held_out = images // 8 + 1
    for split, count in (("train", images - held_out), ("val", held_out)):
        (folder / "images" / split).mkdir(parents=True, exist_ok=True)
        scenes = []
        for number in range(count):
            image, objects = draw(generator, side)
            name = f"{split}-{number:04d}.png"
            image.save(folder / "images" / split / name)
            annotations = [annotation_of(each, each.class_id + 1) for each in objects]
            scenes.append(({"id": number, "file_name": name, "width": side, "height": side}, annotations))
        with replacing(folder / "annotations" / f"{kind}_{split}.json") as file:
            write_coco(file, categories, scenes)


def write_class_folders(folder: Path, images: int = 2400, side: int = 48) -> None:
    """Write images of one shape each, in a folder for each split and class."""
    generator = np.random.default_rng(0)
    for number in range(images):
        shape = SHAPES[number % len(SHAPES)]
        image, _ = draw_scene(generator, side, [shape], radii=(0.28, 0.42))
        path = folder / ("val" if number // len(SHAPES) % 5 == 0 else "train") / shape / f"{number:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
