"""Generated scenes of beetles with five keypoints, for the demo and for tests that download nothing."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from foveal.datasets.formats.coco_writer import skeleton_fields
from foveal.datasets.generated import Scene, draw_scene, write_drawn
from foveal.labels import polygons
from foveal.labels.labels import HIDDEN, VISIBLE, Object, Skeleton

SKELETON = Skeleton(("head", "left_feeler", "right_feeler", "back", "tail"), ((0, 1), (0, 2), (0, 3), (3, 4)))


def write_beetles(folder: Path, images: int = 400, side: int = 96) -> None:
    """Write scenes of one or two beetles with COCO labels. About an eighth of them are the val split."""
    categories = [{"id": 1, "name": "beetle", **skeleton_fields(SKELETON)}]
    write_drawn(folder, images, side, categories, _beetles, kind="keypoints")


def _beetles(generator: np.random.Generator, side: int) -> Scene:
    image, _ = draw_scene(generator, side, [], radii=(0, 0))
    first = generator.uniform(0.25, 0.75, 2)
    is_apart = np.hypot(*(first - 0.5)) > 0.2
    return image, [_draw_beetle(generator, image, side * each) for each in (first, 1 - first)[: 1 + is_apart]]


def _draw_beetle(generator: np.random.Generator, image: Image.Image, centre: np.ndarray) -> Object:
    """It faces along x before it is turned. Now and then a leaf hides its tail."""
    reach, heading = generator.uniform(0.15, 0.2) * image.width, generator.uniform(0, 2 * np.pi)
    feelers = generator.uniform(0.3, 0.7, 2) * (-1, 1)
    shape = np.array([(0.45, 0), (1, feelers[0]), (1, feelers[1]), (-0.1, 0), (-1, generator.uniform(-0.4, 0.4))])
    points = polygons.turned(shape * reach, heading) + centre
    draw, colour = ImageDraw.Draw(image), tuple(generator.integers(130, 256, 3).tolist())
    pixels = points - 0.5  # Pillow counts from pixels' centres
    for one, other in SKELETON.edges:
        draw.line(pixels[[one, other]].round().ravel().tolist(), colour, width=2)
    draw.polygon(polygons.ellipse(pixels[3], 0.5 * reach, 0.3 * reach, heading).round().ravel().tolist(), colour)
    draw.circle(pixels[0].tolist(), 0.2 * reach, "white")
    visibility = np.full(len(points), VISIBLE)
    if generator.random() < 0.1:
        draw.circle((pixels[4] + generator.normal(0, 1, 2)).tolist(), 0.3 * reach, "green")
        visibility[4] = HIDDEN
    xyxy = (polygons.extent(points) + reach * np.array([[-0.2], [0.2]])).clip(0, image.size).ravel()
    return Object(0, xyxy, keypoints=np.column_stack([points, visibility]))
