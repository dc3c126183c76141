"""Three dense models, each of which judges a third of the images after it has learnt from the other training images.

They are the three stages of one ordinary run. So they share its cached tokens, and a killed audit goes on.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from foveal.base.errors import counted
from foveal.base.files import write_bytes
from foveal.base.grouping import grouped
from foveal.base.process import Clock
from foveal.datasets import Need
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.splits import stable_rank
from foveal.engine.context import Context
from foveal.engine.evaluation import Evaluator
from foveal.engine.task import Counts, Stage
from foveal.engine.trainer import Trainer
from foveal.labels.labels import Labels
from foveal.metrics.suspects import Suspect, mask_suspects, object_suspects
from foveal.nn.encoders import ReducedEncoder, TokenEncoder
from foveal.predict.boxes import LEAST_SCORE
from foveal.recipe.config import DenseConfig
from foveal.recipe.dense.task import DenseTask
from foveal.recipe.features import FeatureCache
from foveal.recipe.plan import Facts, Recipe
from foveal.recipe.scoring import ScoredImage
from foveal.recipe.spec import TaskSpec

FOLDS = 3
_FEATURES_SHARE = 0.4
"""Three heads learn from the tokens, so those get less of the time than in training."""

Opinions = Mapping[str, np.ndarray]
"""What `class_opinions` gives, by the images' names."""


class Verdict(pydantic.BaseModel):
    """What one model says of the images that it has not seen."""

    score: float
    """Its task's main metric on them."""
    suspects: list[tuple[str, Suspect]]
    """Each suspect with its image's name."""


def cross_validated(
    spec: TaskSpec, checked: CheckedSet, units: Sequence[int], opinions: Opinions, config: DenseConfig, clock: Clock
) -> list[Verdict]:
    """The verdict of each fold. Images that have the same number in `units` are in one fold."""
    folds = _folds_of(checked.images, units)
    kind = type(spec.task.load().__name__, (_CrossValidation, spec.task.load()), {})
    task = kind(spec, checked, folds, opinions)
    Trainer(task, config, clock=clock).fit()
    return [Verdict.model_validate_json(_verdict_file(config, fold).read_bytes()) for fold in range(FOLDS)]


def _folds_of(images: Sequence[LabelledImage], units: Sequence[int]) -> dict[LabelledImage, int]:
    """Each unit goes whole to the fold that has the fewest training images, or the fewest of all if it has none."""
    parts = [[images[at] for at in members] for members in grouped(range(len(images)), units.__getitem__).values()]
    sizes = np.zeros((FOLDS, 2), int)  # of training images, and of all
    folds: dict[LabelledImage, int] = {}
    for part in sorted(parts, key=lambda part: (-len(part), stable_rank(part[0].name))):
        trained = sum(image.split == "train" for image in part)
        fold = int(sizes[:, 0 if trained else 1].argmin())
        sizes[fold] += trained, len(part)
        folds |= dict.fromkeys(part, fold)
    return folds


