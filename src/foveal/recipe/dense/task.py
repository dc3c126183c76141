"""What the engine sees of the tasks that take images of any size: one stage on crops, validated on whole images."""

import dataclasses
import functools
import math
from abc import abstractmethod
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from foveal.base.errors import counted
from foveal.base.pictures import picture_of
from foveal.base.reading import ArrayCache
from foveal.datasets import Need
from foveal.datasets.dataset import LabelledImage, shuffled
from foveal.engine.evaluation import spread
from foveal.engine.task import Objective, Stage
from foveal.nn.augment import noisy, recoloured
from foveal.nn.backbones import TOKEN_STRIDE
from foveal.nn.encoders import TOKEN_STEPS, TokenEncoder
from foveal.predict.network import DenseArchitecture, on_grid
from foveal.predict.predictor import Description
from foveal.predict.scale import GAUGE_IMAGES, Resizer, ScaleGauge
from foveal.recipe.config import DenseConfig
from foveal.recipe.dense.data import Crop, Crops, Tiles, Views
from foveal.recipe.dense.network import DenseNetwork, labelled_pixels
from foveal.recipe.dense.pseudo_labels import Labeller, PseudoLabels
from foveal.recipe.dense.recipe import Scales, pixel_recipe
from foveal.recipe.dense.regions import region_thumbnails
from foveal.recipe.features import megabytes_for_images
from foveal.recipe.mirroring import may_mirror
from foveal.recipe.plan import Recipe
from foveal.recipe.scoring import ImageScoring
from foveal.recipe.task import class_weights
from foveal.recipe.taught import TaughtTask

_CALIBRATION_CROPS = 6
_STUDENT_EPOCHS = 8
"""A student gets the largest size that leaves it this many epochs. Pixels gain it more than further ones do."""
_STUDENT_BACKBONE_SHARE = 0.015
"""A small network has few weights to spare. At a tenth of the decoder's rate it loses much of what it knew."""


