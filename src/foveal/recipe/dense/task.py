"""What the engine sees of the tasks that take images of any size: one stage on crops, validated on whole images."""

import dataclasses
import functools
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from foveal.base.errors import counted
from foveal.base.pictures import picture_of
from foveal.base.reading import ArrayCache
from foveal.datasets import Need
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.splits import interleave
from foveal.engine.evaluation import spread
from foveal.engine.task import Objective, Stage
from foveal.nn.augment import noisy, recoloured
from foveal.nn.encoders import TOKEN_STEPS, TokenEncoder
from foveal.predict.network import DenseArchitecture
from foveal.predict.predictor import Description
from foveal.predict.scale import GAUGE_IMAGES, ScaleGauge
from foveal.recipe.config import DenseConfig
from foveal.recipe.dense.data import Crop, Crops, Tiles, Views
from foveal.recipe.dense.network import DenseNetwork, labelled_pixels
from foveal.recipe.dense.recipe import Scales, recipe
from foveal.recipe.dense.regions import region_thumbnails
from foveal.recipe.features import megabytes_for_images
from foveal.recipe.mirroring import may_mirror
from foveal.recipe.plan import Recipe
from foveal.recipe.scoring import ImageScoring
from foveal.recipe.task import ImageTask, class_weights

_CALIBRATION_CROPS = 6


class DenseTask(ImageTask[DenseConfig]):
    """A task on the tiles of whole images. A subclass cuts its crops from them."""

    @functools.cached_property
    def scales(self) -> Scales:
        summaries = [self.checked.usable[image] for image in shuffled(self.checked.splits["train"])]
        areas = (
            [area for summary in summaries for _, area in summary.objects] if self.spec.need is not Need.PIXELS else []
        )
        sides = [(summary.size[0] * summary.size[1]) ** 0.5 for summary in summaries]
        aspect = float(np.median([max(summary.size) / min(summary.size) for summary in summaries]))
        return Scales(sides, aspect, float(np.median(areas)) ** 0.5 if areas else None)

    @property
    def crop_size(self) -> int:
        return self.config.crop_size or 256

    def architecture_at(self, size: int) -> DenseArchitecture:
        config = self.config
        return DenseArchitecture(self.backbone.name, size, config.blocks, config.scale or None, channels=self.channels)

    def category_ids(self) -> list[tuple[int, int]]:
        return sorted(self.checked.data.category_ids.items())

    def set_up(self) -> None:
        assert self.spec.need
        config = self.config
        train, val = (shuffled(self.checked.splits[split]) for split in ("train", "val"))
        size = config.size or round(self.scales.side)
        self.architecture = self.architecture_at(size)

        token_bytes = (config.views or 0) * len(train) * self.recipe().view_bytes(size)
        cache = ArrayCache[np.ndarray](megabytes_for_images(config.cache_mb, token_bytes))
        sizes = [self.checked.usable[image].size for image in train]
        self.tiles = Tiles(train, sizes, self.architecture, self.spec.need, cache)
        if self.context.hardware.workers:
            cache.fill(self.tiles.__getitem__, len(self.tiles))

        self.description = Description(
            task=self.name,
            architecture=self.architecture,
            classes=self.classes,
            category_ids=self.category_ids(),
            scale_gauge=self._scale_gauge(),
            labels=config.label_options,
            preprocessing=self.backbone.normalisation,
        )
        scoring = cast(type[ImageScoring], self.spec.scoring.load())
        self.scoring = scoring(self.description, self.checked.data, val[: config.val_samples])

    def _scale_gauge(self) -> ScaleGauge | None:
        if self.context.resuming:
            return self.stored_description().scale_gauge
        sample = [picture_of(self.tiles[at].image) for at in spread(len(self.tiles), GAUGE_IMAGES)]
        return ScaleGauge.fit(sample, self.scales.sides, self.architecture.size)

    def plan_in_words(self) -> str:
        how = "trained with the decoder" if self.config.tune_layers else "frozen"
        how += f", on {counted(self.config.views, 'view')} of each image" if self.config.views else ""
        return f"{self.backbone.name}, {how}; a typical image has a mean side of {self.architecture.size} px"

    def augmented(self, batch: Any) -> Any:
        """What is added to a batch on the device."""
        unit = 1 if batch.tokens.is_floating_point() else TOKEN_STEPS
        return recoloured(batch._replace(tokens=noisy(batch.tokens, unit * (self.config.noise or 0))))

    def with_tokens(self, crops: Any, encoder: TokenEncoder) -> Any:
        """The data set `crops`, cut from the cached tokens of as many views as the budget allows."""
        calibration = [each.image[0] for each in self.context.batches(crops, _CALIBRATION_CROPS, 1, self.collate)]
        tokens = self.cached_tokens(encoder, Views(self.tiles, self.config), calibration, batch_size=1)
        self.context.warn_of_short_budget(len(tokens), len(self.tiles), "tile")
        return dataclasses.replace(crops, tokens=tokens)


class PixelTask(DenseTask):
    """A task whose network has a semantic head."""

    scratch_backbone = "hrnet_w18_small"

    def recipe(self) -> Recipe:
        return recipe(self.config, self.backbone, self.context.hardware, self.scales)

    def set_up(self) -> None:
        super().set_up()
        self.pixels = np.array([self.checked.usable[image].pixels for image in self.tiles.images])
        weights = class_weights(torch.from_numpy(self.pixels.sum(0)), self.config.class_weights)
        self.class_weights = weights.to(self.context.hardware.device)

    def may_mirror(self) -> bool:
        thumbnails = region_thumbnails(self.tiles, self.pixels, self.tiles.__getitem__)
        return may_mirror(thumbnails, self.classes, self.context, needs_proof=False)

    def class_layers(self, model: DenseNetwork) -> list[nn.Module]:
        return [model.coarse_classes, model.fine_classes]

    def train_data(self) -> Crops:
        return Crops(self.tiles, self.config, self.crop_size)

    def units(self, batch: Crop) -> dict[str, float]:
        return {"semantic": labelled_pixels(batch.classes).item()}

    def stages(self, model: DenseNetwork) -> list[Stage]:
        objectives = [Objective(self.loss, self.layer_rates(model, model.pyramid))]
        data = functools.partial(self._data_with_tokens, model) if self.config.views else None
        compilable = [*model.pyramid.compilable(), model.pyramid.decoder]
        return [Stage("train", objectives, data=data, on_device=self.augmented, compilable=compilable)]

    def _data_with_tokens(self, model: DenseNetwork) -> tuple[Crops, Dataset[Any]]:
        return self.with_tokens(self.train_data(), model.pyramid), self.val_data()


def shuffled(images: list[LabelledImage]) -> list[LabelledImage]:
    """The images in a stable order in which every prefix is a fair sample."""
    return [images[at] for at in interleave([image.name for image in images])]
