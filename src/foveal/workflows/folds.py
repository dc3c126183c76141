"""Three dense models, each of which judges a third of the images after it has learnt from the other training images.

They are the three stages of one ordinary run. So they share its cached tokens, and a killed audit goes on.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from foveal.base.files import write_bytes
from foveal.base.grouping import grouped
from foveal.base.process import Clock
from foveal.datasets import Need
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.splits import stable_rank
from foveal.engine.context import Context
from foveal.engine.task import Counts, Stage
from foveal.engine.trainer import Trainer
from foveal.labels.labels import Labels
from foveal.metrics.suspects import Suspect, mask_suspects, object_suspects
from foveal.nn.encoders import NO_TOKENS, ReducedEncoder, TokenEncoder
from foveal.predict.boxes import LEAST_SCORE
from foveal.recipe.config import DenseConfig
from foveal.recipe.dense.task import DenseTask
from foveal.recipe.plan import Recipe
from foveal.recipe.scoring import ScoredImage
from foveal.recipe.spec import TaskSpec
from foveal.report.panels import Panel

FOLDS = 3
_FEATURES_SHARE = 0.35
"""Three heads learn from the tokens, so those get less of the time than in training."""


class Verdict(pydantic.BaseModel):
    """What one model says of the images that it has not seen."""

    score: float | None
    """Its task's main metric on them."""
    suspects: list[tuple[str, Suspect]]
    """Each suspect with its image's name."""


def cross_validated(
    spec: TaskSpec, checked: CheckedSet, groups: Sequence[int], config: DenseConfig, clock: Clock
) -> list[Verdict]:
    """The verdict of each fold. `groups` has a number for each of the images, which near copies share."""
    folds = _folds_of(checked.images, groups)
    kind = type(spec.task.load().__name__, (_CrossValidation, spec.task.load()), {})
    task = kind(spec, checked, folds)
    Trainer(task, dataclasses.replace(config, val_every=sys.maxsize), clock=clock).fit()
    return [Verdict.model_validate_json(task.verdict_file(fold, config).read_bytes()) for fold in task.folds_used]


def _folds_of(images: Sequence[LabelledImage], groups: Sequence[int]) -> dict[LabelledImage, int]:
    """Each group goes whole to the fold that has the fewest training images, or of val if it has none itself."""
    members = grouped(range(len(images)), groups.__getitem__).values()
    if len({groups[at] for at, image in enumerate(images) if image.split == "train"}) < FOLDS:  # it is a clip or two
        ordered = sorted(range(len(images)), key=lambda at: (images[at].split, images[at].name))
        sides = grouped(ordered, lambda at: images[at].split).values()
        members = [part.tolist() for side in sides for part in np.array_split(side, FOLDS) if len(part)]  # type: ignore[assignment]
    sizes = {"train": [0] * FOLDS, "val": [0] * FOLDS}
    folds = {}
    for group in sorted(members, key=lambda group: (-len(group), stable_rank(images[group[0]].name))):
        counted = sizes["train" if any(images[at].split == "train" for at in group) else "val"]
        fold = counted.index(min(counted))
        counted[fold] += len(group)
        folds |= {images[at]: fold for at in group}
    return folds


class _HeldOut(Subset[ScoredImage]):
    largest_batch = 1


