"""Objects across tile borders, and crowded images, with a network that sees every object exactly."""

import dataclasses
import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

import foveal
from foveal.nn.inference import TorchNetwork
from foveal.tasks import TASKS


class Oracle(torch.nn.Module):
    """Gives the outputs of a perfect `instances` network, for which each red value above 0 is one object."""

    def __init__(self, classes):
        super().__init__()
        self.classes, self.unused = classes, torch.nn.Parameter(torch.zeros(1))

    def infer(self, images):
        owners = images[0, 0, 2::4, 2::4].numpy()
        count, regions, _, centres = cv2.connectedComponentsWithStats((owners > 0).astype(np.uint8))
        rows, columns = owners.shape
        cells = [torch.zeros(1, 38, rows // step, columns // step) for step in (4, 2, 1)]
        for level in cells:
            level[0, 0] = -20
        finest, (y, x) = cells[-1][0], np.mgrid[:rows, :columns]
        finest[1], finest[2] = (torch.from_numpy(centres[regions, at] - own) / 2 for at, own in enumerate((x, y)))
        finest[3:5], finest[5] = -1, torch.from_numpy(np.where(owners > 0, 8.0, -12.0))
        for region in range(1, count):
            finest[0, *np.argwhere(regions == region)[0]] = 12
        logits = torch.zeros(1, self.classes, rows, columns)
        logits[0, 1] = finest[5]
        return logits, *cells, torch.full((1, 3), 3.0)


@pytest.fixture
def model(stored_model):
    model = foveal.load(stored_model("instances")[0], "cpu")
    model.scale = 1
    model.predictor = dataclasses.replace(model.predictor, network=TorchNetwork(Oracle(len(model.classes))))
    return model


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1500), st.integers(0, 1000), st.sampled_from([(20, 20), (120, 120), (330, 40), (700, 400)]))
@example(560, 560, (120, 120))
def test_an_object_across_tiles_is_one_whole_object(model, x, y, radii):
    picture = np.zeros((1024, 1536, 3), np.uint8)
    cv2.ellipse(picture, (x, y), radii, 0, 0, 360, (255, 0, 0), -1)
    (found,) = model.predict(picture)[0].objects
    truth = picture[..., 0] > 0
    assert (found.mask & truth).sum() / (found.mask | truth).sum() > 0.8 + 0.1 * (min(radii) > 20)


def test_mask_ap_counts_every_object_of_a_crowded_image(model, tmp_path):
    picture, annotations, name = np.zeros((640, 640, 3), np.uint8), [], model.classes[1]
    for number, (top, left) in enumerate(32 * np.argwhere(np.ones((20, 20))) + 4, start=1):
        mask = np.zeros((640, 640), np.uint8, order="F")
        mask[top : top + 24, left : left + 24] = picture[top : top + 24, left : left + 24, 0] = 1
        rle = {"size": [640, 640], "counts": coco_mask.encode(mask)["counts"].decode()}
        annotations.append({"id": number, "image_id": 1, "category_id": 1, "segmentation": rle})
    (data := tmp_path / "cells").mkdir()
    Image.fromarray(picture * 255).save(data / "cells.png")
    images = [{"id": 1, "file_name": "cells.png", "width": 640, "height": 640}]
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": name}]}
    (data / "annotations.json").write_text(json.dumps(coco))
    assert model.evaluate(data)["mask_ap75"] == 1


def test_joined_crops_keep_each_label_on_its_pixels_and_each_object_its_own(shapes, tmp_path):
    task = TASKS["instances"].task_on(shapes)
    settings = {"model": "test_resnet", "pretrained": False, "steps": 1, "val_samples": 1, "size": 128, "zoom": 1}
    foveal.Trainer(task, TASKS["instances"].config(out=tmp_path, mosaic=1, flip=False, **settings)).fit()
    crops, plain = task.train_data(), task.train_data().unvaried()
    wholes = [plain[index] for index in range(len(plain))]
    for index in range(12):
        np.random.seed(index)
        crop, first = crops[index], wholes[index]
        is_first = (crop.image == first.image).all(0)
        (second,) = (each for each in wholes if (crop.image == each.image)[:, ~is_first].all())
        here, there = is_first[::2, ::2] & is_first[1::2, 1::2], ~is_first[::2, ::2]
        assert (crop.classes == first.classes)[here].all() and (crop.classes == second.classes)[there].all()
        assert set(crop.owners[here].tolist()) & set(crop.owners[there].tolist()) <= {0}
