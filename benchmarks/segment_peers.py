"""The peers of `segment.py` and `hrnet.py`, each on a ResNet-18, with AdamW, warm-up and a cosine schedule.

Their clocks cover only training: imports, reading the data and the final validation are free. They read labels
through foveal, and are scored by scikit-learn and pycocotools at the images' own size.
"""

import contextlib
import json
import math
import random
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from classify_peers import autocast
from torchvision.transforms import v2

from foveal.base.process import keep_freed_memory
from foveal.datasets import Need
from foveal.datasets.formats.coco_writer import annotation_of
from foveal.datasets.reader import read_labelled
from foveal.labels import masks
from foveal.recipe.task import class_weights

BACKBONE = "resnet18.a1_in1k"


def read(data: Path) -> tuple[list, list, int]:
    """Train and val as pairs of an image [3, H, W] from 0 to 1 and its labels, and the number of classes."""
    labelled = read_labelled(data, need=Need.MASKS)
    splits = [[each.read() for each in labelled.images if each.split == split] for split in ("train", "val")]
    train, val = ([(v2.functional.pil_to_tensor(image) / 255, labels) for image, labels in each] for each in splits)
    return train, val, len(labelled.classes)


def fit(model: torch.nn.Module, next_loss, lr: float, seconds: float) -> dict:
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    start, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = lr * min(0.1 + 18 * progress, (1 + math.cos(math.pi * progress)) / 2)
        optimiser.zero_grad()
        next_loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimiser.step()
        steps += 1
    model.eval().requires_grad_(False)
    return {"seconds": time.monotonic() - start, "steps": steps, "how": f"{steps} steps"}


def fpn(data: Path, seconds: float) -> dict:
    return semantic("FPN", data, seconds, crop_side=224, zoom=1.3)


def fpn_from_random_weights(data: Path, seconds: float) -> dict:
    """With foveal's crop size, zoom and setting of the allocator. The rate is between the two that were tried."""
    keep_freed_memory()
    return semantic("FPN", data, seconds, crop_side=224, zoom=1.4, lr=2e-3, pretrained=False)


def unet(data: Path, seconds: float) -> dict:
    """For thin structures: small crops at full resolution."""
    return semantic("Unet", data, seconds, crop_side=128, zoom=1)


def semantic(
    kind: str, data: Path, seconds: float, crop_side: int, zoom: float, lr: float = 1e-3, pretrained: bool = True
) -> dict:
    """Cross-entropy and Dice on batches of eight crops, with flips, in bf16 where that is native.

    From random weights, colours vary too, and class weights take the place of Dice, which gained nothing beside them.
    """
    import segmentation_models_pytorch as smp
    from sklearn.metrics import jaccard_score

    train, val, classes = read(data)
    model = getattr(smp, kind)(f"tu-{BACKBONE}", encoder_weights=pretrained or None, classes=classes)
    model.to(memory_format=torch.channels_last)
    normalise = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=-1)
    recolour = v2.Identity() if pretrained else v2.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2)
    areas = sum(np.bincount(labels.class_map[labels.class_map >= 0], minlength=classes) for _, labels in train)
    weights = class_weights(torch.from_numpy(areas), "sqrt")

    def crop():
        image, labels = random.choice(train)
        side = min(round(crop_side * zoom ** random.uniform(-1, 1)), *image.shape[1:])
        top, left = (random.randint(0, each - side) for each in image.shape[1:])
        window = (..., slice(top, top + side), slice(left, left + side))
        pixels = F.interpolate(image[window][None], crop_side, mode="bilinear")[0]
        target = F.interpolate(
            torch.from_numpy(labels.class_map)[window][None, None].float(), crop_side, mode="nearest-exact"
        )
        pair = normalise(recolour(pixels)), target[0, 0].long()
        return [each.flip(-1) for each in pair] if random.random() < 0.5 else pair

    def next_loss():
        images, targets = map(torch.stack, zip(*(crop() for _ in range(8)), strict=True))
        with autocast():
            logits = model(images.contiguous(memory_format=torch.channels_last)).float()
        if pretrained:
            return F.cross_entropy(logits, targets, ignore_index=-1) + dice(logits, targets)
        return F.cross_entropy(logits, targets, weights, ignore_index=-1)

    result = fit(model, next_loss, lr, seconds)
    truths, predictions = [], []
    for image, labels in val:
        height, width = image.shape[1:]
        logits = model(F.pad(normalise(image), (0, -width % 32, 0, -height % 32))[None])[0, :, :height, :width]
        truths.append(labels.class_map[labels.class_map >= 0])
        predictions.append(logits.max(0).indices.numpy()[labels.class_map >= 0].astype(np.int16))
    ious = jaccard_score(np.concatenate(truths), np.concatenate(predictions), average=None)
    return result | {"miou": ious.mean(), "per_class": {at: {"iou": iou} for at, iou in enumerate(ious)}}


