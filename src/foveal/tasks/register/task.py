"""What the engine sees of `register`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from foveal.base.errors import counted
from foveal.datasets.splits import History
from foveal.engine.context import Context
from foveal.engine.folder import RunFolder
from foveal.predict.predictor import Description
from foveal.recipe.config import CHECK_SHARE
from foveal.recipe.scoring import ScoredTask
from foveal.recipe.warm_start import WarmStart
from foveal.report.verdict import Subject
from foveal.tasks.register.check import affordable_scans, check_scenes
from foveal.tasks.register.config import RegisterConfig
from foveal.tasks.register.data import Cases, Samples
from foveal.tasks.register.loss import Sample, losses
from foveal.tasks.register.network import Architecture, OverlapNetwork
from foveal.tasks.register.scenes import CELLS, ScanReader, find_scenes
from foveal.tasks.register.scoring import RegisterScoring
from foveal.tasks.register.seen import lacks_sides

_DEFAULT_STEPS = 3000
# Val has as many pairs as can be scored in this share of the budget, within limits. Steps count as half an hour.
_VALIDATION_SHARE = 0.006
_SECONDS_FOR_A_PAIR = 0.4
_ASSUMED_MINUTES = 30
_FEWEST_VAL_PAIRS, _MOST_VAL_PAIRS = 6, 200
_LONG_EPOCH_STEPS = 1000
_STEPS_FOR_A_VAL_PAIR = 40
"""On a CPU, scoring a pair costs about two steps, so validation takes 5% of the time."""


class RegisterTask(ScoredTask):
    learns_saliency = False
    reader: ScanReader | None = None
    """A caller that has read the scans already sets it, so that they are not read again."""

    def prepare(self, context: Context) -> RegisterConfig:
        self.context = context
        config = cast(RegisterConfig, context.config)
        start = WarmStart.of(context, self.spec)
        if start.earlier:
            earlier = start.earlier.architecture
            config = config.filled(model=earlier.kernel, width=earlier.width, cells=earlier.cells)
        config = _with_defaults(config, context.hardware.is_light)
        self.architecture = Architecture(config.model or "", config.width or 0, config.cells or 0)

        reader = self.reader or ScanReader(self.data, self.architecture.cells, config.voxel_size, config.fields)
        scenes = [scene for scene in find_scenes(self.data, config.poses) if scene.split != "test"]
        if (seconds := context.seconds_left()) is not None and scenes and not (context.settled or config.max_scans):
            limit = context.agreed(affordable_scans(scenes, reader, CHECK_SHARE * seconds))
            counts = [len(scene.scans) for scene in scenes]
            context.warn_of_short_budget(sum(min(limit, count) for count in counts), sum(counts), "scan")
            config = config.filled(max_scans=limit if limit < max(counts) else None)
        self._is_sampled = any(len(scene.scans) > (config.max_scans or len(scene.scans)) for scene in scenes)
        scenes = [dataclasses.replace(scene, limit=config.max_scans) for scene in scenes]
        own = context.agreed(RunFolder(Path(config.out)).recorded_data() if context.settled else {})
        self._records_sides = not lacks_sides(History.of(own))  # or an older run would take all its scans for changed
        history = History.of(own or (start.folder.recorded_data() if start.earlier else {}))
        self.checked = check_scenes(scenes, reader, ("train", "val"), history)
        context.accept(self.checked.findings)
        self.train = Samples(self.checked.splits["train"], reader)
        self.val = Cases.of(self.checked.splits["val"], reader, config.val_samples)

        self.scoring = RegisterScoring(self.val)
        reading = {"voxel_size": config.voxel_size}
        self.description = Description(
            task=self.name, architecture=self.architecture, classes=[], preprocessing=reading
        )
        self.config = config = config.filled(val_every=self._steps_between_validations(config))
        self.learns_saliency = not len(self.val)  # with no validation to switch it on
        context.note(
            f"Plan: {counted(len(self.train), 'scan')}, of up to about {config.cells:,} cells; {config.model} kernel."
        )
        self._val_total = len(Cases.of(self.checked.splits["val"], reader))
        context.note_validation(len(self.val), self._val_total, "pair")
        return config

    def subject(self) -> Subject:
        return Subject(
            self.spec.meanings,
            "pair",
            self._val_total,
            is_all_leaked=all(pair.is_leaked for pair in self.checked.splits["val"]),
            is_sampled=self._is_sampled,
        )

    def _steps_between_validations(self, config: RegisterConfig) -> int | None:
        """Saliency waits for a validation, which the engine alone may put off to the end of an epoch or of the run."""
        if config.minutes is not None:
            return _STEPS_FOR_A_VAL_PAIR * len(self.val) or None
        is_long = len(self.train) > _LONG_EPOCH_STEPS * (config.batch_size or 1)
        return _LONG_EPOCH_STEPS if config.steps and is_long else None

    def build_model(self) -> OverlapNetwork:
        return OverlapNetwork(self.architecture)

    def train_data(self) -> Samples:
        return self.train

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return samples

    def loss(self, model: OverlapNetwork, batch: list[Sample]) -> dict[str, Tensor]:
        each = [losses(sample, model(sample.levels)) for sample in batch]
        terms = {name: torch.stack([own[name] for own in each]).mean() for name in each[0]}
        return terms | {"saliency": terms["saliency"] * self.learns_saliency}

    def validated(self, metrics: Mapping[str, Any]) -> None:
        """Switch saliency on once descriptors match. Until then, which of them match well is noise."""
        if not self.learns_saliency and metrics["matching_recall"] >= self.config.saliency_after:
            self.learns_saliency = True
            self.context.note(
                f"Matching recall has passed {self.config.saliency_after}, so saliency is learned from now on."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"learns_saliency": self.learns_saliency}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learns_saliency = state["learns_saliency"]

    def fingerprint(self) -> dict[str, str]:
        return self.checked.fingerprint(self._records_sides)


def _with_defaults(config: RegisterConfig, is_light: bool) -> RegisterConfig:
    """Fill in the settings that do not depend on the data."""
    config = config.filled(optimizer="adamw")
    val_pairs = round(_VALIDATION_SHARE * (config.minutes or _ASSUMED_MINUTES) * 60 / _SECONDS_FOR_A_PAIR)
    return config.filled(
        model="invariant",
        width=32 if is_light else 64,
        cells=CELLS,
        steps=None if config.budget else _DEFAULT_STEPS,
        val_samples=max(_FEWEST_VAL_PAIRS, min(_MOST_VAL_PAIRS, val_pairs)),
        batch_size=1 if is_light else 4,  # pairs pass one by one, so on a CPU a larger batch only means fewer steps
        lr=0.005 if config.uses_sgd else 2e-3,
        weight_decay=0.05 if config.has_decoupled_decay else 1e-6,
    )
