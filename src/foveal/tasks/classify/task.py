"""`classify` as the engine sees it: a head fitted on frozen features, then fine-tuning."""

import functools
import statistics
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from foveal.datasets import Need
from foveal.datasets.dataset import ImageCache, LabelledImage, decoded_side
from foveal.datasets.history import FingerprintEntry
from foveal.datasets.reader import read_labelled
from foveal.engine.context import Context
from foveal.engine.folder import read_recipe
from foveal.engine.task import Counts, Losses, Objective, Stage
from foveal.labels.labels import Labels
from foveal.predict.architectures import Architecture
from foveal.predict.classify import softmax
from foveal.predict.description import Description
from foveal.recipe.checking import check_for_training
from foveal.recipe.config import ALL_LAYERS
from foveal.recipe.mirroring import may_mirror
from foveal.recipe.origin import Origin
from foveal.recipe.scoring import ScoredImage, ScoredTask
from foveal.recipe.tuning import compilable_parts, default_backbone, layer_rates
from foveal.recipe.weighting import class_weights
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.data import Augment, Canvases, Images
from foveal.tasks.classify.frozen import FrozenStage, feature_megabytes
from foveal.tasks.classify.loss import label_loss, mix, teacher_loss
from foveal.tasks.classify.model import Classifier
from foveal.tasks.classify.plan import FROM_SCRATCH, Facts, largest_size, plan
from foveal.tasks.classify.scoring import ClassifyScoring
from foveal.tasks.classify.teacher import Teacher

_FEATURE_DROPOUT = 0.5
_MOST_IMAGES = 0.8


