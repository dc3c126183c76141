"""`classify` as the engine sees it: a head fitted on frozen features, then fine-tuning."""

import dataclasses
import functools
import statistics
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

from foveal.base.errors import UsageError
from foveal.datasets.dataset import ImageCache, LabelledImage, LabelledSet, decoded_side
from foveal.datasets.splits import FingerprintEntry
from foveal.engine.folder import read_recipe
from foveal.engine.task import Counts, Losses, Objective, Stage
from foveal.labels.labels import Labels
from foveal.predict.classify import softmax
from foveal.predict.network import Architecture
from foveal.predict.predictor import Description
from foveal.recipe.config import ALL_LAYERS
from foveal.recipe.mirroring import may_mirror
from foveal.recipe.plan import Recipe
from foveal.recipe.task import class_weights
from foveal.recipe.taught import TaughtTask
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.data import Augment, Canvases, FeatureBatch, ImageBatch, Images
from foveal.tasks.classify.lessons import HINT_WIDTH, Lessons, lesson_of
from foveal.tasks.classify.loss import label_loss, mix, teacher_loss
from foveal.tasks.classify.model import Classifier
from foveal.tasks.classify.probe import CALIBRATION_IMAGES, HeadStage, feature_megabytes, frozen_batch_size
from foveal.tasks.classify.recipe import for_student, recipe
from foveal.tasks.classify.scoring import ClassifyScoring

_FEATURE_DROPOUT = 0.5
"""A head that was fitted on strong features gets every training image right, and would learn nothing without it."""
_LEAST_IMAGES_KEPT = 0.8
"""With this share of an earlier run's training images still there, a new fit of the head forgets little."""


