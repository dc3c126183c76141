"""What the engine sees of both tasks: one stage on crops, validated on whole images."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from foveal.base.cache import ArrayCache
from foveal.base.errors import counted
from foveal.datasets import Need
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave
from foveal.engine.context import Context
from foveal.engine.evaluation import spread
from foveal.engine.folder import RunFolder
from foveal.engine.task import Objective, Stage
from foveal.nn.augment import recoloured
from foveal.nn.frozen import quickened
from foveal.nn.pyramid import TOKEN_STEPS, as_bytes, token_maps
from foveal.predict.architectures import DenseArchitecture
from foveal.predict.description import Description
from foveal.predict.scale import GAUGE_IMAGES, ScaleGauge
from foveal.recipe.checking import check_for_training, label_options
from foveal.recipe.dense import semantic
from foveal.recipe.dense.config import DenseConfig
from foveal.recipe.dense.data import Crops, Tiles, Views
from foveal.recipe.dense.network import DenseNetwork
from foveal.recipe.dense.plan import FROM_SCRATCH, Facts, plan
from foveal.recipe.dense.regions import region_thumbnails
from foveal.recipe.mirroring import may_mirror
from foveal.recipe.origin import Origin
from foveal.recipe.scoring import ImageScoring, ScoredImage, ScoredTask
from foveal.recipe.tokens import cached_tokens, megabytes_for_images, token_bytes
from foveal.recipe.tuning import compilable_parts, default_backbone, layer_rates, rate_below_a_decoder
from foveal.recipe.weighting import class_weights


class DenseTask(ScoredTask):
    finds_objects = False

    @property
    def need(self) -> Need:
        return Need.MASKS if self.finds_objects else Need.PIXELS

    def prepare(self, context: Context) -> DenseConfig:
        self.context = context
        origin = self.origin = Origin.of(context, self.name)
        config = origin.inherited(cast(DenseConfig, context.config))
        config = config.filled(model=default_backbone(config, context.hardware) if config.pretrained else FROM_SCRATCH)
        backbone = origin.backbone(config)
        data = read_labelled(self.data, label_options(config), need=self.need)
        config, self.checked = check_for_training(data, self.need, config, context, origin.history())
        self.weights = origin.weights(config)
        self.names, self.category_ids = self.checked.data.classes, self.checked.data.category_ids
        origin.tell_of_classes(self.names)

        train, val = (_shuffled(self.checked.splits[split]) for split in ("train", "val"))
        summaries = [self.checked.summaries[image.name] for image in train]
        areas = [area for summary in summaries for _, area in summary.objects] if self.finds_objects else []
        sides = [(summary.size[0] * summary.size[1]) ** 0.5 for summary in summaries]
        facts = Facts(sides, len(val), float(np.median(areas)) ** 0.5 if areas else None)
        config = config if context.settled else plan(config, backbone, facts, context)
        size = config.size or round(facts.side)
        self.architecture = DenseArchitecture(backbone.name, size, config.blocks, config.scale or None)
        sizes = [summary.size for summary in summaries]
        megabytes = megabytes_for_images(config, len(train) * token_bytes(backbone.name, size))
        self.tiles = Tiles(train, sizes, self.architecture, self.finds_objects, ArrayCache(megabytes))
        if context.hardware.workers:
            self.tiles.cache.fill(self.tiles.__getitem__, len(self.tiles))
        if config.flip is None:
            regions = region_thumbnails(self.tiles, np.array([summary.pixels for summary in summaries]))
            config = config.filled(flip=may_mirror(regions, self.names, context, needs_proof=False))
        self.config = config
        self.description = Description(
            task=self.name,
            architecture=self.architecture,
            classes=self.names,
            category_ids=sorted(self.category_ids.items()),
            scale_gauge=self._scale_gauge(facts),
            labels=label_options(config),
            preprocessing=Origin.normalisation(backbone.name),
        )
        scoring = cast(type[ImageScoring], self.spec.scoring.load())
        self.scoring = scoring(self.description, self.checked.data, val[: config.val_samples])
        pixels = torch.from_numpy(sum(summary.pixels for summary in summaries))
        self.class_weights = class_weights(pixels, config.class_weights).to(context.hardware.device)

        how = "frozen" if not config.tune_layers else "trained with the decoder"
        how += f", on {counted(config.views, 'view')} of each image" if config.views else ""
        context.note(f"Plan: {backbone.name}, {how}; a typical image has a mean side of {size} px.")
        context.note_validation(len(val[: config.val_samples]), len(val), "image")
        return config

    def _scale_gauge(self, facts: Facts) -> ScaleGauge | None:
        if self.context.resuming:
            stored = RunFolder(Path(self.config.out)).read_description().get("scale_gauge")
            return stored and ScaleGauge(**stored)
        sample = [Image.fromarray(self.tiles[at].image) for at in spread(len(self.tiles), GAUGE_IMAGES)]
        return ScaleGauge.fit(sample, facts.sides, self.architecture.size)

    def build_model(self) -> DenseNetwork:
        return DenseNetwork(self.architecture, len(self.names), self.weights)

    def initial_weights(self, model: DenseNetwork, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.origin.by_class_name(stored, model, [model.coarse_classes, model.fine_classes], self.names)

    def train_data(self) -> Crops:
        return Crops(self.tiles, self.config, self.config.crop_size or 256)

    def units(self, batch: dict[str, Tensor]) -> dict[str, float]:
        return {"semantic": semantic.labelled_pixels(batch["classes"]).item()}

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return samples if isinstance(samples[0], ScoredImage) else default_collate(samples)

    def stages(self, model: DenseNetwork) -> list[Stage]:
        config, backbone = self.config, model.pyramid.backbone
        rates = layer_rates(model, backbone, config, rate_below_a_decoder(config, self.architecture.backbone))
        data = functools.partial(self._cached_data, model) if config.views else None
        compilable = [*compilable_parts(backbone), model.pyramid.decoder]
        return [Stage("train", [Objective(self.loss, rates)], data=data, on_device=recoloured, compilable=compilable)]

    def _cached_data(self, model: DenseNetwork) -> tuple[Crops, Dataset[Any]]:
        context, pyramid, crops = self.context, model.pyramid, self.train_data()
        calibration = torch.stack([crops[at * len(crops) // 6]["image"] for at in range(6)]).to(context.hardware.device)
        maps = quickened(pyramid.backbone, token_maps, context.hardware.precision, pyramid.normalise(calibration))
        views = Views(self.tiles, self.config)
        tokens = cached_tokens(context, views, lambda each: as_bytes(maps(pyramid.normalise(each)).movedim(1, 3)), 1)
        context.warn_of_short_budget(len(tokens), len(self.tiles), "tile")
        return dataclasses.replace(crops, tokens=tokens), self.val_data()

    def levels(self, model: DenseNetwork, batch: dict[str, Tensor]) -> list[Tensor]:
        tokens = batch["tokens"].permute(0, 3, 1, 2) / TOKEN_STEPS if "tokens" in batch else None
        return model.pyramid(batch["image"], tokens)

    def fingerprint(self) -> dict[str, str]:
        return self.checked.fingerprint()


def _shuffled(images: list[LabelledImage]) -> list[LabelledImage]:
    """In a stable order in which every prefix is a fair sample."""
    return [images[at] for at in interleave([image.name for image in images])]
