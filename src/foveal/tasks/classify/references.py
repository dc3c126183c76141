"""The training images as what others are compared with: to calibrate confidence, and to find a mistake's neighbours.

Frozen features are there already. Weights that change must see images again, so they see few.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.datasets.check import Summary
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.near_copies import group_numbers
from foveal.engine.hardware import Hardware
from foveal.tasks.classify.data import Features, Images
from foveal.tasks.classify.mistakes import Neighbours
from foveal.tasks.classify.model import Classifier
from foveal.tasks.classify.probe import frozen_batch_size

MOST_IMAGES = 512
"""More hardly change what is familiar."""
_FEWEST_SEEN_AGAIN = 96
_SHARE_SEEN_AGAIN = 1 / 8
"""A pass over this share of the images takes about a twenty-fifth of an epoch."""


class Sample(NamedTuple):
    """Some training images of every class."""

    features: Tensor
    groups: Tensor
    """[N], with the same number for near copies."""


@dataclass
class References:
    train: Images
    val: Images
    summaries: Mapping[LabelledImage, Summary]
    hardware: Hardware
    _groups: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    @property
    def seen_again(self) -> int:
        """How many images `new_sample` passes through the model."""
        return min(len(self.train), MOST_IMAGES, max(_FEWEST_SEEN_AGAIN, round(_SHARE_SEEN_AGAIN * len(self.train))))

    def frozen_sample(self, frozen: Features) -> Sample:
        indices = frozen.images.balanced(MOST_IMAGES)
        features = torch.stack([frozen.features[at] for at in indices]).to(self.hardware.device, torch.float32)
        return Sample(features, self._copies(indices))

    def new_sample(self, model: Classifier) -> Sample:
        indices = self.train.balanced(self.seen_again)
        return Sample(
            torch.cat([model.features(each) for each in self._batches(self.train, indices)]), self._copies(indices)
        )

    def frozen_neighbours(self, model: Classifier, mistakes: list[int], train: Features, val: Features) -> Neighbours:
        def gists(rows: Sequence[Tensor]) -> Tensor:
            return torch.stack([model.gist(row[0]) for row in rows])

        return Neighbours.among(self.train.samples, gists(train.features), gists([val.features[at] for at in mistakes]))

    @torch.no_grad()
    def neighbours(self, model: Classifier, mistakes: list[int], seconds: float) -> Neighbours:
        """Those of as many of the first `mistakes`, and among as many training images, as `seconds` allow."""
        start = time.monotonic()

        def gists(images: Images, indices: Sequence[int], deadline: float) -> Tensor:
            rows = []
            for batch in self._batches(images, indices):
                rows.append(model.gist(model.pooled(batch)[:, 0]).cpu())
                if time.monotonic() > deadline:
                    break
            return torch.cat(rows)

        wrong = gists(self.val, mistakes, start + seconds / 3)
        return Neighbours.among(self.train.samples, gists(self.train, range(len(self.train)), start + seconds), wrong)

    def _batches(self, images: Images, indices: Sequence[int]) -> Iterator[Tensor]:
        size = frozen_batch_size(images.size, self.hardware)
        for start in range(0, len(indices), size):
            yield torch.stack([images[at] for at in indices[start : start + size]]).to(self.hardware.device)

    def _copies(self, sample: list[int]) -> Tensor:
        """A number for each image of the sample, which its near copies share."""
        if (key := tuple(sample)) not in self._groups:
            descriptors = [self.summaries[self.train.samples[at]].descriptor for at in sample]
            self._groups[key] = torch.tensor(group_numbers(descriptors))
        return self._groups[key]
