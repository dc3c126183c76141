"""`classify` as the engine sees it: a head fitted on frozen features, then fine-tuning."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.data.cache import ArrayCache
from foveal.data.findings import Findings
from foveal.engine.context import Context
from foveal.engine.task import Counts, Losses, Objective, Stage, Task
from foveal.nn import dinov2
from foveal.nn.backbones import decayed_rates, layers_of
from foveal.report.panels import Panel
from foveal.tasks.classify import metrics
from foveal.tasks.classify.check import Inspection, Sound, decoded_side, review
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.data import Augment, Images
from foveal.tasks.classify.frozen import FrozenStage
from foveal.tasks.classify.listing import Sample, list_samples, with_validation
from foveal.tasks.classify.loss import label_loss, mix, teacher_loss
from foveal.tasks.classify.model import Architecture, Classifier
from foveal.tasks.classify.plan import FROM_SCRATCH, Facts, plan
from foveal.tasks.classify.teacher import Teacher
from foveal.tasks.image_config import ALL_LAYERS, CHECK_SHARE
from foveal.tasks.origin import Origin
from foveal.tasks.weighting import class_weights

_FEATURE_DROPOUT = 0.5


class ClassifyTask(Task):
    name = "classify"
    metric = "top1"

    def __init__(self, data: Path) -> None:
        self.data = data
        self.names: list[str] = []
        """The classes, and after them the labels that only validation has."""

    def prepare(self, context: Context) -> ClassifyConfig:
        self.context = context
        origin = Origin.of(context, self.name)
        config = origin.inherited(cast(ClassifyConfig, context.config))
        config = config.filled(model=dinov2.SMALL if config.pretrained else FROM_SCRATCH)
        backbone = origin.backbone(config)
        side = decoded_side(config.size or backbone.size)
        cache = ArrayCache[Any](config.cache_mb)
        config, self.sound = self._check(config, side, cache)
        self.weights = origin.weights(config)

        train, val = ([s for s in self.sound if s.split == split] for split in ("train", "val"))
        if not context.settled:
            typical = statistics.median((w * h) ** 0.5 for w, h in (self.sound[s].size for s in train))
            has_head = origin.classes == self.classes and origin.has_same_backbone(config)
            config = plan(config, backbone, Facts(len(train), len(val), round(typical), has_head), context)
        self.config, size = config, config.size or backbone.size
        self.architecture = Architecture(backbone.name, size, config.blocks)
        if decoded_side(size) != side:  # predictions decode for the final size, and training must see the same
            cache = ArrayCache[Any](0)
        self.train = self.images(train, size, cache)
        self.val = self.images(val[: config.val_samples], size, cache)
        self.class_weights = class_weights(torch.tensor(self.train.labels).bincount(), config.class_weights)
        self.teacher = Teacher(Path(config.teacher), self.classes, context.hardware.device) if config.teacher else None
        self._say_plan(len(val))
        return config

    def _check(
        self, config: ClassifyConfig, side: int, cache: ArrayCache
    ) -> tuple[ClassifyConfig, dict[Sample, Sound]]:
        findings, context = Findings(), self.context
        samples = [s for s in with_validation(list_samples(self.data, findings), findings) if s.split != "test"]
        inspection, seconds = Inspection(samples, side, cache), context.seconds_left()
        reached = len(samples)
        if seconds is not None and not context.settled and config.max_images is None:
            reached = context.agreed(inspection.run(seconds=CHECK_SHARE * seconds))
        if reached < len(samples):
            config = config.filled(max_images=reached)
            findings.warnings.append(
                f"The budget is too short for one pass over the data: using {reached:,} of {len(samples):,} images."
            )
        inspection.run(config.max_images)
        sound = inspection.sound(findings)
        self.classes = review(self.data, sound, findings)
        self.names = list(self.classes)
        context.accept(findings)
        return config, sound

    def images(self, samples: list[Sample], size: int, cache: ArrayCache) -> Images:
        self.names += sorted({sample.label for sample in samples} - set(self.names))
        index = {name: number for number, name in enumerate(self.names)}
        return Images(samples, [index[sample.label] for sample in samples], size, cache)

    def _say_plan(self, val_images: int) -> None:
        config, model = self.config, self.architecture
        depth = f" ({model.blocks} blocks)" if model.blocks else ""
        tuned = {0: "the head", ALL_LAYERS: "all layers"}.get(config.tune_layers or 0, f"{config.tune_layers} layers")
        stages = f"fit a head on frozen features, then tune {tuned}" if config.fit_head else f"train {tuned}"
        self.context.note(f"Plan: {model.backbone}{depth} at {model.size} px; {stages}.")
        if len(self.val) < val_images:
            self.context.note(
                f"Validating on a fixed {len(self.val):,} of {val_images:,} images; foveal eval uses all."
            )

    def build_model(self) -> Classifier:
        return Classifier(self.architecture, len(self.classes), self.weights)

    def train_data(self) -> Images:
        return dataclasses.replace(self.train, augment=Augment(self.config, self.train.size))

    def val_data(self) -> Images:
        return self.val

    def stages(self, model: Classifier) -> list[Stage]:
        config = self.config
        layers = layers_of(model.backbone)[-config.tune_layers :] if config.tune_layers else []
        rates = dict.fromkeys(model.heads.parameters(), 1.0) | decayed_rates(layers, 1.0, config.layer_decay or 1.0)
        stays_frozen = not layers and not self.teacher and not config.asks_for_augmentation
        frozen = FrozenStage(model, self.train, self.val, self.class_weights, self.context, stays_frozen)
        tune = Stage("tune", [Objective(self.loss, rates)], data=frozen.data if stays_frozen else None)
        return [Stage("head", data=frozen.data, start=frozen.fit_heads), tune] if config.fit_head else [tune]

    def loss(self, model: Classifier, batch: dict[str, Tensor]) -> Losses:
        config, labels = self.config, batch["label"]
        targets = F.one_hot(labels, len(self.classes)) * self.class_weights.to(labels.device)
        if "features" in batch:
            features = batch["features"]
        else:
            images, targets = mix(batch["image"] / 255, targets, config.mixup or 0.0, config.cutmix or 0.0)
            features = model.features(images)
        # A head that was fitted in closed form gets every training image right, and so would learn nothing more.
        logits = model.head_logits(features, _FEATURE_DROPOUT if config.fit_head and config.blocks else 0.0)
        if self.teacher is None:
            return label_loss(logits.mean(1), targets, config.label_smoothing)
        taught = teacher_loss(logits[:, -1], self.teacher(images), config.distill, config.temperature)
        return {
            "labels": (1 - config.distill_weight) * label_loss(logits[:, 0], targets, config.label_smoothing),
            "teacher": config.distill_weight * taught,
        }

    def count(self, model: Classifier, batch: dict[str, Tensor], samples: int) -> Counts:
        features = batch["features"] if "features" in batch else model.features(batch["image"])
        return metrics.count(model.head_logits(features).mean(1), batch["label"], batch["index"])

    def score(self, counts: Counts) -> dict[str, Any]:
        return metrics.score(counts, self.names)

    def panels(self, model: Classifier, counts: Counts) -> list[Panel]:
        return metrics.panels(counts, self.names, self.val)

    def fingerprint(self) -> dict[str, str]:
        return {s.name: f"{sound.file_digest} {s.split} {s.label}" for s, sound in self.sound.items()}

    def describe(self) -> dict[str, Any]:
        size = self.architecture.size
        return {
            "architecture": dataclasses.asdict(self.architecture),
            "classes": self.classes,
            "preprocessing": {
                "short_side": decoded_side(size),
                "squash_to": size,
                **Origin.normalisation(self.architecture.backbone),
            },
        }
