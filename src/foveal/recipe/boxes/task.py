"""A detector as the engine sees it: both stages learn together on crops, and validation chooses the threshold."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from foveal.base.errors import counted
from foveal.engine.task import Counts, Losses, Objective, Stage
from foveal.labels.labels import BACKGROUND
from foveal.nn.backbones import Backbone
from foveal.nn.encoders import ReducedEncoder
from foveal.nn.inference import TorchNetwork
from foveal.predict.boxes import SCORE_STEPS
from foveal.predict.network import BoxArchitecture
from foveal.predict.options import ObjectOptions
from foveal.predict.predictor import Predictor
from foveal.recipe.boxes.data import IGNORED, BoxCrop, BoxCrops, padded, painted, tile_objects
from foveal.recipe.boxes.loss import Truth, cell_losses, proposals, refiner_losses
from foveal.recipe.boxes.network import BoxNetwork, Features
from foveal.recipe.boxes.recipe import BoxFacts, recipe, refining_little
from foveal.recipe.boxes.scoring import BoxScoring
from foveal.recipe.config import BoxConfig
from foveal.recipe.dense.data import Tiles
from foveal.recipe.dense.regions import region_thumbnails
from foveal.recipe.dense.task import DenseTask
from foveal.recipe.mirroring import may_mirror
from foveal.recipe.plan import Recipe
from foveal.recipe.task import class_weights

_REDUCTION_CROPS = 48
_REDUCTION_SIDE = 192
"""The tokens' principal components are fitted on so many crops of this side: about 7,000 tokens, in a few seconds."""
_FEW_OBJECTS = 30
_BACKGROUND_HINT = 0.1
"""Most of an image is background, whose features a student need not match well. An object's weigh up to 1 more."""


class BoxTask(DenseTask):
    scratch_backbone = "resnet18"
    pictures_share = 0.05
    hint_weight = 12.0
    config: BoxConfig
    scoring: BoxScoring

    def choose_backbone(self) -> Backbone:
        if self.start.earlier:
            self.config = self.config.filled(width=self.start.earlier.architecture.width)
        return super().choose_backbone()

    @property
    def is_rotated(self) -> bool:
        return False

    @functools.cached_property
    def _box_facts(self) -> BoxFacts:
        return BoxFacts.of([self.checked.usable[image] for image in self.checked.splits["train"]])

    def recipe(self) -> Recipe:
        return recipe(self.config, self.backbone, self.context.hardware, self.scales, self._box_facts, self.is_rotated)

    def student_recipe(self, recipe: Recipe) -> Recipe:
        return refining_little(super().student_recipe(recipe), self.scales, self._box_facts)

    def architecture_at(self, size: int) -> BoxArchitecture:
        assert self.config.width and self.config.proposals, "the plan has settled both"
        shared = vars(super().architecture_at(size))
        looks = self.config.looks or BoxArchitecture.looks
        return BoxArchitecture(
            **shared, width=self.config.width, proposals=self.config.proposals, looks=looks, rotated=self.is_rotated
        )

    def category_ids(self) -> list[tuple[int, int]]:
        return list(enumerate(own for _, own in super().category_ids()))

    def set_up(self) -> None:
        super().set_up()
        self._numbers = np.full(len(self.checked.data.classes), IGNORED)
        self._numbers[sorted(self.checked.data.category_ids)] = range(len(self.classes))
        self.objects = tile_objects(self.tiles, self._numbers)
        counts = self.checked.count("objects", "train")
        weights = class_weights(
            torch.tensor([max(1, counts[name]) for name in self.classes]), self.config.class_weights
        )
        self.class_weights = weights.double().numpy()

    def may_mirror(self) -> bool:
        counts = np.zeros((len(self.tiles.images), 1 + len(self.classes)), int)
        for (image, _), objects in zip(self.tiles.boxes, self.objects, strict=True):
            np.add.at(counts[image], 1 + objects.class_id[objects.class_id != IGNORED], 1)
        thumbnails = region_thumbnails(self.tiles, counts, lambda at: painted(self.tiles[at], self.objects[at]))
        return may_mirror(thumbnails, [BACKGROUND, *self.classes], self.context, needs_proof=False)

    def class_layers(self, model: BoxNetwork) -> list[nn.Module]:
        return [*model.proposer.classes, model.refiner.classes]

    def crops_of(self, tiles: Tiles) -> BoxCrops:
        objects = self.objects if tiles is self.tiles else tile_objects(tiles, self._numbers)
        return BoxCrops(tiles, objects, self.class_weights, self.config, self.crop_size)

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return DenseTask.collate(padded(samples) if isinstance(samples[0], BoxCrop) else samples)

    def stages(self, model: BoxNetwork) -> list[Stage]:
        stage = Stage(
            "train",
            [Objective(self.loss, self.layer_rates(model, model.encoder))],
            on_device=self.augmented,
            compilable=model.encoder.compilable(),
            after_validation=functools.partial(self._keep_threshold, model),
        )
        return self.staged(stage, functools.partial(self._data, model))

    def _data(self, model: BoxNetwork, with_unlabelled: bool) -> tuple[BoxCrops, Dataset[Any]]:
        """The encoder is fitted here, as its tokens are cached next. One that a checkpoint or `--init` gave is kept."""
        if isinstance(model.encoder, ReducedEncoder) and not model.encoder.is_fitted:
            crops = self.train_data()
            sample = dataclasses.replace(crops, side=min(crops.side, _REDUCTION_SIDE))
            images = (batch.image for batch in self.context.batches(sample, _REDUCTION_CROPS, 4, self.collate))
            model.encoder.fit(images)
            self.context.runtime.world.copy_from_main(model.encoder)
        return self.stage_data(model.encoder, with_unlabelled)

    def loss(self, model: BoxNetwork, batch: BoxCrop) -> Losses:
        return self.box_losses(model, batch, model.features(batch.image, batch.tokens))

    def box_losses(self, model: BoxNetwork, batch: BoxCrop, read: Features) -> dict[str, Tensor]:
        features, detail = read
        cells = model.proposer(features, detail)
        truth = Truth(batch.xyxy, batch.class_id)
        proposed = proposals(cells, truth, batch.image.shape[-1])
        logits, refined = model.refiner(batch.image, features, proposed)
        losses = cell_losses(cells, truth) | refiner_losses(proposed, logits, refined, truth)
        return losses | self.hint_losses(model, cells.middle, batch, cells.objectness() + _BACKGROUND_HINT)

    def predictor(self, model: nn.Module) -> Predictor[Any, Any]:
        """Validation has no use for the stored threshold, so the network is not asked for it."""
        return self.spec.predictor.load()(TorchNetwork(model), self.description, ObjectOptions())

    def _keep_threshold(self, model: BoxNetwork, counts: Counts) -> None:
        model.min_score.fill_(round(self.scoring.measure.threshold(counts["tally"]) * SCORE_STEPS))
        objects = sum(int(image.wanted[0].sum()) for image in counts["tally"].images)
        if objects < _FEW_OBJECTS:
            self.context.warn(
                f"The scores and the threshold rest on {counted(objects, 'object')}, so predicted counts may be far "
                "off. Put more labelled images in val, or raise --val-samples."
            )
