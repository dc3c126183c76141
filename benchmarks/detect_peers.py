"""The peers of `detect.py`, each with AdamW, warm-up and a cosine schedule that ends with the clock.

Their clocks cover only training: imports, reading the data and the final validation are free. They read labels
through foveal, and are scored by pycocotools at the images' own size.
DETR and Faster R-CNN train in bf16 where that is native.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import math
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from classify_peers import autocast
from PIL import Image
from segment_peers import BACKBONE, coco_ap
from torch import Tensor
from torchvision.ops import box_convert
from torchvision.transforms import v2

from foveal.base.process import keep_freed_memory
from foveal.datasets import Need
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.formats.coco_writer import annotation_of
from foveal.datasets.reader import read_labelled

WARM_UP = 0.05
"""The share of the time in which the rate rises."""
SCALES = (0.8, 1, 1.2)
"""DETR and Faster R-CNN see each image at one of these scales. Every new shape costs a CPU new kernels."""
BATCH = 2
"""The images in one of their steps. Each goes through alone, so none is padded; their batch norm is frozen."""
MOSAIC_UNTIL = 0.9
"""YOLO trains on mosaics for this share of the time, as it does for 90 of its usual 100 epochs."""


class Boxes(NamedTuple):
    xyxy: Tensor
    """[N, 4] from 0 to 1 across the image."""
    class_id: Tensor
    """[N] from 1, as foveal numbers them."""
    score: Tensor | None = None


class Job(NamedTuple):
    train: list[LabelledImage]
    classes: int
    """The number of classes, with the background."""
    seconds: float
    lr: float
    size: int
    """The long side of an image."""
    weights: Path | None


class Trained(NamedTuple):
    predict: Callable[[Image.Image], Boxes]
    steps: int
    seconds: float
    how: str


def resized(image: Image.Image, long_side: float) -> Image.Image:
    factor = long_side / max(image.size)
    return image.resize([max(1, round(side * factor)) for side in image.size], Image.Resampling.BILINEAR)


def as_tensor(image: Image.Image, long_side: float) -> Tensor:
    return v2.functional.pil_to_tensor(resized(image, long_side)) / 255


def examples_of(job: Job, long_side: float) -> list[tuple[Image.Image, Boxes]]:
    """The training images in memory, without crowds and without boxes that have no area."""
    examples = []
    for image, labels in (each.read() for each in job.train):
        objects = labels.objects.without_crowds()
        xyxy = (torch.tensor(objects.xyxy).float() / torch.tensor(image.size * 2)).clamp(0, 1)
        kept = (xyxy[:, 2:] > xyxy[:, :2]).all(1)
        examples.append((resized(image, long_side), Boxes(xyxy[kept], torch.tensor(objects.class_id)[kept])))
    return examples


def views(examples: list[tuple[Image.Image, Boxes]], size: int) -> Iterator[tuple[Tensor, Boxes]]:
    """Epoch after epoch of images [3, H, W], with random scale and flips."""
    while True:
        for image, boxes in random.sample(examples, len(examples)):
            pixels = as_tensor(image, size * random.choice(SCALES))
            if random.random() < 0.5:
                left, top, right, bottom = boxes.xyxy.T
                pixels, boxes = pixels.flip(-1), boxes._replace(xyxy=torch.stack([1 - right, top, 1 - left, bottom], 1))
            yield pixels, boxes


def share_of_rate(progress: float) -> float:
    return min(0.1 + 0.9 * progress / WARM_UP, (1 + math.cos(math.pi * min(progress, 1))) / 2)


def fit(job: Job, groups: list[dict], loss_of: Callable[[Tensor, Boxes], Tensor], clip: float) -> tuple[int, float]:
    """Train groups of parameters, each at its `factor` times the rate. Returns the steps and the seconds."""
    optimiser = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)
    parameters = [each for group in optimiser.param_groups for each in group["params"]]
    stream = views(examples_of(job, job.size * max(SCALES)), job.size)
    start, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / job.seconds) < 1:
        for group in optimiser.param_groups:
            group["lr"] = job.lr * group["factor"] * share_of_rate(progress)
        optimiser.zero_grad()
        for pixels, boxes in itertools.islice(stream, BATCH):
            with autocast():
                loss = loss_of(pixels, boxes)
            (loss / BATCH).backward()
        torch.nn.utils.clip_grad_norm_(parameters, clip, error_if_nonfinite=True)
        optimiser.step()
        steps += 1
    return steps, time.monotonic() - start


class NewClasses(torch.nn.Module):
    """A class head that starts as sure of an object as COCO's is of any class. A random one would forget that."""

    def __init__(self, coco: torch.nn.Linear, classes: int) -> None:
        super().__init__()
        self.coco = coco
        self.new = torch.nn.Linear(coco.in_features, classes)
        torch.nn.init.zeros_(self.new.weight)
        torch.nn.init.constant_(self.new.bias, -math.log(classes))

    def forward(self, queries: Tensor) -> Tensor:
        """The logits of the new classes, and last that of "no object"."""
        logits = self.coco(queries)
        return torch.cat([logits[..., :-1].logsumexp(-1, keepdim=True) + self.new(queries), logits[..., -1:]], -1)