class ClassifyTask(TaughtTask[ClassifyConfig]):
    scratch_backbone = "resnet10t"
    hint_weight = 1.0
    scoring: ClassifyScoring
    _lessons: Lessons | None = None

    def image_cache(self, data: LabelledSet) -> ImageCache:
        side = decoded_side(self.config.size or self.backbone.largest_size(self.context.hardware.is_large))
        images = sum(image.split != "test" for image in data.images)
        self._cache = ImageCache(side, max(0, self.config.cache_mb - feature_megabytes(self.backbone, images)))
        return self._cache

    @functools.cached_property
    def _known_classes(self) -> set[str]:
        """The classes for which `--init` brings a head. They are found before the plan chooses a depth."""
        has_backbone = self.start.has_backbone(self.backbone, self.config.blocks)
        return set(self.classes) & set(self.start.classes or ()) if has_backbone else set()

    def recipe(self) -> Recipe:
        sizes = [self.checked.usable[image].size for image in self.checked.splits["train"]]
        side = round(statistics.median((width * height) ** 0.5 for width, height in sizes))
        has_head = len(self._known_classes) == len(self.classes)
        return recipe(self.config, self.backbone, self.context.hardware, len(sizes), side, has_head)

    def student_recipe(self, recipe: Recipe) -> Recipe:
        return for_student(recipe)

    def set_up(self) -> None:
        if not self.context.settled:
            self.config = self.config.filled(keep_head=bool(self._known_classes) and self._lacks_earlier_images())
        config = self.config
        if config.randaugment and self.channels > 3:
            raise UsageError("--randaugment changes colours, and these images have more than three bands. Drop it.")
        size = config.size or self.backbone.size
        self.architecture = Architecture(self.backbone.name, size, config.blocks, channels=self.channels)
        side = decoded_side(size)
        # Predictions decode for the final size, and training must see the same.
        if side != self._cache.short_side and any(
            min(s.size) > decoded_side(None) for s in self.checked.usable.values()
        ):
            self._cache = ImageCache(side)
        steps = {"short_side": side, "squash_to": size, **self.backbone.normalisation}
        self.description = Description(
            task=self.name, architecture=self.architecture, classes=self.classes, preprocessing=steps
        )
        if config.label_column:
            self.description = self.description.model_copy(update={"labels": config.label_options})
        val = self.checked.splits["val"][: config.val_samples]
        self.scoring = self.scoring_of(self.description, val)
        self.train = self._images(self.checked.splits["train"])
        self.val = self._images(val)
        device = self.context.hardware.device
        self.class_weights = class_weights(torch.tensor(self.train.labels).bincount(), config.class_weights).to(device)

    def scoring_of(self, description: Description[Any], images: list[LabelledImage]) -> ClassifyScoring:
        side = decoded_side(description.architecture.size)
        is_cached = side == decoded_side(self.architecture.size)
        return ClassifyScoring(description, self.checked.data, images, self._cache if is_cached else ImageCache(side))

    def _lacks_earlier_images(self) -> bool:
        """Whether the run of `--init` learnt known classes from images that are gone. If not, a new fit is better."""
        earlier = self.start.folder
        if earlier.config.exists() and read_recipe(earlier.config).settings.get("keep_head"):
            return True
        here = {summary.descriptor.digest for summary in self.checked.usable.values()}
        entries = map(FingerprintEntry.parse, earlier.recorded_data().values())
        found = [
            each.digest in here for each in entries if each.split == "train" and each.labels in self._known_classes
        ]
        return not found or statistics.fmean(found) < _LEAST_IMAGES_KEPT

    def _images(self, samples: list[LabelledImage]) -> Images:
        numbers = {name: number for number, name in enumerate(self.scoring.names)}
        return Images(samples, [numbers[str(each.label)] for each in samples], self.architecture.size, self._cache)

    def may_mirror(self) -> bool:
        if self.config.stays_frozen:  # it sees each image once, as it is
            return False
        return may_mirror(self.train.thumbnails(), self.classes, self.context, needs_proof=True)

    def plan_in_words(self) -> str:
        config = self.config
        depth = f" ({config.blocks} blocks)" if config.blocks else ""
        tuned = {0: "the head", ALL_LAYERS: "all layers"}.get(config.tune_layers or 0, f"{config.tune_layers} layers")
        stages = f"fit a head on frozen features, then tune {tuned}" if config.fit_head else f"train {tuned}"
        return f"{self.backbone.name}{depth} at {self.architecture.size} px; {stages}"

    def class_layers(self, model: Classifier) -> list[nn.Module]:
        return [head.linear for head in model.heads]

    def train_data(self) -> Canvases:
        return self._stage_data(with_unlabelled=False)[0]

    def _stage_data(self, with_unlabelled: bool) -> tuple[Canvases, Dataset[Any]]:
        train = self.train
        if self.config.teacher:
            self._lessons = self._lessons or self._ask_teacher()
        if self._lessons and with_unlabelled and (guesses := self._lessons.guesses[len(train) :]):
            samples = train.samples + self.unlabelled[: len(guesses)]
            train = dataclasses.replace(train, samples=samples, labels=train.labels + guesses)
        self._augment = Augment(train, self.config, self.context.hardware)
        return self._augment.data(), self.val_data()

    def _ask_teacher(self) -> Lessons:
        size = self.teacher.description.architecture.size
        images = dataclasses.replace(self.train, samples=self.train.samples + self.unlabelled, size=size)
        teacher = self.teacher.quantised([images[at] for at in range(min(CALIBRATION_IMAGES, len(images)))])
        lesson = lesson_of(teacher.network.module, self.teacher.numbers_of(self.classes))
        rows = self.from_teacher("lessons", images, lesson, frozen_batch_size(size, self.context.hardware))
        self.note_taught(min(len(rows), len(self.train)), len(self.train), "labelled image")
        self.note_taught(max(0, len(rows) - len(self.train)), len(self.unlabelled), "unlabelled image")
        return Lessons.of(rows, max(len(rows), len(self.train)), self.config, self.context.hardware.device)

    def taught_width(self) -> int:
        return HINT_WIDTH

    def stages(self, model: Classifier) -> list[Stage]:
        config = self.config
        objectives = [Objective(self.loss, self.layer_rates(model, model))]
        frozen = HeadStage(model, self.train, self.val, self.class_weights, self.context, config.stays_frozen)
        if config.stays_frozen:
            tuning = [Stage("tune", objectives, data=frozen.data)]
        else:
            tune = Stage(
                "tune", objectives, on_device=lambda batch: self._augment(batch), compilable=model.compilable()
            )
            tuning = self.staged(tune, self._stage_data)
        fit = functools.partial(frozen.fit_heads, keeps_head=bool(config.keep_head))
        return [Stage("head", data=frozen.data, start=fit), *tuning] if config.fit_head else tuning

    def loss(self, model: Classifier, batch: ImageBatch | FeatureBatch) -> Losses:
        config, classes = self.config, len(self.classes)
        targets = F.one_hot(batch.label, classes) * self.class_weights
        if self._lessons:
            targets = torch.cat([targets, self._lessons.table[batch.number]], dim=1)
        if isinstance(batch, FeatureBatch):
            features = batch.features.float()
        else:
            images, targets = mix(batch.image, targets, config.mixup or 0.0, config.cutmix or 0.0)
            features = model.features(images)
        dropout = _FEATURE_DROPOUT if config.fit_head and self.backbone.has_strong_features else 0.0
        logits = model.head_logits(features, dropout)
        if not self._lessons:
            return label_loss(logits.mean(1), targets, config.label_smoothing)
        targets, taught, hint = targets.tensor_split([classes, 2 * classes], dim=1)
        return {
            "labels": (1 - config.distill_weight) * label_loss(logits[:, 0], targets, config.label_smoothing),
            "teacher": config.distill_weight * teacher_loss(logits[:, -1], taught, config.distill, config.temperature),
            **self.matching_loss(model, features[:, -1], hint),
        }

    def count(self, model: Classifier, batch: Any, samples: int) -> Counts:
        """Cached features are exact, so the head alone gives what the predictor would."""
        if not isinstance(batch, FeatureBatch):
            return super().count(model, batch, samples)
        size = (self.architecture.size,) * 2
        indices = batch.number.tolist()
        probabilities = softmax(model.head_logits(batch.features).mean(1).cpu().numpy())
        truths = (self.scoring.data.labels_of(index, size) for index in indices)
        return self.scoring.counts_of(indices, truths, (Labels(size, classes=row) for row in probabilities))
