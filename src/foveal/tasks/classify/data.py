"""Samples as tensors: plain, to be augmented, or as frozen features."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from foveal.base.errors import UsageError
from foveal.base.grouping import grouped
from foveal.base.pictures import Picture
from foveal.base.reading import read_each
from foveal.datasets.dataset import ImageCache, LabelledImage
from foveal.datasets.splits import interleave
from foveal.engine.hardware import Hardware
from foveal.nn import augment
from foveal.predict.classify import squashed
from foveal.recipe.mirroring import MOST_THUMBNAILS, SIDE, Thumbnail
from foveal.tasks.classify.config import ClassifyConfig

_HELD_SHARE = 0.25
"""The share of a GPU's free memory, or else of the cache, that the whole training set may take."""


class ImageBatch(NamedTuple):
    """Training images, or without the first axis one of them."""

    image: Tensor
    """The bytes [B, 3, H, W], or none if `Augment` holds them. It makes them [B, 3, size, size], from 0 to 1."""
    draws: Tensor
    label: Tensor
    """[B, classes], with 1 for each class of an image."""
    number: Tensor
    """Each sample's index in the data set."""


class FeatureBatch(NamedTuple):
    features: Tensor
    """The frozen backbone's features [B, heads, D]."""
    label: Tensor
    number: Tensor


@dataclass
class Images(Dataset[Tensor]):
    """Each image as the bytes [3, size, size] that the predictor would make of it."""

    samples: list[LabelledImage]
    labels: list[list[int]]
    """The numbers of each image's classes."""
    classes: int
    size: int
    cache: ImageCache

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Tensor:
        return as_tensor(squashed(self.image(index), self.size))

    def image(self, index: int) -> Picture:
        return self.cache.read(self.samples[index])

    def name_of(self, index: int) -> str:
        return self.samples[index].name

    def first(self, count: int) -> "Images":
        return dataclasses.replace(self, samples=self.samples[:count], labels=self.labels[:count])

    def target(self, index: int) -> Tensor:
        """[classes], with 1 for each of the image's."""
        target = torch.zeros(self.classes)
        target[self.labels[index]] = 1
        return target

    def thumbnails(self) -> list[Thumbnail]:
        """Thumbnails of a stratified sample, one for each class of an image. Having none is a class after the last."""
        pairs = [(at, label) for at, labels in enumerate(self.labels) for label in labels or [self.classes]]
        order = interleave([self.name_of(at) for at, _ in pairs], [label for _, label in pairs])[:MOST_THUMBNAILS]
        places: dict[int, int] = {}
        return [
            Thumbnail(
                np.asarray(self.image(at).resize((SIDE, SIDE), Image.Resampling.BILINEAR)),
                label,
                places.setdefault(at, len(places)),
            )
            for at, label in map(pairs.__getitem__, order)
        ]

    def balanced(self, count: int) -> list[int]:
        """The first `count` indices when the classes take turns, so that rare ones are there as far as they can be."""
        sizes = Counter(label for labels in self.labels for label in labels)
        by_rarest = grouped(range(len(self)), lambda at: min(self.labels[at], key=sizes.__getitem__, default=None))
        turns = {at: turn for members in by_rarest.values() for turn, at in enumerate(members)}
        return sorted(turns, key=turns.__getitem__)[:count]

    def is_leaked(self, index: int) -> bool:
        return self.samples[index].is_leaked


@dataclass
class Canvases(Dataset[ImageBatch]):
    """Training images a little larger than the model's, each with the draws that `Augment` crops it by."""

    images: Images
    config: ClassifyConfig
    are_held: bool = False
    """The pixels are on the device already, so a sample needs none."""
    suits_any_threads = True

    def __post_init__(self) -> None:
        # A crop of the mean area keeps its scale.
        self.side = round(self.images.size * (2 / (1 + (self.config.crop or 1))) ** 0.5)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> ImageBatch:
        draws = torch.rand(augment.DRAWS)
        image = torch.empty(0) if self.are_held else self.pixels(index)
        return ImageBatch(image, draws, self.images.target(index), torch.tensor(index))

    def pixels(self, index: int) -> Tensor:
        image = self.images.image(index).resize((self.side, self.side), Image.Resampling.BICUBIC)
        if magnitude := self.config.randaugment:
            image = v2.RandAugment(2, magnitude, interpolation=v2.InterpolationMode.BILINEAR, fill=128)(image)
        return as_tensor(image)

    def name_of(self, index: int) -> str:
        return self.images.name_of(index)


class Augment:
    """Crops, mirrors and erases a batch on the device, where it also holds a small data set whole."""

    def __init__(self, images: Images, config: ClassifyConfig, hardware: Hardware) -> None:
        self._canvases = Canvases(images, config)
        self._device = hardware.device
        self._held: Tensor | None = None

    def data(self) -> Canvases:
        canvases, device = self._canvases, self._device
        shape = len(canvases), len(canvases.images.samples[0].contrast.channels), canvases.side, canvases.side
        room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else canvases.config.cache_mb << 20
        if math.prod(shape) > _HELD_SHARE * room or canvases.config.randaugment:  # which Pillow does, one by one
            return canvases
        self._held = torch.empty(shape, dtype=torch.uint8, device=device)
        for index, pixels in enumerate(read_each(canvases.pixels, range(len(canvases)))):
            if isinstance(pixels, UsageError):
                raise pixels
            self._held[index] = pixels
        return dataclasses.replace(canvases, are_held=True)

    def __call__(self, batch: ImageBatch) -> ImageBatch:
        config = self._canvases.config
        images = batch.image if self._held is None else self._held[batch.number]
        images = augment.cropped(images, batch.draws, self._canvases.images.size, config.crop or 1.0, bool(config.flip))
        return batch._replace(image=augment.erased(images, batch.draws, config.erase or 0.0))


@dataclass
class Features(Dataset[FeatureBatch]):
    """What the frozen backbone made of the first rows of `images`."""

    features: list[Tensor]
    images: Images
    suits_any_threads = True

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> FeatureBatch:
        return FeatureBatch(self.features[index], self.images.target(index), torch.tensor(index))

    def name_of(self, index: int) -> str:
        return self.images.name_of(index)

    def is_leaked(self, index: int) -> bool:
        return self.images.is_leaked(index)


def as_tensor(picture: Picture) -> Tensor:
    """The bytes [channels, H, W]."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
