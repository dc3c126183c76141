"""The objects of labelled images, as examples and as batches."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from foveal.base.grouping import grouped
from foveal.base.pictures import shown
from foveal.base.reading import ArrayCache
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.splits import interleave
from foveal.labels import masks, polygons
from foveal.labels.labels import Object
from foveal.nn.augment import colour_matrix
from foveal.nn.encoders import NO_TOKENS
from foveal.predict.crops import MOST_VERTICES, Example, Frame
from foveal.predict.network import OutlineArchitecture
from foveal.tasks.outline import recurrent, recurrent_loss
from foveal.tasks.outline.config import SMALLEST_AREA
from foveal.tasks.outline.network import Batch, Targets

# Mirrored first, then the quarter turns: with few views, most stay upright.
_TURNS = (0, 1, 5, 6, 2, 4, 3, 7)
_HINTED_SHARE = 0.25
_COLOUR_STRENGTH = 0.2


@dataclass(frozen=True, eq=False)
class Case:
    """An object with all that it takes to score an outline of it."""

    index: int
    item: Object
    frame: Frame
    example: Example

    @property
    def size(self) -> masks.Size:
        height, width = self.item.rle["size"]
        return width, height

    @property
    def nbytes(self) -> int:
        return self.example.pixels.nbytes


@dataclass
class Cases(Dataset[Case]):
    """Every object that is no crowd and not too small, in a stable order of which each prefix is a fair sample."""

    images: list[LabelledImage]
    places: list[tuple[int, int]]
    """Each object's image, and its number among that image's objects that are no crowds."""
    classes: list[str]
    side: int
    cache: ArrayCache[Case]

    @classmethod
    def of(cls, checked: CheckedSet, images: list[LabelledImage], side: int) -> "Cases":
        places = [
            (at, number)
            for at, image in enumerate(images)
            for number, (_, area) in enumerate(checked.usable[image].objects)
            if area >= SMALLEST_AREA
        ]
        order = interleave([f"{images[at].name}/{number}" for at, number in places])
        return cls(images, [places[at] for at in order], checked.data.classes, side, ArrayCache(0))

    def first(self, count: int | None, cache_mb: int) -> "Cases":
        return dataclasses.replace(self, places=self.places[:count], cache=ArrayCache(cache_mb))

    def __post_init__(self) -> None:
        self._by_image = grouped(range(len(self.places)), lambda index: self.places[index][0])

    def __len__(self) -> int:
        return len(self.places)

    def is_leaked(self, index: int) -> bool:
        return self.images[self.places[index][0]].is_leaked

    def __getitem__(self, index: int) -> Case:
        if case := self.cache.get(index):
            return case
        image, labels = self.images[self.places[index][0]].read()
        objects = [each for each in labels.objects if not each.crowd]

        def cut(at: int) -> Case:
            item = objects[self.places[at][1]]
            frame = Frame.around(masks.box_xywh(item.rle), image.size)
            return Case(at, item, frame, Example.of(shown(image), frame, self.side, item))

        # While the image is decoded, its other objects cost little.
        for sibling in self._by_image[self.places[index][0]]:
            if not self.cache.put(sibling, cut(sibling)):
                break
        return self.cache.get(index) or cut(index)

    def name_of(self, index: int) -> str:
        image, number = self.places[index]
        return f"{self.images[image].name}, object {number + 1}"


@dataclass(frozen=True)
class Augmentation:
    turns: int
    """How many of a square's symmetries to use: 1, 2 or 8."""
    looseness: float
    seed: int

    def view(self, example: Example, key: int, number: int) -> Example:
        """A fixed variation of the example that `key` names. The first two keep the box as it is."""
        is_loose = number >= 2 and number % 4 < 2 if self.turns == 8 else number >= self.turns
        generator = np.random.default_rng([self.seed, key, number])
        framed = example.loosened(generator, self.looseness) if is_loose and self.looseness else example.plain()
        return framed.turned(_TURNS[number % self.turns])


def image_of(view: Example) -> Tensor:
    """The bytes [3, S, S] of a crop without its border."""
    return torch.from_numpy(view.inputs(np.zeros((0, 2)))[0])


def training_sample(view: Example, architecture: OutlineArchitecture, tokens: Tensor = NO_TOKENS) -> Batch:
    generator = np.random.default_rng(np.random.randint(2**31))
    fixed = np.zeros((0, 2))
    if generator.random() < _HINTED_SHARE:  # the corners that a person would mend, so that corrections are heeded
        corners = polygons.simplified(view.polygon, 12)
        fixed = generator.permutation(corners)[: generator.geometric(0.4)]
    image, layout, hints = map(torch.from_numpy, view.inputs(fixed))
    mask = torch.from_numpy(np.ascontiguousarray(view.pixels[..., 3]))
    targets: Targets | tuple[()] = ()
    if architecture.preset:
        targets = recurrent_loss.targets(view.polygon, view.side // recurrent.CELL, MOST_VERTICES, generator)
    return Batch(image, layout, hints, mask, colour_matrix(_COLOUR_STRENGTH), tokens, targets)


@dataclass
class Views(Dataset[Tensor]):
    """The images of each object's first view, then of each one's second, for a frozen backbone to see once."""

    cases: Cases
    augmentation: Augmentation
    views: int

    def __len__(self) -> int:
        return len(self.cases) * self.views

    def __getitem__(self, index: int) -> Tensor:
        number, key = divmod(index, len(self.cases))
        return image_of(self.augmentation.view(self.cases[key].example, key, number))


@dataclass
class Samples(Dataset[Batch]):
    """Each object in a random view. With the `tokens` of the first `Views`, it is one of those."""

    cases: Cases
    architecture: OutlineArchitecture
    augmentation: Augmentation
    tokens: Sequence[Tensor] = ()
    suits_any_threads = True

    def __len__(self) -> int:
        return min(len(self.cases), len(self.tokens) or len(self.cases))

    def __getitem__(self, index: int) -> Batch:
        stored = range(index, len(self.tokens), len(self.cases))
        number = np.random.randint(len(stored) or 2**30)
        view = self.augmentation.view(self.cases[index].example, index, number)
        return training_sample(view, self.architecture, self.tokens[stored[number]] if stored else NO_TOKENS)

    def name_of(self, index: int) -> str:
        return self.cases.name_of(index)
