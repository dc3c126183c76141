"""What `keypoints` learns from: its crops, and when they are mirrored and turned."""

import json
import tomllib

import numpy as np
import pytest
from PIL import Image, ImageDraw

import foveal
from foveal.labels import polygons
from foveal.labels.labels import Skeleton
from foveal.labels.skeletons import forced_mirror_order, mirror_order
from foveal.tasks import TASKS

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "steps": 1, "width": 24, "batch_size": 2}
FACE = np.array([(0, 12), (12, -8), (-12, -8)])
COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255)])


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("nose left_eye right_eye", (0, 2, 1)),
        ("snout leftear rightear tailbase", (0, 2, 1, 3)),
        ("RHip LHip Neck earL earR", (1, 0, 2, 4, 3)),
        ("LF_paw RH_paw RF_paw LH_paw", (2, 3, 0, 1)),
        ("tl tr br bl", (1, 0, 3, 2)),
        ("l1 l2 r1 r2", (2, 3, 0, 1)),
        ("左眼 鼻 右眼", (2, 1, 0)),
        ("head tail", None),
        ("1 2 3", None),
        ("left_eye right_eye left_paw", None),
        ("left_eye Left-Eye right_eye", None),
    ],
)
def test_pairs_follow_from_names(names, order):
    assert mirror_order(Skeleton(tuple(names.split()))) == order


def test_a_forced_mirror_swaps_the_pairs_that_there_are():
    assert forced_mirror_order(Skeleton(("left_paw", "left_eye", "nose", "right_eye"))) == (0, 3, 2, 1)
    assert forced_mirror_order(Skeleton(("left_eye", "Left-Eye", "right_eye"))) == (0, 1, 2)


def write_faces(root, names, shape=FACE, degrees=10):
    """Each image has two objects, whose points are a red, a green and a blue dot."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 1)):
        (root / "images" / split).mkdir(parents=True)
        coco = {"categories": [{"id": 1, "name": "face", "keypoints": names}], "images": [], "annotations": []}
        for number in range(count):
            image = Image.fromarray(generator.integers(0, 40, (80, 128, 3), np.uint8))
            for centre in generator.uniform(-6, 6, (2, 2)) + np.array([(30, 40), (96, 40)]):
                points = polygons.turned(shape, np.radians(generator.uniform(-degrees, degrees))) + centre
                for point, colour in zip(points, COLOURS, strict=True):
                    ImageDraw.Draw(image).circle((point - 0.5).round().tolist(), 3, tuple(colour))
                keypoints = np.column_stack([points, [2, 2, 1]]).ravel().tolist()
                place = {"id": len(coco["annotations"]), "image_id": number, "category_id": 1}
                coco["annotations"].append(place | {"bbox": [*(centre - 20), 40, 40], "keypoints": keypoints})
            image.save(root / "images" / split / f"{split}{number}.png")
            coco["images"].append({"id": number, "file_name": f"{split}{number}.png"})
        (root / "annotations").mkdir(exist_ok=True)
        (root / "annotations" / f"keypoints_{split}.json").write_text(json.dumps(coco))
    return root


@pytest.mark.parametrize(
    ("first", "more"), [("left_mole", {"flip": True}), ("chin", {"model": "dinov2-small", "blocks": 1, "views": 2})]
)
def test_points_stay_on_their_pixels_and_a_mirror_swaps_left_and_right(first, more, tmp_path):
    task = TASKS["keypoints"].task_on(write_faces(tmp_path / "data", [first, "left_eye", "right_eye"]))
    settings = TINY | {"size": 128, "crop_size": 96, "mosaic": 0.5} | more
    (trainer := foveal.Trainer(task, TASKS["keypoints"].config(out=tmp_path / "run", **settings))).fit()
    crops, _ = task.stages(trainer.model)[0].data()
    assert bool(crops.tokens) == ("views" in more)
    mirrored = []
    for crop in (crops[at % len(crops)] for at in range(80)):
        for points in crop.points.numpy():
            if points[:, 2].all():
                x, y = points[:, :2].clip(0, 95).astype(int).T
                colours = crop.image[:, y, x].argmax(0).tolist()
                is_mirrored = colours != [0, 1, 2]
                assert (colours, points[:, 2].tolist()) in (([0, 1, 2], [2, 2, 1]), ([0, 2, 1], [2, 1, 2]))
                assert x[1] > x[2]  # a left eye is always on the same side of its face
                mirrored.append(is_mirrored)
    assert 0.2 < np.mean(mirrored) < 0.8


@pytest.mark.parametrize(
    ("names", "shape", "degrees", "chosen", "said"),
    [
        ("chin left_eye right_eye", FACE, 10, (True, 30), "mirrored with left_eye/right_eye swapped"),
        ("chin eye1 eye2", FACE, 180, (False, 180), "do not pair up"),
        ("mole left_eye right_eye", FACE + np.array([(9, 0), (0, 0), (0, 0)]), 180, (False, 180), "lies to one side"),
    ],
)
def test_mirroring_and_turning_follow_from_the_labels(names, shape, degrees, chosen, said, tmp_path):
    data = write_faces(tmp_path / "data", names.split(), shape, degrees)
    run = foveal.train("keypoints", data, out=tmp_path / "run", size=64, **TINY).folder
    settings = tomllib.loads((run / "config.toml").read_text())
    assert (settings["flip"], settings["rotate"]) == chosen
    assert said in (run / "train.log").read_text()
