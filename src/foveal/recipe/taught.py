"""Learning from a teacher, alike for every task that can.

The teacher sees each image once. Of a labelled image the student learns to match its features, which say far more
than a label does. An unlabelled one gets the teacher's prediction as its labels.
"""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn
from torch.utils.data import Dataset

from foveal.base.contrast import Contrast
from foveal.base.errors import counted
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.splits import History
from foveal.datasets.unlabelled import Unlabelled, read_unlabelled
from foveal.engine.checkpoints import read_history
from foveal.engine.context import Context
from foveal.engine.task import Stage
from foveal.engine.weights import SCAFFOLD
from foveal.nn.encoders import Encoder
from foveal.predict.predictor import Description
from foveal.recipe.config import STUDENTS, TaughtConfig
from foveal.recipe.plan import Recipe
from foveal.recipe.scoring import ImageScoring
from foveal.recipe.side_by_side import Contender, side_by_side
from foveal.recipe.task import ImageTask
from foveal.recipe.teacher import Teacher
from foveal.recipe.trained import trained_predictor
from foveal.report.panels import Panel, cell_text

C = TypeVar("C", bound=TaughtConfig)
_TEACHER_SHARE = 0.3
"""The most of the time left that one pass of the teacher may take."""
_FINISH_SHARE = 0.15
_FINISH_RATE = 0.2
"""After unlabelled images, this share of the training is on true labels alone, at this share of the rate."""
_COMPARISON_SHARE = 0.03
_UNTIMED_COMPARISON_SECONDS = 60.0
_MOST_UNLABELLED = 20_000
_UNLABELLED_A_MINUTE = 300
_GPU_OVER_CPU = 5
"""For each minute of the budget, a CPU reads this many unlabelled images, which is more than its teacher can label."""


