"""foveal's outline models against SAM ViT-B and two shapes, on the same val objects, from their tight boxes.

python benchmarks/outline.py DATA RUN... [--images N]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import machine
import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco

import foveal
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave
from foveal.labels import polygons

SAM = "facebook/sam-vit-base"
Method = Callable[[Image.Image, np.ndarray], list[np.ndarray]]
"""From an image and boxes [N, 4] of x, y, width, height to a polygon [K, 2] or a mask [H, W] for each."""


def boxes_themselves(_: Image.Image, boxes: np.ndarray) -> list[np.ndarray]:
    return [polygons.rectangle(box[:2], box[:2] + box[2:]) for box in boxes]


def ellipses(_: Image.Image, boxes: np.ndarray) -> list[np.ndarray]:
    return [polygons.ellipse(box[:2] + box[2:] / 2, *box[2:] / 2) for box in boxes]


def with_foveal(run: Path) -> Method:
    """One box at a time, as a person would give them."""
    model = foveal.load(run)
    return lambda image, boxes: [np.array(model.outline(image, box).vertices) for box in boxes]


def with_sam() -> Method:
    """One embedding for each image, and the single mask that its authors advise for a box."""
    from transformers import SamModel, SamProcessor

    processor, model = SamProcessor.from_pretrained(SAM), SamModel.from_pretrained(SAM).eval()

    @torch.no_grad()
    def segment(image: Image.Image, boxes: np.ndarray) -> list[np.ndarray]:
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).tolist()
        inputs = processor(image, input_boxes=[corners], return_tensors="pt")
        logits = model(**inputs, multimask_output=False).pred_masks
        masks = processor.post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])
        return list(masks[0][:, 0].numpy())

    return segment


def as_rle(shape: np.ndarray, image: Image.Image) -> dict:
    if shape.dtype == bool:
        return coco.encode(np.asfortranarray(shape, np.uint8))
    return coco.frPyObjects([shape.ravel().tolist()], image.height, image.width)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--images", type=int, help="a fixed sample of val, since SAM takes seconds for each")
    parser.add_argument("--no-sam", action="store_true")
    arguments = parser.parse_args()
    val = [image for image in read_labelled(arguments.data, need=Need.MASKS).images if image.split == "val"]
    scenes = []
    for at in interleave([image.name for image in val])[: arguments.images]:
        image, labels = val[at].read()
        if truths := [each.rle for each in labels.objects if not each.crowd and coco.area(each.rle) >= 100]:
            scenes.append((image, truths))
    print(f"{machine.describe()}\n{sum(len(truths) for _, truths in scenes)} objects in {len(scenes)} images")

    methods = {"the box": boxes_themselves, "an ellipse": ellipses}
    methods |= {f"foveal {run.name}": with_foveal(run) for run in arguments.runs}
    methods |= {} if arguments.no_sam else {"SAM ViT-B": with_sam()}
    for name, method in methods.items():
        ious, vertices, seconds = [], [], 0.0
        for image, truths in scenes:
            start = time.monotonic()
            shapes = method(image, coco.toBbox(truths))
            seconds += time.monotonic() - start
            ious += np.diag(coco.iou([as_rle(each, image) for each in shapes], truths, [0] * len(truths))).tolist()
            vertices += [len(each) for each in shapes if each.dtype != bool]
        shape = f"{np.mean(vertices):5.1f} vertices" if vertices else "a mask"
        print(f"{name:24} iou {np.mean(ious):.3f}  {seconds / len(ious):.4f} s an object  {shape}", flush=True)


if __name__ == "__main__":
    main()
