"""A new image task, as docs/architecture.md describes it: how many objects of each class an image shows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from foveal.datasets import Need
from foveal.labels.labels import Labels
from foveal.metrics.metric import Tally
from foveal.nn.backbones import Rung
from foveal.nn.encoders import PooledEncoder
from foveal.predict.classify import squashed
from foveal.predict.network import Architecture, Signature
from foveal.predict.output_folder import Layout, write_list
from foveal.predict.predictor import Description, ImagePredictor
from foveal.recipe.config import LabelledConfig
from foveal.recipe.plan import POOLED, Recipe, Validation
from foveal.recipe.scoring import ImageScoring
from foveal.recipe.spec import Lazy, TaskSpec
from foveal.recipe.task import ImageTask
from foveal.report import drawing
from foveal.report.panels import per_class_table

ROW = TaskSpec(
    name="count",
    summary="image to the number of objects of each class",
    config=LabelledConfig,
    need=Need.MASKS,
    network=Lazy("counting:CountNetwork"),
    task=Lazy("counting:CountTask"),
    predictor=Lazy("counting:CountPredictor"),
    scoring=Lazy("counting:CountScoring"),
    demo_data=Lazy("foveal.datasets.generated:write_scenes"),
)


def counts_in(labels, classes):
    return np.bincount(labels.objects.without_crowds().class_id, minlength=classes).astype(np.float32)


def pixels_of(image, size):
    return np.array(squashed(image, size)).transpose(2, 0, 1)


class CountNetwork(PooledEncoder):
    def __init__(self, architecture, classes, weights=None):
        super().__init__(architecture, weights)
        self.head = torch.nn.Linear(self.width, classes)

    def infer(self, images):
        return self.head(self.features(images)[:, 0])


class Sample(NamedTuple):
    image: torch.Tensor
    counts: torch.Tensor


class CountTask(ImageTask):
    scratch_backbone = "resnet10t"

    def recipe(self):
        ladder = [Rung(self.config.size or size, self.config.blocks) for size in (224, 168, 112)]
        return Recipe(
            backbone=self.backbone,
            taps=POOLED,
            ladder=ladder,
            timed=ladder[-1],
            timed_batch=8,
            epochs=30,
            least_epochs=10,
            may_freeze=False,
            validation=Validation(untimed=1000, share=0.05, least=50),
            batch_size=16,
            lr=1e-3,
            l2_penalty=1e-4,
            layer_decay=1.0,
            own_settings=lambda config, plan: {},
        )

    def set_up(self):
        architecture = Architecture(self.backbone.name, self.config.size, self.config.blocks)
        self.description = Description(task=self.name, architecture=architecture, classes=self.classes)
        self.scoring = CountScoring(self.description, self.checked.data, self.checked.splits["val"])

    def plan_in_words(self):
        return f"{self.backbone.name} at {self.config.size} px"

    def train_data(self):
        pairs = (each.read() for each in self.checked.splits["train"])
        return [Sample(pixels_of(image, self.config.size), counts_in(own, len(self.classes))) for image, own in pairs]

    def loss(self, model, batch):
        return F.smooth_l1_loss(model.infer(batch.image), batch.counts)


class CountPredictor(ImagePredictor):
    architecture_type = Architecture

    def __call__(self, images, warn=None):
        (counts,) = self.network(np.stack([pixels_of(image, self.architecture.size) for image in images]))
        return [Labels(image.size, classes=row.round().clip(0)) for image, row in zip(images, counts, strict=True)]

    def signature(self):
        size = self.architecture.size
        return Signature({"image": (3, size, size)}, ("counts",), {"squash_to": size})

    def result(self, labels):
        return dict(zip(self.description.classes, map(int, labels.classes), strict=True))

    def writer(self):
        return CountWriter(self)


@dataclass
class CountWriter:
    predictor: CountPredictor

    def layout(self):
        return Layout(tables={"counts.json": write_list}, legend=self.predictor.description.classes)

    def outputs(self, image, labels, folder):
        return {"path": str(image.absolute), "counts": self.predictor.result(labels)}, {}

    def overlay(self, image, labels):
        return drawing.captioned(image, f"{labels.classes.sum():.0f}")


@dataclass(frozen=True)
class CountErrors(Tally):
    by_class: np.ndarray
    images: int


@dataclass
class CountMetric:
    names: list[str]

    def count(self, truth, predicted):
        errors = np.abs(
            counts_in(truth, len(self.names)) - np.pad(predicted.classes, (0, len(self.names)))[: len(self.names)]
        )
        return CountErrors(errors, 1), 1 / (1 + errors.sum())

    def score(self, counts):
        means = (counts.by_class / counts.images).tolist()
        return {
            "error": sum(means),
            "per_class": {name: {"error": own} for name, own in zip(self.names, means, strict=True)},
        }


class CountScoring(ImageScoring):
    metric = "error"
    lower_is_better = frozenset({"error"})

    @property
    def measure(self):
        return CountMetric(self.names)

    def panels(self, predictor, counts):
        return [per_class_table(self.score(counts)["per_class"])]