def mask_rcnn(data: Path, seconds: float) -> dict:
    """At 256 px, or more where objects are small, with lighter heads and fewer proposals than a GPU would get."""
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
    from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
    from torchvision.ops import FeaturePyramidNetwork, masks_to_boxes
    from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

    train, val, classes = read(data)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=3)
    backbone.body.load_state_dict(timm.create_model(BACKBONE, pretrained=True, num_classes=0).state_dict())
    backbone.fpn, backbone.out_channels = FeaturePyramidNetwork([64, 128, 256, 512], 128, LastLevelMaxPool()), 128
    shares = [masks.area(each.rle) ** 0.5 / min(image.shape[1:]) for image, labels in train for each in labels.objects]
    model = MaskRCNN(
        backbone,
        min_size=min(512, max(256, round(36 / np.median(shares) / 32) * 32)),
        rpn_anchor_generator=AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), ((0.5, 1.0, 2.0),) * 5),
        rpn_pre_nms_top_n_train=500,
        rpn_post_nms_top_n_train=500,
        box_batch_size_per_image=128,
        box_score_thresh=0.01,
        mask_head=MaskRCNNHeads(128, (128,) * 4, 1),
        mask_predictor=MaskRCNNPredictor(128, 128, classes),
        box_predictor=FastRCNNPredictor(1024, classes),
    )

    def example():
        image, labels = random.choice([each for each in train if each[1].objects])
        planes = torch.from_numpy(np.stack([masks.decode(each.rle) for each in labels.objects])).byte()
        image, planes = (image.flip(-1), planes.flip(-1)) if random.random() < 0.5 else (image, planes)
        boxes = masks_to_boxes(planes) + torch.tensor([0, 0, 1, 1])
        return image, {
            "masks": planes,
            "boxes": boxes,
            "labels": torch.tensor([each.class_id for each in labels.objects]),
        }

    result = fit(model, lambda: sum(model(*map(list, zip(example(), example(), strict=True))).values()), 5e-4, seconds)
    truths, predictions = [], []
    for number, (image, labels) in enumerate(val):
        for each in labels.objects:
            place = {"id": len(truths) + 1, "image_id": number}
            truths.append(place | annotation_of(each, each.class_id))
        (found,) = model([image])
        for mask, label, score in zip(found["masks"], found["labels"].tolist(), found["scores"].tolist(), strict=True):
            rle = masks.encode((mask[0] > 0.5).numpy())
            predictions.append({"image_id": number, "category_id": label, "segmentation": rle, "score": score})
    images = [{"id": at, "height": image.shape[1], "width": image.shape[2]} for at, (image, _) in enumerate(val)]
    return result | coco_ap(images, classes, truths, predictions)


def coco_ap(images: list, classes: int, truths: list, predictions: list, kind: str = "mask") -> dict:
    """AP by pycocotools, of the `kind` "mask" or "box"."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    if not predictions:
        return {f"{kind}_ap": 0.0, f"{kind}_ap50": 0.0}
    with contextlib.redirect_stdout(sys.stderr):
        truth = COCO()
        truth.dataset = {
            "images": images,
            "categories": [{"id": at} for at in range(1, classes)],
            "annotations": truths,
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(predictions), {"mask": "segm", "box": "bbox"}[kind])
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {f"{kind}_ap": evaluation.stats[0], f"{kind}_ap50": evaluation.stats[1]}


if __name__ == "__main__":
    seed = int(sys.argv[4]) if len(sys.argv) > 4 else 0
    torch.manual_seed(seed)
    random.seed(seed)
    peers = {"FPN": fpn, "FPN from random weights": fpn_from_random_weights, "U-Net": unet, "Mask R-CNN": mask_rcnn}
    run = peers[sys.argv[1]]
    print(json.dumps(run(Path(sys.argv[2]), float(sys.argv[3]) * 60)))