class _CrossValidation(DenseTask):
    """It goes before a dense task's own class. Val images are judged, and never learnt from.

    The engine sees no validation. It would drop one that the budget has no time for, and every image must be judged.
    """

    _tokens: Sequence[Tensor] = ()
    _cache: FeatureCache | None = None

    def __init__(
        self, spec: TaskSpec, checked: CheckedSet, folds: dict[LabelledImage, int], opinions: Opinions
    ) -> None:
        super().__init__(spec, checked.data.root)
        self.metric = ""
        self.unlabelled = []
        self._all = checked
        self._images = checked.images
        self._folds = folds
        self._opinions = opinions

    def prepare(self, context: Context) -> DenseConfig:
        super().prepare(context)
        self.scoring = self.scoring_of(self.description, self._images)
        self._tiles_of = grouped(range(len(self.tiles)), lambda tile: self.tiles.images[self.tiles.boxes[tile][0]])
        return self.config

    def check(self) -> CheckedSet:
        return dataclasses.replace(
            self._all, usable={each: self._all.usable[each] for each in self._all.splits["train"]}
        )

    def facts(self) -> Facts:
        """The backbone sees val too."""
        return Facts(len(self._images), 0)

    def recipe(self) -> Recipe:
        recipe = super().recipe()  # type: ignore[safe-super]
        return dataclasses.replace(recipe, features_share=_FEATURES_SHARE, views=min(recipe.views, 1))

    def cached_tokens(
        self, encoder: TokenEncoder, views: Dataset[Tensor], calibration: Sequence[Tensor], batch_size: int
    ) -> list[Tensor]:
        if not self._cache:
            self._tokens = super().cached_tokens(encoder, views, calibration, batch_size)
            self._cache = FeatureCache(encoder, self.context.hardware, calibration)
        return list(self._tokens)

    def stages(self, model: nn.Module) -> list[Stage]:
        (stage,) = super().stages(model)
        return [
            dataclasses.replace(
                stage,
                name=f"fold {fold + 1}",
                data=functools.partial(self._fold_data, model, stage, fold),
                start=functools.partial(self._forget, model),
                calibrate=functools.partial(self._judge, model, stage, fold),
            )
            for fold in range(FOLDS)
        ]

    def _fold_data(self, model: nn.Module, stage: Stage, fold: int) -> tuple[Any, None]:
        assert stage.data
        crops: Any = stage.data()[0]
        if self.config.minutes:
            self.closing_seconds = self._seconds_to_judge(model, fold)
        left_out = {tile for image, tiles in self._tiles_of.items() if self._folds[image] == fold for tile in tiles}
        # If the time ran out before any other fold's tile was cached, the backbone runs in each step.
        tokens = () if left_out.issuperset(range(len(crops.tokens))) else crops.tokens
        return dataclasses.replace(crops, left_out=left_out, tokens=tokens), None

    @torch.no_grad()
    def _seconds_to_judge(self, model: nn.Module, fold: int) -> float:
        """The time for this fold and the later ones, from one image that has cached tokens and one that has none."""

        def judge(index: int) -> None:
            self.count(model, [self.scoring.data[index]], 1)

        due = [at for at, image in enumerate(self._images) if self._folds[image] >= fold]
        return sum(
            len(alike) * self.context.seconds_per_sample(functools.partial(judge, alike[0]), 1)
            for alike in grouped(due, lambda at: bool(self._tokens_of(at))).values()
        )

    def _judge(self, model: nn.Module, stage: Stage, fold: int, crops: Any) -> None:
        """It is called once, after the fold's last step."""
        if stage.calibrate:
            stage.calibrate(crops)
        runtime = self.context.runtime
        judged = Subset(self.scoring.data, [at for at, each in enumerate(self._images) if self._folds[each] == fold])
        counts = Evaluator(self, model, runtime.hardware, runtime.world, runtime.reporter, 1).counts(judged)
        verdict = Verdict(score=self.score(counts)[self.scoring.metric] or 0, suspects=counts["suspects"])
        write_bytes(_verdict_file(self.config, fold), verdict.model_dump_json().encode())
        runtime.reporter.note(
            f"Fold {fold + 1}: {self.scoring.metric} {verdict.score:.3f} on {counted(len(judged), 'image')}."
        )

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
        counts["suspects"] = [
            (self._images[each.index].name, suspect)
            for each, predicted in zip(batch, predictions, strict=True)
            for suspect in self._suspects(each, predicted)
        ]
        return counts

    def _suspects(self, sample: ScoredImage, predicted: Labels) -> list[Suspect]:
        names = self.scoring.names
        if self.spec.need is Need.PIXELS:
            return mask_suspects(sample.labels, predicted, names)
        opinion = self._opinions.get(self._images[sample.index].name)
        columns = [self._all.data.classes.index(name) for name in names]
        return object_suspects(sample.labels, predicted, names, None if opinion is None else opinion[:, columns])

    def _predicted(self, model: nn.Module, sample: ScoredImage) -> Labels:
        predictor: Any = self.predictor(model)
        if self.spec.need is not Need.PIXELS:
            predictor = predictor.with_options(min_score=LEAST_SCORE)
        tokens = self._tokens_of(sample.index)

        def recalling(pixels: np.ndarray) -> tuple[np.ndarray, ...]:
            """The network, with the cached tokens of one tile after another."""
            if not self._cache:
                return predictor.network(pixels)
            own = tokens.pop(0) if tokens else self._cache.look_up([0], lambda _: torch.from_numpy(pixels[0]))[0]
            return predictor.network(pixels, own[None].numpy())

        working = self.architecture.working_size(sample.image.size)
        return dataclasses.replace(predictor, network=recalling).labels_at(sample.image, working)

    def _tokens_of(self, index: int) -> list[Tensor]:
        return [self._tokens[tile] for tile in self._tiles_of.get(self._images[index], ()) if tile < len(self._tokens)]


def _verdict_file(config: DenseConfig, fold: int) -> Path:
    return Path(config.out) / f"fold-{fold + 1}.json"