class TaughtTask(ImageTask[C]):
    """Its networks have a `hint_width`: the channels of the features in which a student matches its teacher."""

    hint_weight: ClassVar[float]
    """The default weight of matching them, beside the task's own losses."""
    scoring: ImageScoring
    _unlabelled = Unlabelled()

    def prepare(self, context: Context) -> C:
        super().prepare(context)
        if self.config.teacher and self.config.minutes:
            self.closing_seconds += _COMPARISON_SHARE * 60 * self.config.minutes
        return self.config

    def check(self) -> CheckedSet:
        """The unlabelled images are read here too, so that the plan knows what time is left."""
        checked, context = super().check(), self.context
        if self.config.teacher and not context.resuming:
            self.teacher.require_suited(checked)
        if source := self.config.unlabelled:
            a_minute = _UNLABELLED_A_MINUTE * (1 if context.hardware.is_light else _GPU_OVER_CPU)
            limit = math.ceil(min(_MOST_UNLABELLED, a_minute * (self.config.minutes or math.inf)))
            self.config = self.config.filled(max_unlabelled=limit)
            context.note(f"Reading the unlabelled images of {source}.")
            self._unlabelled = read_unlabelled(Path(source), checked, self.config.max_unlabelled or limit)
            context.accept(self._unlabelled.findings)
            context.trained_on = [*context.trained_on, *self._unlabelled.descriptors.values()]
        self.unlabelled = list(self._unlabelled.descriptors)
        return checked

    @functools.cached_property
    def teacher(self) -> Teacher:
        return Teacher(Path(self.config.teacher or ""), self.spec, self.context.hardware.device)

    def history(self) -> History:
        """What the teacher has trained on stays out of the student's val, as does what `--init` has."""
        own = super().history()
        if not self.config.teacher or self.context.resuming:
            return own
        return self.context.agreed(History.joined([read_history(self.teacher.folder, self.context.warn), own]))

    def earlier_contrast(self) -> Contrast | None:
        return self.teacher.description.contrast if self.config.teacher else super().earlier_contrast()

    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint() | self._unlabelled.fingerprint()

    def recipe_to_plan(self) -> Recipe:
        """The default student's network gets a student's plan even with no teacher, as it does far worse on another."""
        config, recipe = self.config, self.recipe()
        is_student = config.teacher or self.backbone.name == STUDENTS[0]
        if is_student and config.pretrained and config.tune_layers != 0 and not self.backbone.has_strong_features:
            recipe = self.student_recipe(recipe)
        if config.teacher:
            recipe = recipe.with_settings(hint_weight=self.hint_weight)
        return recipe.up_to(config.max_size) if config.max_size and not config.is_sized else recipe

    @abstractmethod
    def student_recipe(self, recipe: Recipe) -> Recipe:
        """The recipe for a small pretrained network, all of which is tuned."""

    def build_model(self) -> nn.Module:
        model: Any = super().build_model()
        if self.config.hint_weight:
            model.add_module(SCAFFOLD, nn.Linear(model.hint_width, self.taught_width()))
        return model

    def taught_width(self) -> int:
        """The channels of the teacher's hints."""
        return self.teacher.predictor.network.module.hint_width

    def layer_rates(self, model: nn.Module, encoder: Encoder, top: float | None = None) -> dict[nn.Parameter, float]:
        """A stem has the largest maps, so freezing it saves a third of a small network's step."""
        rates = super().layer_rates(model, encoder, top or self.config.backbone_share)
        frozen = set(self.backbone.stem(encoder.backbone) if self.config.freeze in ("stem", "norms") else ())
        if self.config.freeze == "norms":
            norms = (each for each in encoder.backbone.modules() if isinstance(each, nn.BatchNorm2d))
            frozen |= {each for norm in norms for each in norm.parameters()}
        return {each: rate for each, rate in rates.items() if each not in frozen}

    def staged(self, stage: Stage, data: Callable[[bool], tuple[Dataset[Any], Dataset[Any]]]) -> list[Stage]:
        """The stage, and after unlabelled images a short one without them. `data` is told whether to hold those."""
        first = dataclasses.replace(stage, data=functools.partial(data, bool(self.unlabelled)))
        if not self.unlabelled:
            return [first]
        slower = [dataclasses.replace(each, lr=_FINISH_RATE * (self.config.lr or 0)) for each in stage.objectives]
        finish = dataclasses.replace(stage, name="finish", objectives=slower, data=functools.partial(data, False))
        return [dataclasses.replace(first, share=1 - _FINISH_SHARE), dataclasses.replace(finish, share=_FINISH_SHARE)]

    def from_teacher(self, what: str, samples: Any, ask: Callable[[Any], Tensor], batch_size: int) -> list[Tensor]:
        """The teacher's rows for as many of the first `samples` as the budget allows. The run's cache keeps them."""
        seconds = self.context.seconds_left()
        return self.context.precompute(
            f"teacher {what}", samples, ask, batch_size, seconds and _TEACHER_SHARE * seconds
        )

    def note_taught(self, count: int, total: int, noun: str) -> None:
        if total:
            more = " A longer budget would give it more." if count < total else ""
            self.context.note(f"The teacher has seen {count:,} of {counted(total, noun)}.{more}")

    @abstractmethod
    def scoring_of(self, description: Description[Any], images: list[LabelledImage]) -> ImageScoring:
        """The scoring of a model that is so described, on some of the checked images."""

    def closing_panels(self, panels: Sequence[Panel]) -> Sequence[Panel]:
        return [*self._beside_teacher(), *panels]

    def _beside_teacher(self) -> list[Panel]:
        if not (self.config.teacher and (images := self.scoring.data.images)):
            return []
        if not self.teacher.folder.best.is_file():
            self.context.warn(f"The teacher {self.config.teacher} is gone, so the report does not compare it.")
            return []
        contenders = []
        for role, folder in {"teacher": self.teacher.folder, "student": self.context.runtime.folder}.items():
            predictor = trained_predictor(self.spec, folder.path, self.context.hardware.device)
            contenders.append(Contender(role, predictor, self.scoring_of(predictor.description, images), folder.best))
        minutes = self.config.minutes
        table = side_by_side(contenders, _COMPARISON_SHARE * 60 * minutes if minutes else _UNTIMED_COMPARISON_SECONDS)
        self.context.note(f"{table.title}:")
        for name, backbone, size, score, taken, megabytes in table.rows:
            figures = f"{self.metric} {cell_text(score)}, {taken} ms an image in PyTorch, {megabytes} MB"
            self.context.note(f"  {name}: {figures} ({backbone} at {size} px)")
        return [table]

    def matching_loss(self, model: nn.Module, features: Tensor, hint: Tensor, weights: Any = 1) -> dict[str, Tensor]:
        """The share of a hint's energy [..., D] that a linear layer on `features` [..., C] leaves unexplained."""
        if not self.config.hint_weight:
            return {}
        errors = (model.get_submodule(SCAFFOLD)(features).float() - hint).square().sum(-1) * hint.any(-1)
        energy = hint.square().sum(-1)
        return {"hint": self.config.hint_weight * (errors * weights).sum() / (energy * weights).sum().clamp_min(1)}
