"""Samples as tensors: plain, to be augmented, or as frozen features."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from foveal.base.errors import UsageError
from foveal.base.reading import read_each
from foveal.datasets.dataset import ImageCache, LabelledImage
from foveal.datasets.splits import interleave
from foveal.engine.hardware import Hardware
from foveal.nn import augment
from foveal.predict.classify import squashed
from foveal.recipe.mirroring import MOST_THUMBNAILS, SIDE, Thumbnail
from foveal.tasks.classify.config import ClassifyConfig

_HELD_SHARE = 0.25
"""Of a GPU's free memory, or else of the cache's size."""


def as_input(image: Image.Image, size: int) -> Tensor:
    """Bytes [3, size, size]. They are as the predictor makes them."""
    return v2.functional.pil_to_tensor(squashed(image, size))


@dataclass
class Images(Dataset[dict[str, Any]]):
    samples: list[LabelledImage]
    labels: list[int]
    size: int
    cache: ImageCache

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": as_input(self.image(index), self.size), "label": self.labels[index], "index": index}

    def image(self, index: int) -> Image.Image:
        return self.cache.read(self.samples[index])

    def name_of(self, index: int) -> str:
        return self.samples[index].name

    def thumbnails(self) -> list[Thumbnail]:
        """Of a stratified sample."""
        order = interleave([sample.name for sample in self.samples], self.labels)[:MOST_THUMBNAILS]
        small = (self.image(at).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for at in order)
        return [Thumbnail(np.asarray(each), self.labels[order[at]], at) for at, each in enumerate(small)]

    def is_leaked(self, index: int) -> bool:
        return self.samples[index].is_leaked


@dataclass
class Canvases(Dataset[dict[str, Any]]):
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

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = {"draws": torch.rand(augment.DRAWS), "label": self.images.labels[index], "index": index}
        return sample if self.are_held else sample | {"image": self.pixels(index)}

    def pixels(self, index: int) -> Tensor:
        image = self.images.image(index).resize((self.side, self.side), Image.Resampling.BICUBIC)
        if magnitude := self.config.randaugment:
            image = v2.RandAugment(2, magnitude, interpolation=v2.InterpolationMode.BILINEAR, fill=128)(image)
        return v2.functional.pil_to_tensor(image)

    def name_of(self, index: int) -> str:
        return self.images.name_of(index)


class Augment:
    """Crops, mirrors and erases a batch on the device, where it also holds a small data set whole."""

    def __init__(self, images: Images, config: ClassifyConfig, hardware: Hardware) -> None:
        self._canvases, self._config, self._hardware = Canvases(images, config), config, hardware
        self._held: Tensor | None = None

    def data(self) -> Canvases:
        canvases, device = self._canvases, self._hardware.device
        shape = len(canvases), 3, canvases.side, canvases.side
        room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else self._config.cache_mb << 20
        if math.prod(shape) > _HELD_SHARE * room or self._config.randaugment:  # which Pillow does, image by image
            return canvases
        self._held = torch.empty(shape, dtype=torch.uint8, device=device)
        for index, pixels in enumerate(read_each(canvases.pixels, range(len(canvases)))):
            if isinstance(pixels, UsageError):
                raise pixels
            self._held[index] = pixels
        return dataclasses.replace(canvases, are_held=True)

    def __call__(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """`image` becomes [B, 3, size, size], from 0 to 1."""
        config, size = self._config, self._canvases.images.size
        images = batch["image"] if self._held is None else self._held[batch["index"]]
        images = augment.cropped(images, batch["draws"], size, config.crop or 1.0, bool(config.flip))
        return batch | {"image": augment.erased(images, batch["draws"], config.erase or 0.0)}


@dataclass
class Features(Dataset[dict[str, Any]]):
    """What the frozen backbone made of the first rows of `images`."""

    features: list[Tensor]
    images: Images
    suits_any_threads = True

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"features": self.features[index], "label": self.images.labels[index], "index": index}

    def name_of(self, index: int) -> str:
        return self.images.name_of(index)

    def is_leaked(self, index: int) -> bool:
        return self.images.is_leaked(index)