class DenseTask(TaughtTask[DenseConfig]):
    """A task on the tiles of whole images. A subclass cuts its crops from them."""

    hint_weight = 4.0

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
        working = list(map(self.architecture.working_size, sizes))
        self.tiles = Tiles(train, sizes, working, self.architecture, self.spec.need, cache)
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
        self.scoring = self.scoring_of(self.description, val[: config.val_samples])

    def scoring_of(self, description: Description[Any], images: list[LabelledImage]) -> Any:
        return cast(type[ImageScoring], self.spec.scoring.load())(description, self.checked.data, images)

    def _scale_gauge(self) -> ScaleGauge | None:
        if self.context.resuming:
            return self.stored_description().scale_gauge
        sample = [picture_of(self.tiles[at].image) for at in spread(len(self.tiles), GAUGE_IMAGES)]
        return ScaleGauge.fit(sample, self.scales.sides, self.architecture.size)

    def student_recipe(self, recipe: Recipe) -> Recipe:
        config = self.config
        recipe = dataclasses.replace(recipe, least_epochs=_STUDENT_EPOCHS, epochs=5 * _STUDENT_EPOCHS)
        if config.teacher and not config.is_sized:  # it enlarges images no more than its teacher does
            recipe = recipe.up_to(max(round(self.scales.side), self.teacher.description.architecture.size))
        # The statistics of a few crops are so noisy that live batch norms would undo much of the pretraining.
        return recipe.with_settings(freeze="norms", backbone_share=_STUDENT_BACKBONE_SHARE)

    def build_model(self) -> nn.Module:
        """A student starts with its teacher's decoder and heads, where their shapes agree."""
        model = super().build_model()
        if self.config.hint_weight and not (self.config.init or self.context.resuming):
            self.teacher.lend_heads(model, () if self.teacher.classes == self.classes else self.class_layers(model))
        return model

    def plan_in_words(self) -> str:
        how = "trained with the decoder" if self.config.tune_layers else "frozen"
        how += f", on {counted(self.config.views, 'view')} of each image" if self.config.views else ""
        return f"{self.backbone.name}, {how}; a typical image has a mean side of {self.architecture.size} px"

    def augmented(self, batch: Any) -> Any:
        """What is added to a batch on the device."""
        unit = 1 if batch.tokens.is_floating_point() else TOKEN_STEPS
        return recoloured(batch._replace(tokens=noisy(batch.tokens, unit * (self.config.noise or 0))))

    @abstractmethod
    def crops_of(self, tiles: Tiles) -> Any:
        """The training crops, as a dataclass with the fields `tokens` and `hints`."""

    def train_data(self) -> Any:
        return self.crops_of(self.tiles)

    def stage_data(self, encoder: TokenEncoder, with_unlabelled: bool) -> tuple[Any, Dataset[Any]]:
        """The crops, cut from the cached tokens of as many views as the budget allows or with the teacher's hints."""
        crops = self.crops_of(self._with_unlabelled() if with_unlabelled else self.tiles)
        if self.config.views:
            tokens = self.cached_tokens(encoder, Views(self.tiles, self.config), self._calibration(), batch_size=1)
            self.context.warn_of_short_budget(len(tokens), len(self.tiles), "tile")
            crops = dataclasses.replace(crops, tokens=tokens)
        return dataclasses.replace(crops, hints=self._hints), self.val_data()

    def _calibration(self) -> list[Tensor]:
        return [each.image[0] for each in self.context.batches(self.train_data(), _CALIBRATION_CROPS, 1, self.collate)]

    @functools.cached_property
    def _quick_teacher(self) -> Any:
        return self.teacher.quantised(self._calibration())

    @functools.cached_property
    def _hints(self) -> list[Tensor]:
        """The teacher's features [h, w, D] of the first tiles. It sees them no larger than it saw its own."""
        if not self.config.hint_weight:
            return []
        teacher = self._quick_teacher.network.module
        zoom = min(1.0, self.teacher.description.architecture.size / self.architecture.size)

        def hint(images: Tensor) -> Tensor:
            size = [on_grid(zoom * side) for side in images.shape[2:]]
            images = F.interpolate(images / 255, size, mode="bilinear", antialias=images.is_cpu)
            return teacher.hint(images).permute(0, 2, 3, 1).half().contiguous()

        cells = math.prod(self.tiles[0].size) / TOKEN_STRIDE**2
        room = int((self.config.cache_mb << 20) / (2 * teacher.hint_width * cells * zoom**2))
        tiles = Subset(
            Views(self.tiles, dataclasses.replace(self.config, views=1)), range(len(self.tiles))[: room or 1]
        )
        hints = self.from_teacher("hints", tiles, hint, batch_size=1)
        self.note_taught(len(hints), len(self.tiles), "labelled tile")
        return hints

    def _with_unlabelled(self) -> Tiles:
        """The tiles, and after them those of as many unlabelled images as the teacher has time to label."""
        resizer = Resizer(self.architecture, self.description.scale_gauge)
        labeller = Labeller(self._quick_teacher, self.checked.data.classes, resizer)

        def label(index: Tensor) -> Tensor:
            content = labeller(self.unlabelled[int(index)].read_image())
            return torch.frombuffer(bytearray(content), dtype=torch.uint8)[None]

        rows = self.from_teacher("labels", range(len(self.unlabelled)), label, batch_size=1)
        labels = [PseudoLabels(row.numpy().tobytes()) for row in rows]
        self.note_taught(len(labels), len(self.unlabelled), "unlabelled image")
        images = [
            dataclasses.replace(image, labels_for=own) for image, own in zip(self.unlabelled, labels, strict=False)
        ]
        return dataclasses.replace(
            self.tiles,
            images=self.tiles.images + images,
            sizes=self.tiles.sizes + [each.size for each in labels],
            working=self.tiles.working + [each.working for each in labels],
        )

    def hint_losses(self, model: nn.Module, features: Tensor, batch: Any, weights: Any = 1) -> dict[str, Tensor]:
        """The loss of the student's map [B, C, H/16, W/16] against the teacher's, if there is one."""
        return self.matching_loss(model, features.permute(0, 2, 3, 1), batch.hint, weights)


class PixelTask(DenseTask):
    """A task whose network has a semantic head."""

    scratch_backbone = "hrnet_w18_small"

    def recipe(self) -> Recipe:
        return pixel_recipe(self.config, self.backbone, self.context.hardware, self.scales)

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

    def crops_of(self, tiles: Tiles) -> Crops:
        return Crops(tiles, self.config, self.crop_size)

    def units(self, batch: Crop) -> dict[str, float]:
        return {"semantic": labelled_pixels(batch.classes).item()}

    def stages(self, model: DenseNetwork) -> list[Stage]:
        objectives = [Objective(self.loss, self.layer_rates(model, model.pyramid))]
        compilable = [*model.pyramid.compilable(), model.pyramid.decoder]
        stage = Stage("train", objectives, on_device=self.augmented, compilable=compilable)
        return self.staged(stage, functools.partial(self.stage_data, model.pyramid))
