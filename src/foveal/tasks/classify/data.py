"""Samples as tensors, with or without augmentation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from foveal.data.cache import ArrayCache
from foveal.data.images import read_image
from foveal.tasks.classify.check import decoded_side
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.listing import Sample


def as_input(image: Image.Image, size: int) -> Tensor:
    """Bytes [3, size, size]. The image is squashed, since a crop could cut off what tells its class."""
    return v2.functional.pil_to_tensor(image.resize((size, size), Image.Resampling.BICUBIC))


class Augment:
    def __init__(self, config: ClassifyConfig, size: int) -> None:
        self._size, self._crop = size, config.crop or 1.0
        steps: list[Any] = [v2.RandomHorizontalFlip()] if config.flip else []
        if config.randaugment:
            steps.append(v2.RandAugment(2, config.randaugment, interpolation=v2.InterpolationMode.BILINEAR, fill=128))
        steps.append(v2.PILToTensor())
        if config.erase:
            steps.append(v2.RandomErasing(config.erase, value=128))
        self._steps = v2.Compose(steps)

    def __call__(self, image: Image.Image) -> Tensor:
        area, stretch, left, top = torch.rand(4).tolist()
        area, stretch = (
            self._crop + area * (1 - self._crop),
            (4 / 3) ** (2 * stretch - 1) if self._crop < 1 else 1,
        )
        width, height = min(1.0, (area * stretch) ** 0.5), min(1.0, (area / stretch) ** 0.5)
        left, top = left * (1 - width), top * (1 - height)
        box = (
            left * image.width,
            top * image.height,
            (left + width) * image.width,
            (top + height) * image.height,
        )
        return self._steps(image.resize((self._size, self._size), Image.Resampling.BICUBIC, box))


@dataclass
class Images(Dataset[dict[str, Any]]):
    samples: list[Sample]
    labels: list[int]
    size: int
    cache: ArrayCache
    augment: Callable[[Image.Image], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = self.image(index)
        pixels = self.augment(image) if self.augment else as_input(image, self.size)
        return {"image": pixels, "label": self.labels[index], "index": index}

    def image(self, index: int) -> Image.Image:
        path = self.samples[index].path
        cached = self.cache.get(path)
        return read_image(path, decoded_side(self.size)) if cached is None else Image.fromarray(cached)

    def name_of(self, index: int) -> str:
        return self.samples[index].name


@dataclass
class Features(Dataset[dict[str, Any]]):
    """What the frozen backbone made of the first rows of `images`."""

    features: list[Tensor]
    images: Images

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"features": self.features[index], "label": self.images.labels[index], "index": index}

    def name_of(self, index: int) -> str:
        return self.images.name_of(index)