@dataclass
class _Recalling:
    """A network that is given an image's cached tokens, one tile after another, as far as there are any."""

    network: Callable[..., tuple[np.ndarray, ...]]
    tokens: list[Tensor]

    def __call__(self, pixels: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.network(pixels, (self.tokens.pop(0)[None] if self.tokens else NO_TOKENS).numpy())


class _CrossValidation(DenseTask):
    """It goes before a dense task's own class. Val images are judged, and never learnt from."""

    pictures_share = 0.0
    unlabelled: list[LabelledImage] = []  # noqa: RUF012 (nothing adds to it)
    _tokens: Sequence[Tensor] = ()

    def __init__(self, spec: TaskSpec, checked: CheckedSet, folds: dict[LabelledImage, int]) -> None:
        super().__init__(spec, checked.data.root)
        self._all = checked
        self._folds = folds
        self.folds_used = sorted(set(folds.values()))

    def prepare(self, context: Context) -> DenseConfig:
        super().prepare(context)
        self.scoring = self.scoring_of(self.description, self._all.images)
        numbers = grouped(range(len(self.tiles)), lambda tile: self.tiles.images[self.tiles.boxes[tile][0]])
        self._tiles_of: dict[LabelledImage, list[int]] = numbers
        return self.config

    def check(self) -> CheckedSet:
        return dataclasses.replace(
            self._all, usable={each: self._all.usable[each] for each in self._all.splits["train"]}
        )

    def recipe(self) -> Recipe:
        recipe = super().recipe()  # type: ignore[safe-super]
        return dataclasses.replace(recipe, features_share=_FEATURES_SHARE, views=min(recipe.views, 1))

    def cached_tokens(
        self, encoder: TokenEncoder, views: Dataset[Tensor], calibration: Sequence[Tensor], batch_size: int
    ) -> list[Tensor]:
        self._tokens = self._tokens or super().cached_tokens(encoder, views, calibration, batch_size)
        return list(self._tokens)

    def stages(self, model: nn.Module) -> list[Stage]:
        (stage,) = super().stages(model)
        return [
            dataclasses.replace(
                stage,
                name=f"fold {fold + 1}",
                data=functools.partial(self._fold_data, stage, fold),
                start=functools.partial(self._forget, model),
                after_validation=functools.partial(self._keep_verdict, fold),
            )
            for fold in self.folds_used
        ]

    def _fold_data(self, stage: Stage, fold: int) -> tuple[Any, _HeldOut]:
        assert stage.data
        crops: Any = stage.data()[0]
        left_out = {tile for image, tiles in self._tiles_of.items() if self._folds[image] == fold for tile in tiles}
        judged = [at for at, image in enumerate(self._all.images) if self._folds[image] == fold]
        return dataclasses.replace(crops, left_out=left_out), _HeldOut(self.scoring.data, judged)

    def _forget(self, model: nn.Module) -> None:
        """Start from new weights. Only the tokens' components stay, which the cache needs and no label went into."""
        weights = self.backbone.weights(self.config.weights) if self.config.pretrained else None
        fresh = self.spec.network.load()(self.description.architecture, len(self.classes), weights)
        for own, new in zip(model.modules(), fresh.modules(), strict=True):
            if isinstance(own, ReducedEncoder):
                new.mean, new.components = own.mean, own.components
        model.load_state_dict(fresh.state_dict())

    def count(self, model: Any, batch: list[ScoredImage], samples: int) -> Counts:
        predictions = [self._predicted(model, each) for each in batch]
        counts = self.scoring.counts_of([each.index for each in batch], [each.labels for each in batch], predictions)
        judge = mask_suspects if self.spec.need is Need.PIXELS else object_suspects
        counts["suspects"] = [
            (self._all.images[each.index].name, suspect)
            for each, predicted in zip(batch, predictions, strict=True)
            for suspect in judge(each.labels, predicted, self.scoring.names)
        ]
        return counts

    def _predicted(self, model: nn.Module, sample: ScoredImage) -> Labels:
        predictor: Any = self.predictor(model)
        if self.spec.need is not Need.PIXELS:
            predictor = predictor.with_options(min_score=LEAST_SCORE)
        tiles = self._tiles_of.get(self._all.images[sample.index], [])
        network = _Recalling(predictor.network, [self._tokens[tile] for tile in tiles if tile < len(self._tokens)])
        working = self.architecture.working_size(sample.image.size)
        return dataclasses.replace(predictor, network=network).labels_at(sample.image, working)

    def panels(self, model: Any, counts: Counts) -> list[Panel]:
        return []

    def _keep_verdict(self, fold: int, counts: Counts) -> None:
        verdict = Verdict(score=self.score(counts)[self.metric], suspects=counts["suspects"])
        content = verdict.model_dump_json().encode()
        self.context.runtime.world.on_main(write_bytes, self.verdict_file(fold, self.config), content)

    @staticmethod
    def verdict_file(fold: int, config: DenseConfig) -> Path:
        return Path(config.out) / f"fold-{fold + 1}.json"