def detr(job: Job) -> Trained:
    """COCO's weights, with the paper's auxiliary losses, clipping, and a tenth of the rate for the backbone.

    In a few hundred steps more images are worth more than dropout, or than tuning any but the backbone's last stage.
    """
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", dropout=0.0)
    model.class_labels_classifier = NewClasses(model.class_labels_classifier, job.classes - 1)
    model.config.num_labels = job.classes - 1
    model.to(memory_format=torch.channels_last).train()
    groups = {0.1: [], 1: [], 10: []}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("backbone" not in name or "layer4" in name)
        if parameter.requires_grad:
            groups[0.1 if "backbone" in name else 10 if ".new." in name else 1].append(parameter)
    normalise = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)

    def batch_of(pixels: Tensor) -> Tensor:
        return normalise(pixels)[None].contiguous(memory_format=torch.channels_last)

    def loss_of(pixels: Tensor, boxes: Boxes) -> Tensor:
        # transformers' own `auxiliary_loss` feeds each layer a normalised input, which spoils the pretrained boxes.
        target = {"class_labels": boxes.class_id - 1, "boxes": box_convert(boxes.xyxy, "xyxy", "cxcywh")}
        output = model.model(batch_of(pixels), output_hidden_states=True)
        earlier = map(model.model.decoder.layernorm, output.decoder_hidden_states[1:-1])
        losses = []
        for queries in [*earlier, output.last_hidden_state]:
            logits, found = model.class_labels_classifier(queries).float(), model.bbox_predictor(queries).float()
            losses.append(model.loss_function(logits, [target], "cpu", found.sigmoid(), model.config)[0])
        return sum(losses)

    def predict(image: Image.Image) -> Boxes:
        output = model.eval()(batch_of(as_tensor(image, job.size)))
        score, at = output.logits[0].softmax(-1)[:, :-1].flatten().topk(model.config.num_queries)
        xyxy = box_convert(output.pred_boxes[0, at // (job.classes - 1)], "cxcywh", "xyxy")
        return Boxes(xyxy, at % (job.classes - 1) + 1, score)

    spent = fit(job, [{"params": own, "factor": factor} for factor, own in groups.items()], loss_of, clip=0.1)
    return Trained(predict, *spent, "DETR-R50 from COCO")


def faster_rcnn(job: Job) -> Trained:
    """With torchvision's three trainable stages, and a lighter pyramid and fewer proposals than a GPU would get."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
    from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
    from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, returned_layers=[2, 3, 4])
    backbone.body.load_state_dict(timm.create_model(BACKBONE, pretrained=True, num_classes=0).state_dict())
    backbone.fpn, backbone.out_channels = FeaturePyramidNetwork([128, 256, 512], 128, LastLevelMaxPool()), 128
    model = FasterRCNN(
        backbone.to(memory_format=torch.channels_last),
        job.classes,
        rpn_anchor_generator=AnchorGenerator(((16, 28), (44, 68), (100, 150), (220, 320)), ((0.5, 1.0, 2.0),) * 4),
        rpn_pre_nms_top_n_train=500,
        rpn_post_nms_top_n_train=500,
        rpn_post_nms_top_n_test=500,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 2),
        box_batch_size_per_image=128,
        box_score_thresh=0.001,
    )

    def call(pixels: Tensor, *targets: list[dict]) -> dict | list[dict]:
        model.transform.min_size, model.transform.max_size = (min(pixels.shape[1:]),), max(pixels.shape[1:])
        return model([pixels], *targets)

    def corner_of(pixels: Tensor) -> Tensor:
        return torch.tensor(pixels.shape[:0:-1] * 2)

    def loss_of(pixels: Tensor, boxes: Boxes) -> Tensor:
        return sum(call(pixels, [{"boxes": boxes.xyxy * corner_of(pixels), "labels": boxes.class_id}]).values())

    def predict(image: Image.Image) -> Boxes:
        model.eval()
        (found,) = call(pixels := as_tensor(image, job.size))
        return Boxes(found["boxes"] / corner_of(pixels), found["labels"], found["scores"])

    trained = [each for each in model.parameters() if each.requires_grad]
    spent = fit(job, [{"params": trained, "factor": 1}], loss_of, clip=5.0)
    return Trained(predict, *spent, "ResNet-18 from ImageNet")


def write_yolo_set(job: Job, folder: Path) -> Path:
    """Write the train split, and return its `data.yaml`. The trainer insists on a val split, and gets one image."""
    examples = examples_of(job, job.size)
    for split, own in {"train": examples, "val": [max(examples, key=lambda each: len(each[1].xyxy))]}.items():
        (folder / split).mkdir()
        for at, (image, boxes) in enumerate(own):
            image.save(folder / split / f"{at}.bmp")
            rows = zip(boxes.class_id.tolist(), box_convert(boxes.xyxy, "xyxy", "cxcywh").tolist(), strict=True)
            lines = (" ".join(map(str, [class_id - 1, *box])) for class_id, box in rows)
            (folder / split / f"{at}.txt").write_text("\n".join(lines))
    (data := folder / "data.yaml").write_text(f"train: train\nval: val\nnc: {job.classes - 1}\n")
    return data


class YoloClock:
    """Callbacks by which Ultralytics' trainer follows the clock. Its own `time` moves the rate only once an epoch."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.threads = torch.get_num_threads()
        self.steps = 0
        self.seconds = 0.0
        self.has_mosaic = True

    def on_train_start(self, trainer) -> None:
        torch.set_num_threads(self.threads)  # it would leave a core idle
        self.start = time.monotonic()

    def on_train_batch_start(self, trainer) -> None:
        progress = self.seconds / self.job.seconds
        for group in trainer.optimizer.param_groups:
            group["lr"] = self.job.lr * share_of_rate(progress)
        if self.has_mosaic and progress > MOSAIC_UNTIL:
            self.has_mosaic = False
            trainer._close_dataloader_mosaic()

    def on_train_batch_end(self, trainer) -> None:
        self.steps += 1
        self.seconds = time.monotonic() - self.start
        trainer.stop = trainer.args.save = self.seconds >= self.job.seconds


def yolo(job: Job) -> Trained:
    """Ultralytics' own trainer and augmentation, with the optimiser that it picks for short runs.

    It steps after every 8 images, and not every 64. It predicts with NMS, whose head learns sooner.
    """
    clock = YoloClock(job)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=scratch)
        from ultralytics import YOLO
        from ultralytics.utils import USER_CONFIG_DIR

        (USER_CONFIG_DIR / "Arial.ttf").touch()  # or it would fetch this font, though it plots nothing
        model = YOLO(job.weights or "yolo26n.yaml")
        for event in ("on_train_start", "on_train_batch_start", "on_train_batch_end"):
            model.add_callback(event, getattr(clock, event))
        data = {"data": write_yolo_set(job, Path(scratch)), "imgsz": job.size, "cache": "ram", "batch": 8, "nbs": 8}
        optimiser = {"optimizer": "AdamW", "lr0": job.lr, "momentum": 0.9, "pretrained": bool(job.weights)}
        by_the_clock = {"epochs": 100_000, "patience": 0, "warmup_epochs": 0, "close_mosaic": 0}
        nothing_else = {"val": False, "save": False, "plots": False, "deterministic": False, "project": scratch}
        model.train(**data, **optimiser, **by_the_clock, **nothing_else, device="cpu", amp=False)

    def predict(image: Image.Image) -> Boxes:
        found = model.predict(image, imgsz=job.size, conf=0.001, device="cpu", verbose=False)[0].boxes
        return Boxes(found.xyxyn, found.cls.long() + 1, found.conf)

    start = f"from {job.weights.name}" if job.weights else "from RANDOM weights, which says nothing of a pretrained one"
    return Trained(predict, clock.steps, clock.seconds, f"YOLO26n {start}")


@torch.no_grad()
def scores(predict: Callable[[Image.Image], Boxes], val: list[LabelledImage], classes: int) -> dict:
    truths, predictions = [], []
    for number, (image, labels) in enumerate(each.read() for each in val):
        for each in labels.objects:
            box = annotation_of(dataclasses.replace(each, region=None), each.class_id)
            truths.append({"id": len(truths) + 1, "image_id": number} | box)
        found = predict(image)
        xywh = box_convert(found.xyxy.clamp(0, 1) * torch.tensor(image.size * 2), "xyxy", "xywh")
        for box, class_id, score in zip(xywh.tolist(), found.class_id.tolist(), found.score.tolist(), strict=True):
            predictions.append({"image_id": number, "category_id": class_id, "bbox": box, "score": score})
    return coco_ap([{"id": at} for at in range(len(val))], classes, truths, predictions, "box")


PEERS = {"detr": detr, "faster-rcnn": faster_rcnn, "yolo": yolo}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=list(PEERS))
    parser.add_argument("data", type=Path)
    parser.add_argument("minutes", type=float)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--size", type=int)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--val-images", type=int)
    arguments = parser.parse_args()
    if arguments.weights and not arguments.weights.is_file():
        parser.error(f"there is no file {arguments.weights}")
    keep_freed_memory()  # as foveal does for itself
    torch.manual_seed(0)
    random.seed(0)

    labelled = read_labelled(arguments.data, need=Need.BOXES)
    train, val = ([each for each in labelled.images if each.split == split] for split in ("train", "val"))
    if not (train and val):
        parser.error(f"{arguments.data} needs a train and a val split of its own, so that all are scored alike")
    val = random.sample(val, min(len(val), arguments.val_images or len(val)))
    # From random weights, more steps are worth more than more pixels.
    size = arguments.size or (320 if arguments.peer == "yolo" and not arguments.weights else 512)
    job = Job(train, len(labelled.classes), arguments.minutes * 60, arguments.lr, size, arguments.weights)
    trained = PEERS[arguments.peer](job)
    start = time.monotonic()
    result = scores(trained.predict, val, job.classes)
    result |= {"lr": job.lr, "size": size, "steps": trained.steps, "seconds": trained.seconds}
    result |= {"val_images": len(val), "scoring_seconds": time.monotonic() - start}
    sample = f", on {len(val)} images of val" if arguments.val_images else ""
    print(json.dumps(result | {"how": f"{trained.how}, rate {job.lr:g}, {size} px, {trained.steps} steps{sample}"}))


if __name__ == "__main__":
    main()
