"""`classify` as the engine sees it: a head fitted on frozen features, then fine-tuning."""

import dataclasses
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from foveal.base.errors import UsageError
from foveal.datasets.dataset import ImageCache, LabelledImage, LabelledSet, decoded_side
from foveal.datasets.splits import FingerprintEntry
from foveal.engine.folder import read_recipe
from foveal.engine.task import Counts, Losses, Objective, Stage
from foveal.labels.labels import JOINER
from foveal.metrics.multi_label import MultiLabelMetric
from foveal.nn.backbones import Rung
from foveal.predict.network import ClassifierArchitecture
from foveal.predict.predictor import Description
from foveal.recipe.config import ALL_LAYERS
from foveal.recipe.mirroring import may_mirror
from foveal.recipe.plan import Recipe
from foveal.recipe.task import class_weights
from foveal.recipe.taught import TaughtTask
from foveal.recipe.trained import trained_predictor
from foveal.report.panels import Panel
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.data import Augment, Canvases, FeatureBatch, Features, ImageBatch, Images
from foveal.tasks.classify.lessons import HINT_WIDTH, Lessons, lesson_of
from foveal.tasks.classify.loss import as_choices, label_loss, mix, multi_label_loss, teacher_loss
from foveal.tasks.classify.mistakes import listed_mistakes
from foveal.tasks.classify.model import THRESHOLD_STEPS, Classifier
from foveal.tasks.classify.probe import CALIBRATION_IMAGES, HeadStage, feature_megabytes, frozen_batch_size
from foveal.tasks.classify.recipe import for_student, recipe
from foveal.tasks.classify.references import References
from foveal.tasks.classify.scoring import ClassifyScoring

_FEATURE_DROPOUT = 0.5
"""A head that was fitted on strong features gets every training image right, and would learn nothing without it."""
_LEAST_IMAGES_KEPT = 0.8
"""With this share of an earlier run's training images still there, a new fit of the head forgets little."""
_NEIGHBOURS_SHARE = 0.02
"""Where no frozen features are at hand, the report looks for nearest images for this share of the run's time."""
_LEAST_NEIGHBOURS_SECONDS = 1.0


