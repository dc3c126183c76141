"""The peer of `keypoints.py`: SimpleBaseline (Xiao et al., 2018) on a pretrained ResNet-18, over whole images.

It learns as DeepLabCut does, from crops near the animal that are turned, scaled and mirrored. Its peaks are refined as
in DARK (Zhang et al., 2020). Its clock covers only training.
"""

import json
import random
import sys
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
import torch.nn.functional as F
from classify_peers import autocast
from segment_peers import BACKBONE, fit
from torch import nn

from foveal.base.process import keep_freed_memory
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.labels.skeletons import mirror_order

STRIDE = 4
SIGMA = 2
"""In cells, as in the paper."""
SIDE = 192
BATCH = 8
MEAN, DEVIATION = (255 * np.float32(each) for each in (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD))


def network(count: int) -> nn.Module:
    layers: list[nn.Module] = [timm.create_model(BACKBONE, pretrained=True, num_classes=0, global_pool="")]
    for inputs in (512, 256, 256):
        layers += [nn.ConvTranspose2d(inputs, 256, 4, 2, 1, bias=False), nn.BatchNorm2d(256), nn.ReLU(inplace=True)]
    last = nn.Conv2d(256, count, 1)
    nn.init.normal_(last.weight, std=0.001)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last).to(memory_format=torch.channels_last)


def normalised(images: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy((np.stack(images) - MEAN) / DEVIATION).permute(0, 3, 1, 2)


def example(image: np.ndarray, keypoints: np.ndarray, order: tuple[int, ...] | None) -> tuple[np.ndarray, ...]:
    """A crop, its heat maps, and which of them count. One crop in five lies anywhere."""
    labelled = keypoints[keypoints[:, 2] > 0, :2]
    centre = labelled.mean(0) + np.random.uniform(-SIDE / 4, SIDE / 4, 2)
    centre = np.random.uniform(0, image.shape[1::-1]) if random.random() < 0.2 else centre
    matrix = cv2.getRotationMatrix2D(centre.tolist(), random.uniform(-180, 180), 1.25 ** random.uniform(-1, 1))
    matrix[:, 2] += (SIDE - 1) / 2 - centre
    if order and random.random() < 0.5:
        matrix[0], keypoints = (0, 0, SIDE - 1) - matrix[0], keypoints[list(order)]
    crop = cv2.warpAffine(image, matrix, (SIDE, SIDE), borderValue=MEAN.tolist()) * np.float32(random.uniform(0.8, 1.2))
    x, y = (((keypoints[:, :2] - 0.5) @ matrix[:, :2].T + matrix[:, 2] + 0.5) / STRIDE - 0.5).T[..., None, None]
    cells = np.arange(SIDE // STRIDE)
    maps = np.exp(-(np.square(cells - x) + np.square(cells[:, None] - y)) / (2 * SIGMA**2))
    return crop, maps.astype(np.float32), keypoints[:, 2] > 0


def peak(heat: np.ndarray) -> list[float]:
    """The x, y and visibility of a map's highest point, by a Newton step on its smoothed logarithm."""
    logs = np.pad(np.log(cv2.GaussianBlur(heat, (11, 11), SIGMA).clip(1e-10)), 1, "edge")
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    near = logs[row : row + 3, column : column + 3]
    slope = np.array([near[1, 2] - near[1, 0], near[2, 1] - near[0, 1]]) / 2
    twist = (near[2, 2] + near[0, 0] - near[0, 2] - near[2, 0]) / 4
    curvature = [[np.diff(near[1], 2).item(), twist], [twist, np.diff(near[:, 1], 2).item()]]
    step = (-np.linalg.pinv(curvature) @ slope).clip(-1, 1)
    return [*((np.array([column, row]) + step + 0.5) * STRIDE).tolist(), 2]


def heat_maps(data: Path, seconds: float) -> dict:
    keep_freed_memory()
    labelled = read_labelled(data, need=Need.KEYPOINTS)
    (skeleton,) = labelled.skeletons.values()
    read = (each.read() for each in labelled.images if each.split == "train")
    train = [(np.asarray(image), labels.objects.keypoints[0]) for image, labels in read]
    model = network(len(skeleton.names))

    def next_loss() -> torch.Tensor:
        crops, maps, counts = zip(
            *(example(*random.choice(train), mirror_order(skeleton)) for _ in range(BATCH)), strict=True
        )
        with autocast():
            found = model(normalised(crops)).float()
        errors = F.mse_loss(found, torch.from_numpy(np.stack(maps)), reduction="none").sum((2, 3))
        return (errors * torch.from_numpy(np.stack(counts))).mean()

    result, predictions = fit(model, next_loss, 1e-3, seconds), []
    for each in (each for each in labelled.images if each.split == "val"):
        pixels = normalised([np.asarray(each.read_image())])
        (maps,) = model(F.pad(pixels, (0, -pixels.shape[3] % 32, 0, -pixels.shape[2] % 32))).numpy()
        points = [value for heat in maps for value in peak(heat)]
        predictions.append(
            {"image": Path(each.name).name, "keypoints": points, "score": maps.max((1, 2)).mean().item()}
        )
    return result | {"predictions": predictions}


if __name__ == "__main__":
    seed = int(sys.argv[3])
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    print(json.dumps(heat_maps(Path(sys.argv[1]), float(sys.argv[2]) * 60)))