class ClassifyTask(ScoredTask):
    scoring: ClassifyScoring

    def prepare(self, context: Context) -> ClassifyConfig:
        self.context = context
        origin = self.origin = Origin.of(context, self.name)
        config = origin.inherited(cast(ClassifyConfig, context.config))
        config = config.filled(model=default_backbone(config, context.hardware) if config.pretrained else FROM_SCRATCH)
        backbone = origin.backbone(config)
        side = decoded_side(config.size or largest_size(backbone, context.hardware))
        data = read_labelled(self.data, need=Need.CLASSES)
        images = sum(image.split != "test" for image in data.images)
        cache = ImageCache(side, max(0, config.cache_mb - feature_megabytes(backbone, images)))
        config, self.checked = check_for_training(data, Need.CLASSES, config, context, origin.history(), cache=cache)
        self.classes = self.checked.classes
        self.weights = origin.weights(config)
        origin.tell_of_classes(self.classes)

        train, val = (self.checked.splits[split] for split in ("train", "val"))
        summaries = self.checked.usable
        if not context.settled:
            typical = statistics.median((w * h) ** 0.5 for w, h in (summaries[image].size for image in train))
            known = set(self.classes) & set(origin.classes or ()) if origin.has_same_backbone(config) else set()
            has_head = len(known) == len(self.classes)
            config = plan(config, backbone, Facts(len(train), len(val), round(typical), has_head), context)
            config = config.filled(keep_head=bool(known) and self._lacks_earlier_images(known))
        size = config.size or backbone.size
        self.architecture = Architecture(backbone.name, size, config.blocks)
        # Predictions decode for the final size, and training must see the same.
        if decoded_side(size) != side and any(min(each.size) > decoded_side(None) for each in summaries.values()):
            cache = ImageCache(decoded_side(size))
        steps = {"short_side": decoded_side(size), "squash_to": size, **Origin.normalisation(backbone.name)}
        self.description = Description(
            task=self.name, architecture=self.architecture, classes=self.classes, preprocessing=steps
        )
        self.scoring = ClassifyScoring(self.description, self.checked.data, val[: config.val_samples], cache)
        self.train = self.images(train, size, cache)
        self.val = self.images(val[: config.val_samples], size, cache)
        if config.flip is None:
            is_used = not config.stays_frozen
            flip = is_used and may_mirror(self.train.thumbnails(), self.classes, context, needs_proof=True)
            config = config.filled(flip=flip)
        self.config = config
        counts = torch.tensor(self.train.labels).bincount()
        self.class_weights = class_weights(counts, config.class_weights).to(context.hardware.device)
        self.augment = Augment(self.train, config, context.hardware)
        self.teacher = Teacher(Path(config.teacher), self.classes, context.hardware.device) if config.teacher else None
        self._say_plan(len(val))
        return config

    def _lacks_earlier_images(self, classes: set[str]) -> bool:
        """Whether the run of `--init` learnt `classes` from images that are gone. If not, a new fit is the better."""
        earlier = self.origin.folder
        if earlier.config.exists() and read_recipe(earlier.config).settings.get("keep_head"):
            return True
        here = {summary.descriptor.digest for summary in self.checked.usable.values()}
        entries = map(FingerprintEntry.parse, earlier.recorded_data().values())
        found = [entry.digest in here for entry in entries if entry.split == "train" and entry.labels in classes]
        return not found or statistics.fmean(found) < _MOST_IMAGES

    def images(self, samples: list[LabelledImage], size: int, cache: ImageCache) -> Images:
        index = {name: number for number, name in enumerate(self.scoring.names)}
        return Images(samples, [index[str(sample.label)] for sample in samples], size, cache)

    def _say_plan(self, val_images: int) -> None:
        config, model = self.config, self.architecture
        depth = f" ({model.blocks} blocks)" if model.blocks else ""
        tuned = {0: "the head", ALL_LAYERS: "all layers"}.get(config.tune_layers or 0, f"{config.tune_layers} layers")
        stages = f"fit a head on frozen features, then tune {tuned}" if config.fit_head else f"train {tuned}"
        self.context.note(f"Plan: {model.backbone}{depth} at {model.size} px; {stages}.")
        self.context.note_validation(len(self.val), val_images, "image")

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return samples if isinstance(samples[0], ScoredImage) else default_collate(samples)

    def build_model(self) -> Classifier:
        return Classifier(self.architecture, len(self.classes), self.weights)

    def initial_weights(self, model: Classifier, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.origin.by_class_name(stored, model, [head.linear for head in model.heads], self.classes)

    def train_data(self) -> Canvases:
        return self.augment.data()

    def stages(self, model: Classifier) -> list[Stage]:
        config = self.config
        objectives = [Objective(self.loss, layer_rates(model, model.backbone, config, top=1.0))]
        frozen = FrozenStage(model, self.train, self.val, self.class_weights, self.context, config.stays_frozen)
        if config.stays_frozen:
            tune = Stage("tune", objectives, data=frozen.data)
        else:
            tune = Stage("tune", objectives, on_device=self.augment, compilable=compilable_parts(model.backbone))
        fit = functools.partial(frozen.fit_heads, goes_on=bool(config.keep_head))
        return [Stage("head", data=frozen.data, start=fit), tune] if config.fit_head else [tune]

    def loss(self, model: Classifier, batch: dict[str, Tensor]) -> Losses:
        config, labels = self.config, batch["label"]
        targets = F.one_hot(labels, len(self.classes)) * self.class_weights
        if "features" in batch:
            features = batch["features"].float()
        else:
            images, targets = mix(batch["image"], targets, config.mixup or 0.0, config.cutmix or 0.0)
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

    def count(self, model: Classifier, batch: Any, samples: int) -> Counts:
        """Cached features are exact, so the head alone gives what the predictor would."""
        if not isinstance(batch, dict):
            return super().count(model, batch, samples)
        size, indices = (self.architecture.size,) * 2, batch["index"].tolist()
        probabilities = softmax(model.head_logits(batch["features"]).mean(1).cpu().numpy())
        truths = (self.scoring.data.labels_of(index, size) for index in indices)
        return self.scoring.counts_of(indices, truths, (Labels(size, classes=row) for row in probabilities))

    def fingerprint(self) -> dict[str, str]:
        return self.checked.fingerprint()