class ClassifyTask(TaughtTask[ClassifyConfig]):
    scratch_backbone = "resnet10t"
    hint_weight = 1.0
    scoring: ClassifyScoring
    _lessons: Lessons | None = None

    @property
    def multi_label(self) -> bool:
        return self.checked.data.multi_label

    def image_cache(self, data: LabelledSet) -> ImageCache:
        side = decoded_side(self.config.size or self.backbone.largest_size(self.context.hardware.is_large))
        images = sum(image.split != "test" for image in data.images)
        self._cache = ImageCache(side, max(0, self.config.cache_mb - feature_megabytes(self.backbone, images)))
        return self._cache

    @functools.cached_property
    def _known_classes(self) -> set[str]:
        """The classes for which `--init` brings a head. They are found before the plan chooses a depth."""
        has_backbone = self.start.has_backbone(self.backbone, self.config.blocks)
        has_head = (
            has_backbone and self.start.earlier and self.start.earlier.architecture.multi_label == self.multi_label
        )
        return set(self.classes) & set(self.start.classes or ()) if has_head else set()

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
        self.architecture = self._architecture(Rung(size, config.blocks))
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
        val = self.checked.splits["val"][: config.val_samples]
        self.scoring = self.scoring_of(self.description, val)
        self.scoring.chooses_thresholds = True
        self.metric = self.scoring.metric
        self.train = self._images(self.checked.splits["train"])
        self.val = self._images(val)
        hardware = self.context.hardware
        self._counts = torch.tensor([label for labels in self.train.labels for label in labels]).bincount()
        self.class_weights = class_weights(self._counts, config.class_weights).to(hardware.device)
        self._references = References(self.train, self.val, self.checked.usable, hardware)
        if val and not config.stays_frozen:
            self.pictures_share = ClassifyScoring.pictures_share + self._references.seen_again / len(val)
        if config.minutes and not (config.stays_frozen or config.fit_head):
            self.closing_seconds = _NEIGHBOURS_SHARE * 60 * config.minutes

    def _architecture(self, rung: Rung) -> ClassifierArchitecture:
        if self.context.resuming:
            familiarity = self.stored_description().architecture.familiarity
        else:
            familiarity = "stages" if self.backbone.shows_stages(rung) else "features"
        return ClassifierArchitecture(self.backbone.name, *rung, self.multi_label, familiarity, channels=self.channels)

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
            each.digest in here for each in entries if each.split == "train" and self._has_known_class(each.labels)
        ]
        return not found or statistics.fmean(found) < _LEAST_IMAGES_KEPT

    def _has_known_class(self, label: str) -> bool:
        return not self._known_classes.isdisjoint(label.split(JOINER) if self.multi_label else [label])

    def _images(self, samples: list[LabelledImage]) -> Images:
        """A class that only val has is left out of the labels. Its scoring has its own."""
        numbers = {name: number for number, name in enumerate(self.scoring.names[: len(self.classes)])}
        labels = [[numbers[name] for name in each.class_names or () if name in numbers] for each in samples]
        return Images(samples, labels, len(self.classes), self.architecture.size, self._cache)

    def may_mirror(self) -> bool:
        if self.config.stays_frozen:  # it sees each image once, as it is
            return False
        return may_mirror(self.train.thumbnails(), [*self.classes, "no label"], self.context, needs_proof=True)

    def plan_in_words(self) -> str:
        config = self.config
        depth = f" ({config.blocks} blocks)" if config.blocks else ""
        tuned = {0: "the head", ALL_LAYERS: "all layers"}.get(config.tune_layers or 0, f"{config.tune_layers} layers")
        stages = f"fit a head on frozen features, then tune {tuned}" if config.fit_head else f"train {tuned}"
        return f"{self.backbone.name}{depth} at {self.architecture.size} px; {stages}"

    def build_model(self) -> nn.Module:
        """A multi-label head starts at each class's share of the images, which would take many steps to learn."""
        model: Any = super().build_model()
        for head in model.heads if self.multi_label else ():
            head.linear.bias.detach().copy_(((self._counts + 1) / (len(self.train) + 2)).logit())
        return model

    def initial_weights(self, model: nn.Module, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Earlier thresholds may be of other classes. The earlier sharpness holds only for the same ones."""
        stale = ("thresholds", *["sharpness"] * (self._known_classes != set(self.classes)))
        return super().initial_weights(
            model, {name: each for name, each in stored.items() if not name.startswith(stale)}
        )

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
        module, numbers = teacher.network.module, self.teacher.numbers_of(self.classes)
        lesson = lesson_of(module, numbers)
        rows = self.from_teacher("lessons", images, lesson, frozen_batch_size(size, self.context.hardware))
        self.note_taught(min(len(rows), len(self.train)), len(self.train), "labelled image")
        self.note_taught(max(0, len(rows) - len(self.train)), len(self.unlabelled), "unlabelled image")
        thresholds = module.plain_thresholds()[numbers].cpu() if self.multi_label else None
        return Lessons.of(rows, max(len(rows), len(self.train)), self.config, thresholds, self.context.hardware.device)

    def taught_width(self) -> int:
        return HINT_WIDTH

    def stages(self, model: Classifier) -> list[Stage]:
        config = self.config
        self._frozen = HeadStage(model, self.train, self.val, self.class_weights, self.context, config.stays_frozen)
        keep_thresholds = functools.partial(self._keep_thresholds, model)
        head = Stage("head", data=self._frozen.data, start=self._fit_on_frozen, after_validation=keep_thresholds)
        tune = Stage(
            "tune",
            [Objective(self.loss, self.layer_rates(model, model))],
            calibrate=functools.partial(self._calibrate, model) if self.architecture.familiarity else None,
            after_validation=keep_thresholds,
        )
        if config.stays_frozen:
            tuning = [dataclasses.replace(tune, data=head.data, start=None if config.fit_head else head.start)]
        else:
            tune = dataclasses.replace(
                tune, on_device=lambda batch: self._augment(batch), compilable=model.compilable()
            )
            tuning = self.staged(tune, self._stage_data)
        return [head, *tuning] if config.fit_head else tuning

    @torch.no_grad()
    def _fit_on_frozen(self) -> None:
        model = self._frozen.model
        if self.config.fit_head:
            self._frozen.fit_heads(bool(self.config.keep_head))
        if self.architecture.familiarity:
            features, groups = self._references.frozen_sample(self._frozen.data()[0])
            model.familiarity.fit(model.looks(features), groups)
            if self.config.fit_head:
                model.sharpness.remember(model.head_logits(features).mean(1))

    def _calibrate(self, model: Classifier, data: Canvases | Features) -> None:
        """Set what confidence follows from, for the weights as they are now."""
        if isinstance(data, Features):
            features = self._references.frozen_sample(data).features
        else:
            features, groups = self._references.new_sample(model)
            model.familiarity.fit(model.looks(features), groups)
        model.sharpness.restore(model.head_logits(features).mean(1))

    def _keep_thresholds(self, model: Classifier, counts: Counts) -> None:
        if isinstance(measure := self.scoring.measure, MultiLabelMetric):
            model.thresholds.copy_(torch.from_numpy(measure.thresholds(counts["tally"]) * THRESHOLD_STEPS).round())

    def loss(self, model: Classifier, batch: ImageBatch | FeatureBatch) -> Losses:
        config, targets = self.config, batch.label
        if self._lessons:
            targets = torch.cat([targets, self._lessons.table[batch.number]], dim=1)
        if isinstance(batch, FeatureBatch):
            features = batch.features.float()
        else:
            images, targets = mix(batch.image, targets, config.mixup or 0.0, config.cutmix or 0.0)
            features = model.pooled(images)
        dropout = _FEATURE_DROPOUT if config.fit_head and self.backbone.has_strong_features else 0.0
        logits = model.head_logits(features, dropout)
        if not self._lessons:
            return self._label_loss(logits.mean(1), targets)
        targets, taught, hint = targets.tensor_split([len(self.classes), -HINT_WIDTH], dim=1)
        own = as_choices(logits[:, -1]) if self.multi_label else logits[:, -1]
        return {
            "labels": (1 - config.distill_weight) * self._label_loss(logits[:, 0], targets),
            "teacher": config.distill_weight
            * teacher_loss(own, taught.view_as(own), config.distill, config.temperature),
            **self.matching_loss(model, features[:, -1], hint),
        }

    def _label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.multi_label:
            return multi_label_loss(logits, targets, self.config.label_smoothing, self.class_weights)
        return label_loss(logits, targets * self.class_weights, self.config.label_smoothing)

    def count(self, model: Classifier, batch: Any, samples: int) -> Counts:
        """Cached features are exact, so what follows them gives what the predictor would."""
        if not isinstance(batch, FeatureBatch):
            return super().count(model, batch, samples)
        size = (self.architecture.size,) * 2
        indices = batch.number.tolist()
        predictor: Any = self.predictor(model)
        predictions = predictor.labels_from([each.cpu().numpy() for each in model.outputs(batch.features)], size)
        return self.scoring.counts_of(indices, (self.scoring.data.labels_of(at, size) for at in indices), predictions)

    def closing_panels(self, panels: Sequence[Panel]) -> Sequence[Panel]:
        """Each mistake gets its nearest training images."""
        if mistakes := listed_mistakes(panels, self.val.samples):
            runtime = self.context.runtime
            if frozen := self._frozen.computed:
                neighbours = self._references.frozen_neighbours(self._frozen.model, mistakes, *frozen)
            else:
                best = trained_predictor(self.spec, runtime.folder.path, runtime.hardware.device).network.module
                seconds = max(_LEAST_NEIGHBOURS_SECONDS, _NEIGHBOURS_SHARE * runtime.clock.elapsed)
                neighbours = self._references.neighbours(best, mistakes, seconds)
            images = [self.val.samples[at] for at in mistakes]
            panels = [neighbours.added_to(panel, images, self._cache.read) for panel in panels]
        return super().closing_panels(panels)
